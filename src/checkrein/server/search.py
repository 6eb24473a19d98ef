"""Finds the actions that a person may see, a page at a time, and writes them as CSV."""

import csv
import io
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from checkrein import Action, Principal
from checkrein.server import access
from checkrein.server.host import Host
from checkrein.server.routing import Name
from checkrein.server.views import STATUSES, Status, as_text, view

SCANNED = 1_000  # actions that one request reads, in search of a text or of an approver's own
_COLUMNS = (
    *("id", "created", "updated", "tenant", "user", "tool", "args", "status", "reason", "result"),
    *("approver", "votes", "settled_by", "thread_id", "task_id", "undoes", "ordered_by"),
)
Time = Annotated[float, Field(ge=0, le=1e11, description="Seconds since the epoch.")]


class Filter(BaseModel):
    model_config = ConfigDict(extra="forbid")  # an unknown filter must not look as if it held

    status: list[Status] = Field([], max_length=20, description="By default, every status.")
    tool: Name | None = None
    thread_id: Name | None = None
    since: Time | None = None
    until: Time | None = None
    q: str = Field(
        "",
        max_length=256,
        description="An action's id, a thread's id, or text in the arguments or the user's id.",
    )
    order: Literal["oldest", "newest"] = "oldest"


class PageOf(Filter):
    limit: int = Field(50, ge=1, le=200)
    after: Name | None = Field(None, description="The `next` of the page before.")


def find(
    host: Host, user: Principal, wanted: Filter, limit: int, after: str | None
) -> tuple[list[Action], str | None]:
    """Return a page, and where the next begins. It blocks.

    Arguments and roles may be encrypted, so they are matched here and not by the database.
    """
    text, thread = wanted.q.strip(), wanted.thread_id
    if text and (named := host.find_action(text)) and access.may_see(user, named):
        return [named], None
    if text and not thread and _has_actions_in(host, user, text):
        text, thread = "", text
    is_staff = access.is_operator(user) or host.is_approver(user)
    found: list[Action] = []
    size, read = limit + 1, 0
    while read < SCANNED:
        page = host.actions(
            thread,
            status={*wanted.status} or STATUSES,
            tenant=access.tenants_of(user),
            principal=None if is_staff else user,
            tool=wanted.tool,
            since=wanted.since,
            until=wanted.until,
            newest_first=wanted.order == "newest",
            limit=size,
            after=after,
        )
        found += [each for each in page if access.may_see(user, each) and _holds(each, text)]
        if len(found) > limit:
            return found[:limit], found[limit - 1].id
        if len(page) < size:
            return found, None
        read, after = read + size, page[-1].id
        size = SCANNED - read
    return found, after


def _has_actions_in(host: Host, user: Principal, thread: str) -> bool:
    some = host.actions(thread, status=STATUSES, limit=200)
    return any(access.may_see(user, each) for each in some)


def _holds(action: Action, text: str) -> bool:
    if not text:
        return True
    values = [action.principal.id, action.tool, *map(as_text, action.args.values())]
    return text.casefold() in "\n".join(values).casefold()


def as_csv(host: Host, user: Principal, wanted: Filter) -> Iterator[str]:
    """Yield every action that fits, in pieces. The first mark tells Excel that this is UTF-8."""
    yield "\ufeff" + _lines([_COLUMNS])
    after = None
    while True:
        page, after = find(host, user, wanted, SCANNED // 2, after)
        rows = (view(host, each, user).model_dump() for each in page)
        yield _lines([_cell(name, row[name]) for name in _COLUMNS] for row in rows)
        if not after:
            return


def _cell(name: str, value: Any) -> str:
    if name in ("created", "updated"):
        return datetime.fromtimestamp(value, UTC).isoformat(timespec="seconds")
    text = "" if value is None else ", ".join(value) if name == "votes" else as_text(value)
    is_formula = text.lstrip().startswith((*"=+-@", *"＝＋－＠")) or text.startswith((*"\t\r\n",))
    return f"'{text}" if is_formula else text


def _lines(rows: Iterable[Iterable[str]]) -> str:
    csv.writer(out := io.StringIO(), quoting=csv.QUOTE_ALL).writerows(rows)
    return out.getvalue()
