"""Which parts of a thread a request keeps, shrinks or drops. Pure, and free of any model."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from langchain_core.messages import BaseMessage

from checkrein.context.relevance import asked_about
from checkrein.state.history import Kind
from checkrein.state.schema import Fate, Span


@dataclass(frozen=True)
class Item:
    """A message, or a reply with all its results, as a selection policy sees it."""

    kind: Kind
    messages: Sequence[BaseMessage]
    tokens: int
    shrunk_tokens: int
    fate: Fate  # at the previous step
    required: bool  # it is kept, whatever the policy says
    obsolete: bool  # an error or a correction that no longer matters

    def size(self, fate: Fate) -> int:
        return {"keep": self.tokens, "shrink": self.shrunk_tokens, "drop": 0}[fate]


Select = Callable[[Sequence[Item], int], Sequence[Fate]]


def oldest_first(items: Sequence[Item], room: int) -> list[Fate]:
    """Change nothing while everything fits; then free half of the room at once.

    Providers cache only an unchanged prefix, so one large eviction beats many small ones.
    """
    fates = [item.fate for item in items]
    used = sum(item.size(item.fate) for item in items)
    if used <= room:
        return fates
    spared = _spared(items, room)
    items = [
        replace(item, required=True) if at in spared else item for at, item in enumerate(items)
    ]
    required = sum(item.size(item.fate) for item in items if item.required)
    target = required + (room - required) // 2
    for index, fate in _evictions(items, (room - required) // 4):
        # What the user says may be a "yes", which must not stay without its question.
        stranded = index > 0 and items[index].kind == "user" and fates[index - 1] == "drop"
        if used <= target and not (items[index].obsolete or (stranded and fate == "drop")):
            break
        used += items[index].size(fate) - items[index].size(fates[index])
        fates[index] = fate
    return fates


def _spared(items: Sequence[Item], room: int) -> set[int]:
    """Return the results that the task asks about, as far as they leave room for new ones."""
    requests = [at for at, item in enumerate(items) if item.required and item.kind == "user"]
    before = reversed(items[: requests[0] + 1] if requests else ())
    said = [item.messages[0].text for item in before if item.kind in ("user", "answer")][:3]
    results = [
        at for at, item in enumerate(items) if item.kind == "results" and item.fate != "drop"
    ]
    free = room - sum(item.size(item.fate) for item in items if item.required)
    spared, used = set[int](), 0
    for place in asked_about(said, [items[at].messages for at in results]):
        item = items[results[place]]
        size = item.size(item.fate)
        if not item.required and used + size <= (free // 2 if spared else free * 3 // 4):
            spared.add(results[place])
            used += size
    return spared


def _evictions(items: Sequence[Item], stub_room: int) -> Iterator[tuple[int, Fate]]:
    free = [index for index, item in enumerate(items) if not item.required]
    yield from ((index, "drop") for index in free if items[index].obsolete)
    free = [index for index in free if not items[index].obsolete]
    # Stubs get a quarter of the room, or in a long task they would crowd out every result.
    stubs = sum(items[index].shrunk_tokens for index in free if items[index].fate == "shrink")
    for index in free:
        if stubs > stub_room and items[index].fate == "shrink":
            stubs -= items[index].shrunk_tokens
            yield index, "drop"
        elif items[index].fate == "keep" and items[index].shrunk_tokens < items[index].tokens:
            yield index, "shrink"
    yield from ((index, "drop") for index in free)


def live(spans: Sequence[Span], entries: int) -> Iterator[tuple[int, Fate]]:
    """The position and fate of each entry that has not been dropped."""
    position = 0
    for span in spans:
        yield from ((index, "keep") for index in range(position, span["first"]))
        if span["fate"] == "shrink":
            yield from ((index, "shrink") for index in range(span["first"], span["last"] + 1))
        position = span["last"] + 1
    yield from ((index, "keep") for index in range(position, entries))


def joined(spans: Sequence[Span]) -> list[Span]:
    """In order, with neighbours of one fate and reason made one, so that a plan stays small."""
    result: list[Span] = []
    for span in sorted(spans, key=lambda span: span["first"]):
        last = result[-1] if result else None
        if last and (last["last"] + 1, last["fate"], last["why"]) == (
            span["first"],
            span["fate"],
            span["why"],
        ):
            last["last"] = span["last"]
        else:
            result.append(span.copy())
    return result
