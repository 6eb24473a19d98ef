"""Serves the desk on loopback alone, since its sign-in is a stand-in."""

import os

import uvicorn

uvicorn.run(
    "examples.desk.app:app",
    host="127.0.0.1",
    port=int(os.getenv("DESK_PORT", "8000")),
    access_log=False,
    timeout_graceful_shutdown=3,  # an open page would hold it up; recovery finishes the runs
)
