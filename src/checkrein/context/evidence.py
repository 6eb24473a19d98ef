"""Whether an answer's citations and quotations really stand in the thread's results."""

import re
import unicodedata
from collections.abc import Iterator
from typing import Any

from checkrein.context.courtesy import needs_no_source
from checkrein.errors import ToolError
from checkrein.runtime.tokens import estimate_tokens
from checkrein.state.database import Database
from checkrein.state.history import History
from checkrein.state.results import whole_result
from checkrein.state.threads import Pins, change_pins
from checkrein.tools.values import as_data, embedded_json

MAX_PINS = 20
_FIRST = r"\s*(?:[Ss]ources?:?\s*|来源：?)?S\d{1,9}"
# Square brackets may add a place, as in [S7, p. 3]. Round ones may not: (S3 buckets).
_GROUP = re.compile(
    rf"[\[【]{_FIRST}(?![A-Za-z0-9])[^\[\]【】\n]{{0,200}}[\]】]"
    rf"|[(（]{_FIRST}(?:\s*[,，、;]\s*S\d{{1,9}})*\s*[)）]"
)
_PAIRS = "|".join(f"{a}([^{a}{b}]{{1,2000}}){b}" for a, b in ('""', "“”", "「」", "『』", "«»"))
# A single mark is also an apostrophe, so it counts only where a citation follows.
_SINGLE = rf"(?<![A-Za-z0-9])['‘]([^'‘’\n]{{1,2000}})['’](?=[ .,。，]{{0,3}}[\[【(（]{_FIRST})"
_QUOTE = re.compile(rf"{_PAIRS}|{_SINGLE}|^>(.+)$", re.MULTILINE)
_QUOTE_FIELDS = ("quote", "quotation")
_SOURCE_FIELDS = ("source", "sources", "source_id")


def cited(answer: Any) -> list[str]:
    """Source ids in a text, or in any field of a typed output, in order of appearance."""
    ids = []
    for field, text in _strings(answer):
        groups = [text] if field in _SOURCE_FIELDS else _GROUP.findall(text)
        ids += [found for group in groups for found in re.findall(r"(?<![A-Za-z0-9])S\d+", group)]
    return list(dict.fromkeys(ids))


def check_citations(answer: Any, history: History, database: Database) -> str | None:
    """What the model must correct, or None."""
    ids = cited(answer)
    known = ", ".join(list(history.sources)[-10:]) or "none yet, so use a tool first"
    if invented := [source for source in ids if source not in history.sources]:
        return f"There is no source {invented[0]}. Cite only results that you got: {known}."
    if not ids and needs_no_source(" ".join(text for _, text in _strings(answer)), history):
        return None
    if not ids:
        return f"Cite the source of your answer, like [S1]. Your sources: {known}."
    texts = {source: _text_of(source, history, database) for source in ids}
    request = _squeezed(history.request.text)
    for quotation, sources in _quotations(answer):
        # With no source of its own, it may stand in any that is cited, or in the user's words.
        places = [texts[source] for source in sources] or [*texts.values(), request]
        if not any(_stands_in(quotation, place) for place in places):
            return (
                f"The quotation {quotation[:30]!r}... is not in {', '.join(sources or ids)}. "
                "Quote exact words, or leave the quotation out."
            )
    return None


def pin(
    finding: dict[str, str],
    history: History,
    database: Database,
    thread: str,
    window: int,
    address: str | None = None,
) -> None:
    source = finding["source"]
    if source not in history.sources:
        raise ToolError("not_found", f"There is no source {source[:20]}.")
    if not _stands_in(finding["quotation"], _text_of(source, history, database)):
        raise ToolError("invalid_arguments", f"quotation: these words are not in {source}.")

    def add(pins: Pins) -> Pins:
        pins = pins if finding in pins else [*pins, finding]
        # Pins never leave, so too many would leave no room for any later task of the thread.
        if len(pins) > MAX_PINS or estimate_tokens(as_data(pins)) > window // 4:
            limit = f"{MAX_PINS} pins, of {window // 4:,} tokens in all"
            raise ToolError("too_large", f"A thread holds at most {limit}.")
        return pins

    change_pins(database, thread, address or thread, add)


def _quotations(answer: Any) -> Iterator[tuple[str, list[str]]]:
    """Each quotation, with the sources that are cited for it."""
    if isinstance(answer, dict):
        for field, value in answer.items():
            if field in _QUOTE_FIELDS and isinstance(value, str) and value:
                yield value, cited({name: answer.get(name) for name in _SOURCE_FIELDS})
            else:
                yield from _quotations(value)
    elif isinstance(answer, list):
        for item in answer:
            yield from _quotations(item)
    elif isinstance(answer, str):
        for match in _QUOTE.finditer(answer):
            after = answer[match.end() : match.end() + 80].lstrip(" .,。，")
            group = _GROUP.match(after)
            words = _GROUP.sub("", match[match.lastindex or 0])
            if _squeezed(words):
                yield words, cited(group[0]) if group else []


def _stands_in(quotation: str, text: str) -> bool:
    position, parts = 0, [_squeezed(part) for part in re.split(r"\.{3}|…+", quotation)]
    for part in filter(None, parts):
        if (position := text.find(part, position)) < 0:
            return False
        position += len(part)
    return any(parts)


def _text_of(source: str, history: History, database: Database) -> str:
    data = embedded_json(whole_result(database, history.sources[source]))
    return "\0".join(_squeezed(f"{field}:{text}") for field, text in _strings(data))


def _squeezed(text: str) -> str:
    """Spacing, case, emphasis and the width of punctuation do not change a quotation."""
    text = unicodedata.normalize("NFKC", text).casefold()
    return re.sub(r"""[\s*_`"'“”‘’]+""", "", text).strip(".,;:!?。、")


def _strings(value: Any, field: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _strings(item, name)
    elif isinstance(value, list):
        for item in value:
            yield from _strings(item, field)
    elif value is not None:
        yield field, str(value)
