"""Puts the routes, the console and the upkeep together."""

from collections.abc import Awaitable, Callable, Collection, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException
from starlette.types import Scope

from checkrein import Action, Agent, CheckreinError, Guard, Principal
from checkrein.server import actions, operations, threads
from checkrein.server.host import Host
from checkrein.server.problems import response_for
from checkrein.server.upkeep import Upkeep
from checkrein.server.watcher import Watcher

if TYPE_CHECKING:
    from checkrein.alerts import Alerts
    from checkrein.state.tasks import TaskInfo

LARGEST_BODY = 1_000_000  # bytes, of any request but a message
_PAGE_HEADERS = {
    "Cache-Control": "no-cache",
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; object-src 'none'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
Facts = Mapping[str, object] | None


class _Console(StaticFiles):
    """The console's files. They hold no data, and so need no sign-in."""

    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        response.headers.update(_PAGE_HEADERS)
        return response


def create_app(
    agent: Agent[Any] | Guard,
    *,
    authenticate: Callable[[Request], Principal | Awaitable[Principal | None] | None],
    deps_for: Callable[[Principal], Any] | None = None,
    continue_graph: Callable[["TaskInfo"], object] | None = None,
    facts: Callable[[Action], Facts | Awaitable[Facts]] | None = None,
    alerts: "Alerts | None" = None,
    trusted_origins: Collection[str] = (),
    every: float = 5,
) -> FastAPI:
    """Return a FastAPI app that serves an agent, with the console at `/console/`.

    Each function that you pass may be sync or async.

    To mount it, pass its lifespan on, as in `FastAPI(lifespan=app.router.lifespan_context)`.
    Otherwise it does not let started writes finish at shutdown.

    A message may have 20,000 characters and 28 MB, and any other request 1 MB. A thread's id cannot
    hold a slash. A stream of events ends when its task stops, or after ten minutes with
    `follow=true`. A search by text reads 1,000 actions in each request, because arguments may be
    encrypted. The console does not translate the names of tools and arguments, or rare reasons.

    Args:
        agent: An `Agent`, or a `Guard`, which gets no conversations.
        authenticate: It returns the request's signed-in `Principal`, or `None`. The role `operator`
            looks after its tenant. An operator with no tenant looks after all of them.
        deps_for: It makes `deps` from the principal of a task.
        continue_graph: It runs your own graph again for a task, as in `Guard.recover`.
        facts: It returns labels and values from your own data, which approvers see below an
            action's arguments. If it raises, that action is shown with a warning.
        alerts: They are delivered on the timer.
        trusted_origins: Other sites, such as `"https://shop.example"`, whose pages may change
            things. They need CORS as well.
        every: The seconds between two rounds of recovery and alerts.
    """
    if not isinstance(agent, Agent | Guard):
        raise CheckreinError(
            f"create_app serves an Agent or a Guard, not a {type(agent).__name__}."
        )
    optional = (deps_for, continue_graph, facts)
    if not callable(authenticate) or not all(f is None or callable(f) for f in optional):
        raise CheckreinError("authenticate, deps_for, continue_graph and facts are functions.")
    if isinstance(trusted_origins, str):
        raise CheckreinError("trusted_origins is a list. Put a single one in [].")
    if not isinstance(every, int | float) or not every > 0:
        raise CheckreinError(f"every is a number of seconds above 0, not {every!r}.")
    host = Host(agent, authenticate, *optional, frozenset(trusted_origins))
    upkeep = Upkeep(host, watcher := Watcher(host), alerts, every)
    app = FastAPI(
        title="checkrein",
        version=version("checkrein"),
        lifespan=upkeep.lifespan,
        max_body_size=LARGEST_BODY,
        docs_url=None,  # these two pages load their scripts from an outside host
        redoc_url=None,
    )
    app.state.host, app.state.watcher, app.state.upkeep = host, watcher, upkeep
    for kind in (HTTPException, CheckreinError):
        app.add_exception_handler(kind, lambda _, error: response_for(error))

    @app.get("/health")
    async def health() -> dict[str, str]:
        """Answer 200 if the storage can be read, and 503 if not. It needs no sign-in."""
        upkeep.start_if_mounted()
        await run_in_threadpool(host.storage.ping)
        return {"status": "ok"}

    if isinstance(agent, Agent):
        app.include_router(threads.router)
    app.include_router(actions.router)
    app.include_router(operations.router)
    app.mount("/console", _Console(directory=Path(__file__).with_name("console"), html=True))
    return app
