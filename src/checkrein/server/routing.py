"""What happens to each request before its route: the cross-site check, and sign-in."""

from collections.abc import Callable, Collection, Coroutine
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Path, Query, Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel, ConfigDict, Field

from checkrein import Principal
from checkrein.server import access
from checkrein.server.host import Host, called
from checkrein.server.problems import Problem, Refusal, forbidden, response_for

HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'none'; frame-ancestors 'none'; sandbox",
    "X-Content-Type-Options": "nosniff",
}


def is_cross_site(request: Request, trusted: Collection[str]) -> bool:
    """Return whether a browser says that another site's page sent this. Programs say nothing."""
    origin, site = request.headers.get("origin"), request.headers.get("sec-fetch-site")
    if origin in trusted:
        return False
    if site:
        return site not in ("same-origin", "none")
    return origin is not None and origin.partition("://")[2] != request.headers.get("host")


async def _sign_in(request: Request) -> Principal:
    host: Host = request.app.state.host
    if request.method != "GET" and is_cross_site(request, host.trusted_origins):
        raise Refusal(403, "cross_site", "A page of another site cannot change anything here.")
    user = await called(host.authenticate, request)
    if user is None:
        raise Refusal(401, "signed_out", "Sign in first.")
    if not isinstance(user, Principal):
        raise TypeError(f"authenticate returns a Principal or None, not a {type(user).__name__}.")
    return user


class SignedInRoute(APIRoute):
    """Signs the user in before the body is read, and turns each error into a `Problem`."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def signed_in(request: Request) -> Response:
            try:
                request.app.state.upkeep.start_if_mounted()
                request.state.checkrein_user = await _sign_in(request)
                response = await handle(request)
            except Exception as error:
                response = response_for(error)
            for name, value in HEADERS.items():
                response.headers.setdefault(name, value)
            return response

        return signed_in


def new_router(tag: str) -> APIRouter:
    problem = {"model": Problem, "description": "It was refused."}
    return APIRouter(
        route_class=SignedInRoute, tags=[tag], responses={"4XX": problem, 503: problem}
    )


async def _host(request: Request) -> Any:
    return request.app.state.host


async def _user(request: Request) -> Any:
    return request.state.checkrein_user


Hosted = Annotated[Host, Depends(_host)]
User = Annotated[Principal, Depends(_user)]


async def _operator(user: User) -> Principal:
    if not access.is_operator(user):
        raise forbidden(f"This needs the role {access.OPERATOR}.")
    return user


Operator = Annotated[Principal, Depends(_operator)]
Id = Annotated[str, Path(min_length=1, max_length=256)]
Name = Annotated[str, Field(min_length=1, max_length=256)]
Reason = Annotated[str, Field(max_length=1000)]
Limit = Annotated[int, Query(ge=1, le=200)]
After = Annotated[str | None, Query(max_length=256, description="The `next` of the page before.")]


class Body(BaseModel):
    """A misspelt field or a "false" in quotes must not pass for a decision."""

    model_config = ConfigDict(extra="forbid", strict=True)
