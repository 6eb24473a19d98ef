"""`checkrein serve`: an agent with its console, for one developer on their own machine."""

import secrets
import socket
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from checkrein.cli.console import say
from checkrein.cli.options import TaskFlags, local_user, with_flags
from checkrein.errors import UsageError
from checkrein.state.principal import Principal

if TYPE_CHECKING:
    from fastapi import FastAPI

    from checkrein.agent import Agent

_HOST = "127.0.0.1"


@with_flags
def serve(
    port: Annotated[int, Option(min=0, max=65535, help="With 0, a free one is chosen.")] = 8000,
    *,
    flags: TaskFlags,
) -> None:
    """Serve an agent and its console on this machine, behind a token."""
    from checkrein import server  # noqa: F401, I001  It names the extra, if that is missing.

    import uvicorn

    from checkrein.cli.agents import build_agent, import_deps

    try:
        listener = socket.create_server((_HOST, port))
    except OSError as error:
        raise UsageError(f"Port {port} cannot be used: {error.strerror}. Pass --port.") from None
    with listener, build_agent(flags) as agent:
        port = listener.getsockname()[1]
        people = {secrets.token_urlsafe(24): each for each in _people(agent, flags.principal)}
        app = _app(agent, people, import_deps(flags.deps), f"checkrein-{port}")
        for place, (token, person) in enumerate(people.items()):
            lead = f"To approve as {person.id}, use a private window" if place else "Open"
            say(f"{lead}: http://{_HOST}:{port}/?token={token}")
        say("A program sends the token as 'Authorization: Bearer TOKEN'. Ctrl-C stops the server.")
        config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=3)
        uvicorn.Server(config).run([listener])


def _people(agent: "Agent[Any]", given: Principal | None) -> list[Principal]:
    """Return the developer, and as many second people as the tools need."""
    own = given or agent._config.guard.principal
    own = replace(own, id=own.id or local_user() or "developer", roles={*own.roles, "operator"})
    tools = [each for each in agent.describe_tools().values() if each.approvers]
    roles = {role for each in tools for role in each.approvers}
    count = max((each.quorum for each in tools), default=0)
    return [own, *(Principal(f"approver-{n + 1}", own.tenant, roles) for n in range(count))]


def _app(
    agent: "Agent[Any]", people: Mapping[str, Principal], deps_for: Any, cookie: str
) -> "FastAPI":
    from fastapi import Request, Response
    from fastapi.middleware.trustedhost import TrustedHostMiddleware
    from fastapi.responses import RedirectResponse

    from checkrein.server import create_app

    def holder(given: str) -> Principal | None:
        fits = (t for t in people if secrets.compare_digest(t.encode(), given.encode()))
        return people.get(next(fits, ""))

    async def authenticate(request: Request) -> Principal | None:
        bearer = request.headers.get("authorization", "").removeprefix("Bearer ")
        return holder(bearer or request.cookies.get(cookie, ""))

    app = create_app(agent, authenticate=authenticate, deps_for=deps_for)
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=[_HOST, "localhost"])

    @app.get("/", include_in_schema=False)
    async def sign_in(token: str = "") -> Response:
        response = RedirectResponse("console/")
        if holder(token):
            response.set_cookie(cookie, token, httponly=True, samesite="lax")
        return response

    return app
