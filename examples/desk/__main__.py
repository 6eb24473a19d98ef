"""Serves the desk on loopback alone, since its sign-in is a stand-in."""

import uvicorn

from examples.desk.agent import agent
from examples.desk.app import PORT, create_desk

uvicorn.run(
    create_desk(agent),
    host="127.0.0.1",
    port=PORT,
    access_log=False,
    timeout_graceful_shutdown=3,
)
