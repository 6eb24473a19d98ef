"""An HTTP server for an agent or a guard, with a console for those who approve and operate."""

try:
    from checkrein.server.app import create_app
except ModuleNotFoundError as error:
    if error.name not in ("fastapi", "starlette", "sse_starlette"):
        raise
    from checkrein.errors import missing_extra

    raise missing_extra("server", "The server") from error

__all__ = ["create_app"]
