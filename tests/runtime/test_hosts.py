"""Web frameworks, green threads and shutdowns, each in a real process."""

import asyncio
import signal
import subprocess
import sys
import textwrap

import pytest
from support.agents import scripted

from checkrein import CheckreinError, Storage, tool
from checkrein.testing import call

pytestmark = pytest.mark.slow

AGENT = '''
import asyncio, sys, threading, time
from checkrein import Agent, tool
from checkrein.testing import ScriptedModel, call

entered = threading.Event()

@tool(effect="write")
async def pay(order: str) -> str:
    """Pay out one order's price."""
    entered.set()
    await asyncio.sleep(0.3)
    return "paid"

def model(messages):
    paid = sum(each.type == "tool" for each in messages)
    return call("pay", order=str(paid)) if paid < 2 else "Paid."

agent = Agent(ScriptedModel(model), [pay], writes="allow", storage="runs.db")
'''
VIEWS = """
def sync_view(*_):
    return respond(agent.run("Pay.").stop)

async def async_view(*_):
    return respond((await agent.arun("Pay.")).stop)

async def background_view(*_):
    thread = await agent.astart("Pay.")
    await asyncio.to_thread(entered.wait)  # the view's loop ends in the middle of the write
    return respond(thread)

def check(get):
    thread = get("/background")
    assert [*agent.attach(thread)][-1].result.stop == "answered"
    assert [get("/sync"), get("/async")] == ["answered"] * 2

VIEWS = {"sync": sync_view, "async": async_view, "background": background_view}
"""
FRAMEWORKS = {
    "django": """
        import django, django.conf
        database = {"ENGINE": "django.db.backends.sqlite3", "NAME": "site.db"}
        django.conf.settings.configure(
            ROOT_URLCONF="__main__", ALLOWED_HOSTS=["*"], DATABASES={"default": database}
        )
        django.setup()
        from django.http import HttpResponse as respond
        from django.test import Client
        from django.urls import path
        urlpatterns = [path(name, view) for name, view in VIEWS.items()]
        check(lambda address: Client().get(address).text)
        django.db.connection.cursor()
    """,
    "flask": """
        import flask
        app, respond = flask.Flask("site"), str
        for name, view in VIEWS.items():
            app.get(f"/{name}")(view)
        check(lambda address: app.test_client().get(address).text)
    """,
}
ENDINGS = {
    "exit": ('agent.start("Pay."); entered.wait()', 0),
    "close": ('agent.start("Pay."); entered.wait(); agent.close(); __import__("os")._exit(0)', 0),
    "SIGTERM": (
        """
        import os
        threading.Thread(target=lambda: entered.wait() and os.kill(os.getpid(), 15)).start()
        async def serve():
            await agent.astart("Pay.")
            await asyncio.sleep(60)
        asyncio.run(serve())
        """,
        -signal.SIGTERM,
    ),
}


def run(folder, *parts):
    program = "\n".join(map(textwrap.dedent, parts))
    command = [sys.executable, "-c", program]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_sync_async_and_background_views_work(framework, tmp_path):
    ended = run(tmp_path, AGENT, VIEWS, FRAMEWORKS[framework])
    assert ended.returncode == 0, ended.stderr
    with Storage(tmp_path / "runs.db") as storage:
        assert [action.status for action in storage.actions()] == ["done"] * 6


def test_green_threads_are_refused_before_anything_has_begun(tmp_path):
    ended = run(tmp_path, "from gevent import monkey; monkey.patch_all()", AGENT)
    assert "needs real threads" in ended.stderr and not [*tmp_path.iterdir()]


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_shutdown_lets_a_started_write_finish_and_leaves_the_rest(ending, tmp_path):
    program, code = ENDINGS[ending]
    ended = run(tmp_path, AGENT, program)
    with Storage(tmp_path / "runs.db") as storage:
        [task], actions = storage.threads(), storage.actions()
    assert "failed" not in ended.stderr
    assert (ended.returncode, task.stop, [each.status for each in actions]) == (
        code,
        None,
        ["done"],
    )


def test_a_blocking_run_inside_an_async_tool_is_refused_at_once():
    inner, errors = scripted(["Hello."])[0], []

    @tool(effect="read", outside=False)
    async def billing() -> str:
        """Ask the billing agent."""
        try:
            return inner.run("Hi.").answer
        except CheckreinError as error:
            errors.append(str(error))
            return "refused"

    outer, _ = scripted([call("billing"), "Done."] * 2, billing)
    outer.run("Go.")
    assert "Await the async method" in errors.pop() and inner.storage.threads() == []
    asyncio.run(outer.arun("Go."))  # on its caller's own loop, it holds up only that caller
    assert errors == []
