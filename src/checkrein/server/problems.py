"""Errors as a client gets them: a `code` for programs, and a `detail` with nothing internal."""

import logging

from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from checkrein import CheckreinError, NotOwner, Overloaded, StorageError, ThreadBusy

log = logging.getLogger("checkrein.server")
_CODES = {404: "not_found", 405: "not_allowed", 413: "too_large"}


class Problem(BaseModel):
    """Why a request was refused."""

    code: str
    detail: str


class Refusal(Exception):
    """Ends a request with this status, code and detail."""

    def __init__(self, status: int, code: str, detail: str) -> None:
        super().__init__(detail)
        self.status, self.code, self.detail = status, code, detail


def not_found(what: str) -> Refusal:
    """What belongs to somebody else is refused in the same words as what does not exist."""
    return Refusal(404, "not_found", f"There is no such {what}.")


def forbidden(detail: str) -> Refusal:
    return Refusal(403, "forbidden", detail)


def _refusal(error: Exception) -> Refusal:
    match error:
        case Refusal():
            return error
        case HTTPException():
            return Refusal(
                error.status_code, _CODES.get(error.status_code, "invalid"), error.detail
            )
        case RequestValidationError():
            first = error.errors()[0]
            code = "too_large" if first["type"].endswith("too_long") else "invalid"
            return Refusal(422, code, f"{'.'.join(map(str, first['loc']))[:200]}: {first['msg']}.")
        case NotOwner():
            return not_found("thread")
        case ThreadBusy():
            return Refusal(409, "busy", "It is still at work. Try again in a moment.")
        case Overloaded() | StorageError():
            log.warning("A request was turned away: %s", error)
            return Refusal(503, "unavailable", "The service is unavailable. Try again later.")
        case CheckreinError() if isinstance(error, PermissionError):
            return forbidden(str(error))
        case CheckreinError():
            return Refusal(400, "refused", str(error))
    log.error("A request failed.", exc_info=error)
    return Refusal(500, "internal", "The server failed. Its log says why.")


def response_for(error: Exception) -> JSONResponse:
    refusal = _refusal(error)
    body = {"code": refusal.code, "detail": refusal.detail.encode(errors="replace").decode()}
    return JSONResponse(
        body, refusal.status, error.headers if isinstance(error, HTTPException) else None
    )
