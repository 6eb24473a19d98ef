"""Tells people what needs them, through any service that Apprise knows."""

import json
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING
from urllib.parse import quote

from checkrein.errors import UsageError, missing_extra
from checkrein.redaction import visible
from checkrein.runtime.digests import digest
from checkrein.runtime.settings import FLAG, NONE, Kind, check_settings, function_of
from checkrein.state import alerts
from checkrein.state.alerts import Alert
from checkrein.state.budget import Stop
from checkrein.state.database import Database
from checkrein.storage import Storage
from checkrein.trace.records import load_trace

if TYPE_CHECKING:
    from apprise import Apprise

__all__ = ["Alerts"]

Urls = str | Iterable[str]

_FIRST_RETRY, _LONGEST_RETRY = 10, 3_600  # seconds
_SEND_SECONDS = alerts.CLAIM_SECONDS / 2
_MOST_MESSAGES = 50  # to one URL, in one call
_MOST_THREADS = 5  # that are named for one cause. Beyond that, they share a message
_MOST_CHARACTERS = 500  # of a value that others wrote
_WORKERS = 8
_TITLES = {
    "pending": "An action needs a decision",
    "unknown": "It is not known whether an action took effect",
    "stalled": "A task has stalled",
}
_CAUSES: dict[str, str] = {
    Stop.model_error: "The model could not be used.",
    Stop.halted: "An operator has halted the work.",
    Stop.spend_cap: "A spend cap has been reached.",
}
_IDLE = "The work should go on, and no process has taken it up."
# Even in plain text, chat services read these as a mention or a link with a label of its own.
_INERT = str.maketrans("<>@", "＜＞＠")
_CONSOLE = Kind(
    "an address that starts with https:// or http://",
    lambda value: isinstance(value, str) and value.startswith(("https://", "http://")),
)

log = logging.getLogger("checkrein.alerts")


class Alerts:
    """Tells people of pending actions, unknown outcomes and stalled tasks.

    It needs the `alerts` extra.

    A message may arrive twice if its worker dies while it sends. One that fails is tried again
    after 10 seconds, and then at longer intervals of up to an hour. Stalled tasks are those of
    `Storage.stalled`. More than five with one cause share a message, and those that stalled over a
    week ago get none.

    Args:
        urls: One Apprise URL or a list of them, or a function that gives those of a tenant.
        console: The address of the console, to which each alert then links.
        arguments: Whether to show an action's arguments, redacted as in its trace.
    """

    def __init__(
        self,
        urls: Urls | Callable[[str | None], Urls | None],
        *,
        console: str | None = None,
        arguments: bool = False,
    ) -> None:
        try:
            import apprise
        except ImportError:
            raise missing_extra("alerts", "Sending alerts") from None
        check_settings("Alerts", locals(), console=_CONSOLE | NONE, arguments=FLAG)
        self._apprise, self._services = apprise, dict[str, "Apprise"]()
        self._console, self._arguments = console and console.partition("#")[0], arguments
        if callable(urls):
            check_settings("Alerts", locals(), urls=function_of("tenant"))
        self._urls = urls if callable(urls) else self._checked(urls)
        if self._urls == []:
            raise UsageError("Alerts: urls is empty, so nobody would be told.")

    def deliver(self, storage: Storage) -> int:
        """Send the alerts that are due, and return how many messages arrived. It blocks.

        Call it every few seconds, in as many processes as you like. A message that fails is logged,
        and a later call tries it again.
        """
        if not isinstance(storage, Storage):
            raise UsageError("deliver() takes a Storage, such as agent.storage.")
        database = storage._readable()
        outlook = alerts.look(database)
        urls = {name: self._urls_of(name) for name in {each.tenant for each in outlook.alerts}}
        addresses = {url: digest(url) for some in urls.values() for url in some}
        due = defaultdict[str, list[Alert]](list)
        for alert in outlook.alerts:
            for url in urls[alert.tenant]:
                if outlook.is_due(alert, addresses[url]):
                    due[url].append(alert)
        with ThreadPoolExecutor(_WORKERS, "checkrein-alerts") as pool:
            return sum(pool.map(partial(self._send_all, database), due, due.values()))

    def _checked(self, urls: Urls | None) -> list[str]:
        """Return the URLs as a list. An error shows none of them, since they hold secrets."""
        listed = [*urls] if isinstance(urls, Iterable) and not isinstance(urls, str) else [urls]
        checked = []
        for number, url in enumerate(listed, 1):
            if not isinstance(url, str):
                raise UsageError(f"Alerts: URL {number} is a {type(url).__name__}, not a string.")
            if url not in self._services:
                service = self._apprise.Apprise()
                if not service.add(url) or len(service) != 1:
                    raise UsageError(
                        f"Alerts: URL {number} is not one URL that Apprise can use. Write it like "
                        "feishu://TOKEN or mailtos://USER:PASSWORD@HOST, and several as a list."
                    )
                self._services[url] = service
            checked.append(url)
        return [*dict.fromkeys(checked)]

    def _urls_of(self, tenant: str | None) -> list[str]:
        if not callable(self._urls):
            return self._urls
        try:
            return self._checked(self._urls(tenant) or ())
        except Exception:  # the other tenants are told all the same
            log.exception("The URLs of tenant %r cannot be used, so its alerts wait.", tenant)
            return []

    def _send_all(self, database: Database, url: str, due: Sequence[Alert]) -> int:
        """Send messages to one URL until one fails, and return how many arrived."""
        address, sent = digest(url), 0
        for group in _messages(due):
            claimed = {a: n for a in group if (n := alerts.claim(database, a, address))}
            if not claimed:
                continue
            title, body = self._text(database, [*claimed])
            arrived = self._services[url].notify(
                body, title, "warning", "text", interpret_escapes=False, timeout=_SEND_SECONDS
            )
            wait = min(_LONGEST_RETRY, _FIRST_RETRY * 2 ** min(max(claimed.values()) - 1, 20))
            for alert in claimed:
                alerts.record(database, alert, address, None if arrived else wait)
            if not arrived:
                name = self._services[url][0].service_name
                log.warning("An alert did not reach %s. The next try is in %d s.", name, wait)
                break
            if (sent := sent + 1) == _MOST_MESSAGES:
                break
        return sent

    def _text(self, database: Database, group: Sequence[Alert]) -> tuple[str, str]:
        """Return the title and the body of one message."""
        alert = group[0]
        title = _TITLES[alert.kind] if len(group) == 1 else f"{len(group)} tasks have stalled"
        lines = [] if alert.tenant is None else [f"Tenant: {_inert(alert.tenant)}"]
        if alert.kind == "stalled":
            lines.append(_CAUSES.get(alert.version, _IDLE))
            for each in group[:_MOST_THREADS]:
                lines += self._naming("thread", each.thread)
            return title, "\n".join(lines)
        lines += [f"Tool: {_inert(alert.tool)}", *self._naming("action", alert.subject)]
        if self._arguments:  # last, since a service may cut a message short
            stories = load_trace(database, alert.task).actions
            args = next((story.args for story in stories if story.id == alert.subject), None)
            lines.append(f"Arguments: {_inert(json.dumps(args, ensure_ascii=False))}")
        return title, "\n".join(lines)

    def _naming(self, what: str, name: str) -> list[str]:
        link = [f"{self._console}#/{what}s/{quote(name, safe='')}"] if self._console else []
        return [f"{what.title()}: {_inert(name)}", *link]


def _messages(due: Sequence[Alert]) -> Iterator[list[Alert]]:
    """Yield the alerts of each message. One outage stalls many tasks, and is one message."""
    alike = defaultdict[tuple[str | None, str], list[Alert]](list)
    for alert in due:
        if alert.kind == "stalled":
            alike[alert.tenant, _CAUSES.get(alert.version, _IDLE)].append(alert)
        else:
            yield [alert]
    for group in alike.values():
        yield from [group] if len(group) > _MOST_THREADS else ([each] for each in group)


def _inert(value: object) -> str:
    """Return what others wrote as one short line, in which nothing is hidden or calls anybody."""
    text = visible(" ".join(str(value).split())).translate(_INERT)
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}…"
