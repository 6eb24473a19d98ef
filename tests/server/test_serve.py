"""`checkrein serve`, as a process of its own."""

import os
import re
import signal
import socket
import subprocess

import httpx
import pytest
from support.command import invoke
from support.endpoint import Endpoint, calls
from support.processes import COMMAND


@pytest.mark.real
def test_the_starter_agent_is_served_behind_its_token(tmp_path):
    assert invoke("init", str(tmp_path / "shop")).exit_code == 0
    with Endpoint(calls(("refund_order", {"order_id": "A1001"})), "Refunded.") as model:
        server = subprocess.Popen(
            [*COMMAND, "serve", "--agent", "agent.py", "--port", "0"],
            cwd=tmp_path / "shop",
            env=os.environ | model.env(),
            stdout=subprocess.PIPE,
            text=True,
        )
        try:
            link = re.search(r"(http://127\.0\.0\.1:\d+)/\?token=(\S+)", server.stdout.readline())
            with httpx.Client(base_url=link[1], trust_env=False, timeout=60) as client:
                client.get("/?token=wrong")
                assert client.get("/me").status_code == 401
                bearer = {"authorization": f"Bearer {link[2]}"}
                assert client.get("/me", headers=bearer).json()["runs_installation"]
                assert client.get("/me", headers=bearer | {"host": "evil.test"}).status_code == 400
                assert client.get(link[0], follow_redirects=True).url.path == "/console/"
                client.post("/threads/t/messages", json={"text": "Refund order A1001."})
                assert "awaiting_approval" in client.get("/threads/t/events").text
                [action] = client.get("/actions").json()["items"]
                client.post(f"/actions/{action['id']}/decision", json={"approve": True})
                assert "Refunded." in client.get("/threads/t/events").text
                with client.stream("GET", "/threads/t/events?follow=true"):
                    server.send_signal(signal.SIGINT)
                    server.wait(60)
        finally:
            server.kill()
            server.communicate()
    assert (tmp_path / "shop/refunds.txt").read_text().split() == ["A1001", "39.00", action["id"]]


def test_a_port_in_use_is_one_clear_error():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        ran = invoke("serve", "--port", str(taken.getsockname()[1]))
    assert (ran.exit_code, "Pass --port" in ran.output) == (2, True)
