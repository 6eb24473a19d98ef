"""Where each target of a call came from. The rules are in `docs/security.md`."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from langchain_core.messages import BaseMessage

from checkrein.errors import ToolError
from checkrein.redaction import Redactor, printable
from checkrein.runtime.digests import digest
from checkrein.runtime.media import is_media
from checkrein.state.addresses import MAX_LENGTH, addresses, canonical, is_small_number, links, urls
from checkrein.state.history import History, is_said_by_user, receipt
from checkrein.state.origins import OriginIndex
from checkrein.state.results import whole_result
from checkrein.state.schema import Origin
from checkrein.tools.arguments import Values
from checkrein.tools.arguments.schemas import key_names
from checkrein.tools.declaration.contract import Contract
from checkrein.tools.declaration.control import READ_RESULT
from checkrein.tools.values import dumps, embedded_json

USER = "the user's words"
SENSITIVE = "It carries a sensitive value."
MAX_VALUES = 1_000  # targets and addresses of one call that are looked up; with more, it asks
_TOLD = 10  # values about which an approver is told
_SEARCHED = 50  # newest results, in which a value with no origin is looked for


@dataclass(frozen=True)
class Origins:
    """Traces the values of a thread's calls to their origins. Its methods use the database."""

    index: OriginIndex
    sensitive: Collection[str]
    tracked: bool  # all is indexed as it comes, since the newest messages alone would not do
    hears_user: bool  # or else its requests are written by a tool

    def note(self, messages: Sequence[BaseMessage]) -> None:
        """Index what the user and the model have said since the last time."""
        new = []
        for back, message in enumerate(reversed(messages)):
            user = self.hears_user and is_said_by_user(message)
            asked = [call["args"] for call in getattr(message, "tool_calls", ())]
            if texts := [message.text] if user else [*_leaves(asked, keys=True)]:
                if self.index.has(name := digest([message.id or len(messages) - back, texts])):
                    break
                new.append((user, name, texts))
            # A host may have sent this result, so that no call of ours has brought it.
            self._note_secrets(message.text if message.type == "tool" else asked)
        for user, name, texts in reversed(new):
            self.index.add_words("user" if user else "model", name, texts)

    def note_answer(self, answer: Any) -> None:
        """Index the user's answer to a question. A file in it is not their words."""
        self.index.add_words("user", digest(answer), [*_leaves(_without_files(answer))])

    def note_result(self, contract: Contract, source: str, data: Any) -> None:
        self.index.add_fields(
            (value, argument, f"the field {name} of {source}, from {contract.name}")
            for name, arguments in contract.trusted_fields.items()
            for value in _field(embedded_json(data), name)
            for argument in arguments
        )
        self._note_secrets(data)

    def _note_secrets(self, data: Any) -> None:
        if self.sensitive and self.tracked and data:
            (probe := Redactor(self.sensitive)).learn(data)
            self.index.add_secrets(probe.remembered())

    def trace(self, contract: Contract, given: Mapping[str, Any], values: Values) -> list[Origin]:
        """Return the origin of each filled target, and of each address in the other arguments."""
        filled, keys = values.filled(), key_names(contract.arguments.schema)
        found: list[Origin] = []
        targets: set[tuple[str, str]] = set()
        for name in contract.targets:
            final, written = ([*_target(args, name, keys)] for args in (filled, {**given}))
            origins = self._traced(name, final)
            # What a validator has made of a value comes from where that value does.
            if not _is_known(origins) and len({*written}) >= len({*final}):
                origins = before if _is_known(before := self._traced(name, written)) else origins
            found += origins
            targets |= {(name.partition(".")[0], value) for value in (*final, *written)}
        others = (
            (name, address)
            for name, value in filled.items()
            for text in _leaves([value, given.get(name)], keys=True)
            if (name, text) not in targets
            for address in addresses(text)
        )
        for name, address in [*dict.fromkeys(others)][: MAX_VALUES + 1]:
            origin = USER if self.index.user_said(address.removeprefix("mailto:")) else None
            found.append(Origin(argument=name, value=address, origin=origin, target=False))
        return found[: MAX_VALUES + 1]

    def trace_urls(
        self, values: Values, history: History, echoing: Collection[str]
    ) -> list[Origin]:
        """Return the origin of each URL in a read that declares no targets.

        A URL that is a whole value of a result has one too. It was there before the model chose
        it, so it carries nothing out.
        """
        self.note(history.messages)
        found = urls_in(values)[: MAX_VALUES + 1]
        origins = {url: self._origin(url, None) for _, url in found}
        if unknown := [url for url, origin in origins.items() if not origin]:
            origins |= self._standing_alone(unknown, history, echoing)
        return [
            Origin(argument=n, value=url, origin=origins[url], target=False) for n, url in found
        ]

    def _standing_alone(
        self, wanted: Sequence[str], history: History, echoing: Collection[str]
    ) -> dict[str, str]:
        """Say where each value is all of a result's text or field, if the model never wrote it."""
        left, found = {canonical(value): value for value in wanted}, dict[str, str]()
        newest = [*history.sources][-_SEARCHED:]
        for message in history.messages:
            source = receipt(message).get("source")
            if source in newest and message.name not in (READ_RESULT.name, *echoing):
                for text in _leaves(embedded_json(self._whole(message))):
                    if len(text) <= MAX_LENGTH and (value := left.pop(canonical(text), None)):
                        found[value] = f"a whole value of {source}, from {message.name}"
            asked = [call["args"] for call in getattr(message, "tool_calls", ())]
            for written in (url for text in _leaves(asked) for url in urls(text)):
                left.pop(canonical(written), None)
        return found

    def _whole(self, message: Any) -> Any:
        with suppress(ToolError, ValueError):  # a host may have changed the message
            return whole_result(self.index.database, message)

    def _traced(self, name: str, values: Sequence[str]) -> list[Origin]:
        return [
            Origin(argument=name, value=value, origin=self._origin(value, name), target=True)
            for value in [*dict.fromkeys(values)][: MAX_VALUES + 1]
        ]

    def _origin(self, value: str, argument: str | None) -> str | None:
        if not is_small_number(value) and self.index.user_said(value):
            return USER
        where, echoed = self.index.field(value, argument)
        return None if echoed else where

    def doubts(self, origins: Sequence[Origin], values: Values, history: History) -> list[str]:
        """Why a call with these origins needs a person after outside content, if it does."""
        strange = [each for each in origins if each["origin"] is None]
        results = self._results(history) if strange else {}
        doubts = [self._explained(each, results) for each in strange[:_TOLD]]
        if len(strange) > _TOLD or len(origins) > MAX_VALUES:
            doubts.append("More values have no origin, or were too many to look up.")
        return doubts + [SENSITIVE] * self._is_sensitive(values)

    def _is_sensitive(self, values: Values) -> bool:
        if not self.sensitive:
            return False
        probe = Redactor(self.sensitive)
        for secret in self.index.secrets():
            probe.remember(secret)
        return "field" in probe.found(values.shown)

    def _results(self, history: History) -> dict[str, str]:
        """The whole text of the newest results, by the words for each."""
        texts = {}
        for source, message in [*history.sources.items()][-_SEARCHED:]:
            if message.name != READ_RESULT.name:  # a page of one of the others
                texts[f"{source}, from `{message.name}`"] = dumps(self._whole(message)).lower()
        return texts

    def _explained(self, each: Origin, results: Mapping[str, str]) -> str:
        value, argument = each["value"], each["argument"]
        named = f"`{argument}`: {printable(value[:200]).replace(chr(10), ' ')}"
        if each["target"] and (where := self.index.field(value, argument)[0]):
            return f"{named} is {where}, but the model wrote it first."
        escaped = dumps(canonical(value))[1:-1].lower()
        holding = [where for where, text in results.items() if escaped in text]
        if is_small_number(value):
            return f"{named} is in no trusted field, and is too short to look for in any words."
        if holding:
            return f"{named} stands only in {'; '.join(holding[:3])}."
        if not each["target"]:
            return f"{named} looks like an address, and does not stand whole in the user's words."
        return f"{named} does not stand whole in the user's words or in a trusted field."

    def unknown_links(self, answer: Any, messages: Sequence[BaseMessage]) -> list[str]:
        found = [*dict.fromkeys(link for text in _leaves(answer) for link in links(text))]
        if found:
            self.note(messages)
        known = {x for x in found[:MAX_VALUES] if self._origin(x.removeprefix("mailto:"), None)}
        return [link for link in found if link not in known]


def urls_in(values: Values) -> list[tuple[str, str]]:
    """Return each URL that the model has put into a call, with the name of its argument."""
    texts = (
        (n, text) for n, value in values.filled().items() for text in _leaves(value, keys=True)
    )
    return [*dict.fromkeys((name, url) for name, text in texts for url in urls(text))]


def _is_known(origins: Sequence[Origin]) -> bool:
    return all(each["origin"] for each in origins)


def _without_files(value: Any) -> Any:
    if isinstance(value, dict):
        is_file = is_media(value) or "mime_type" in value
        return None if is_file else [*map(_without_files, value.values())]
    return [*map(_without_files, value)] if isinstance(value, list) else value


def _leaves(value: Any, *, keys: bool = False) -> Iterator[str]:
    if isinstance(value, dict):
        yield from _leaves([*value.values(), *(value if keys else ())], keys=keys)
    elif isinstance(value, list):
        for item in value:
            yield from _leaves(item, keys=keys)
    elif value not in (None, ""):
        yield str(value)


def _target(value: Any, path: str, declared: Collection[str]) -> Iterator[str]:
    """All that stands under `a` or `a.b`. A key that the schema does not declare is a value too."""
    name, _, rest = path.partition(".")
    if isinstance(value, list):
        for item in value:
            yield from _target(item, path, declared)
    elif not isinstance(value, dict):  # also a plain value where an object could have stood
        yield from _leaves(value)
    elif path:
        yield from _target(value.get(name), rest, declared)
    else:
        yield from (key for key in value if key not in declared)
        yield from _target([*value.values()], path, declared)


def _field(data: Any, path: str) -> Iterator[str]:
    """The values under `a` or `a.b` in each record of a result."""
    name, _, rest = path.partition(".")
    if isinstance(data, dict) and name not in data:  # an envelope around the records
        lists = (data[key] for key in data if path != "*" or key == "items")
        data = [item for each in lists if isinstance(each, list) for item in each]
    for record in data if isinstance(data, list) else [data] * (path != "*"):
        found = record if path == "*" else record.get(name) if isinstance(record, dict) else None
        items = found if isinstance(found, list) and path != "*" else [found]
        if rest:
            yield from _field(items, rest)
        else:
            yield from (str(x) for x in items if type(x) in (str, int, float) and x != "")
