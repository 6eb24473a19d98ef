"""Where each target of a call came from. The rules are in `docs/security.md`."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from langchain_core.messages import BaseMessage, ToolMessage

from checkrein.addresses import addresses, is_small_number, links
from checkrein.digests import digest
from checkrein.redaction import Redactor, printable
from checkrein.state.history import History, is_said_by_user
from checkrein.state.origins import OriginIndex
from checkrein.state.schema import Origin
from checkrein.tools.arguments import Values
from checkrein.tools.contract import Contract
from checkrein.tools.values import embedded_json

USER = "the user's words"
SENSITIVE = "It carries a sensitive value."
MAX_VALUES = 1_000  # targets and addresses of one call that are looked up; with more, it asks
_TOLD = 10  # values about which an approver is told
_SEARCHED = 50  # newest results, in which a value with no origin is looked for


@dataclass(frozen=True)
class Origins:
    """Its methods use the database."""

    index: OriginIndex
    sensitive: Collection[str]
    tracked: bool  # some tool of the task, at any depth, declares targets
    hears_user: bool  # or else its requests are written by a tool

    def note(self, messages: Sequence[BaseMessage]) -> None:
        """Index what the user and the model have said since the last time."""
        new = []
        for message in reversed(messages):
            user = self.hears_user and is_said_by_user(message)
            asked = [call["args"] for call in getattr(message, "tool_calls", ())]
            if texts := [message.text] if user else [*_leaves(asked, keys=True)]:
                if self.index.has(name := digest([message.id, texts])):
                    break
                new.append((user, name, texts))
        for user, name, texts in reversed(new):
            self.index.add_words("user" if user else "model", name, texts)

    def note_answer(self, answer: Any) -> None:
        """What the user has said to a question."""
        self.index.add_words("user", digest(answer), [*_leaves(answer)])

    def note_result(self, contract: Contract, source: str, data: Any) -> None:
        self.index.add_fields(
            (value, argument, f"the field {name} of {source}, from {contract.name}")
            for name, arguments in contract.trusted_fields.items()
            for value in _field(embedded_json(data), name)
            for argument in arguments
        )
        if self.sensitive:
            (probe := Redactor(self.sensitive)).learn(data)
            self.index.add_secrets(probe.remembered())

    def trace(self, contract: Contract, given: Mapping[str, Any], values: Values) -> list[Origin]:
        """Each target that the model has filled, and each address in its other arguments."""
        shown = {name: values.shown.get(name, raw) for name, raw in given.items()}
        found: list[Origin] = []
        for name in contract.targets:
            # What a validator has made of a value comes from where that value does.
            final, written = self._of_target(name, shown), self._of_target(name, {**given})
            found += written if written and _is_known(written) and not _is_known(final) else final
        targets = {v for t in contract.targets for v in _field([shown, {**given}], t, deep=True)}
        others = (
            (name, address)
            for name in given
            for text in _leaves([shown[name], given[name]], keys=True)
            for address in (
                [] if text in targets and _is_under(name, contract) else addresses(text)
            )
        )
        for name, address in [*dict.fromkeys(others)][: MAX_VALUES + 1]:
            origin = USER if self.index.user_said(address) else None
            found.append(Origin(argument=name, value=address, origin=origin, target=False))
        return found[: MAX_VALUES + 1]

    def _of_target(self, name: str, args: Mapping[str, Any]) -> list[Origin]:
        values = [*dict.fromkeys(_field([args], name, deep=True))][: MAX_VALUES + 1]
        return [
            Origin(argument=name, value=v, origin=self._origin(v, name), target=True)
            for v in values
        ]

    def _origin(self, value: str, argument: str | None) -> str | None:
        if not is_small_number(value) and self.index.user_said(value):
            return USER
        where, echoed = self.index.field(value, argument)
        return None if echoed else where

    def doubts(self, origins: Sequence[Origin], values: Values, history: History) -> list[str]:
        """Why a call with these origins needs a person after outside content, if it does."""
        strange = [each for each in origins if each["origin"] is None]
        doubts = [self._explained(each, history) for each in strange[:_TOLD]]
        if len(strange) > _TOLD or len(origins) > MAX_VALUES:
            doubts.append("More values have no origin, or were too many to look up.")
        if not any(each["target"] for each in origins):
            doubts.append("It fills none of its targets.")
        return doubts + [SENSITIVE] * self._is_sensitive(values)

    def _is_sensitive(self, values: Values) -> bool:
        if not self.sensitive:
            return False
        probe = Redactor(self.sensitive)
        for secret in self.index.secrets():
            probe.remember(secret)
        return "field" in probe.found(values.shown)

    def _explained(self, each: Origin, history: History) -> str:
        value, argument = each["value"], each["argument"]
        named = f"`{argument}`: {printable(value[:200]).replace(chr(10), ' ')}"
        if each["target"] and (where := self.index.field(value, argument)[0]):
            return f"{named} is {where}, but the model wrote it first."
        results: list[tuple[str, ToolMessage]] = [*history.sources.items()][-_SEARCHED:]
        escaped = json.dumps(value, ensure_ascii=False)[1:-1].lower()
        holding = [f"{s}, from `{m.name}`" for s, m in results if escaped in m.text.lower()]
        if holding and not is_small_number(value):
            return f"{named} stands only in {'; '.join(holding[:3])}."
        return f"{named} is not in the user's words or in a trusted field."

    def unknown_links(self, answer: Any, messages: Sequence[BaseMessage]) -> list[str]:
        found = [*dict.fromkeys(link for text in _leaves(answer) for link in links(text))]
        if found:
            self.note(messages)
        return [x for n, x in enumerate(found) if n >= MAX_VALUES or not self._origin(x, None)]


def _is_known(origins: Sequence[Origin]) -> bool:
    return all(each["origin"] for each in origins)


def _is_under(argument: str, contract: Contract) -> bool:
    return any(target.partition(".")[0] == argument for target in contract.targets)


def _leaves(value: Any, *, keys: bool = False) -> Iterator[str]:
    if isinstance(value, dict):
        yield from _leaves([*value.values(), *(value if keys else ())], keys=keys)
    elif isinstance(value, list):
        for item in value:
            yield from _leaves(item, keys=keys)
    elif value not in (None, ""):
        yield str(value)


def _field(data: Any, path: str, *, deep: bool = False) -> Iterator[str]:
    """The values under `a` or `a.b` in each record. If `deep`, also those inside an object."""
    name, _, rest = path.partition(".")
    if isinstance(data, dict) and name not in data and not deep:  # an envelope around the records
        lists = (data[key] for key in data if path != "*" or key == "items")
        data = [item for each in lists if isinstance(each, list) for item in each]
    for record in data if isinstance(data, list) else [data] * (path != "*"):
        found = record if path == "*" else record.get(name) if isinstance(record, dict) else None
        if rest:
            for inner in found if isinstance(found, list) else [found]:
                yield from _field([inner], rest, deep=deep)
        elif deep:
            yield from _leaves(found)
        else:
            items = found if isinstance(found, list) and path != "*" else [found]
            yield from (str(x) for x in items if type(x) in (str, int, float) and x != "")
