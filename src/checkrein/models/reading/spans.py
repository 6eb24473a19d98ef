"""Splits a reply's text, in one pass, into prose and spans that look like calls."""

import re
from dataclasses import dataclass, field, replace
from typing import Literal

from checkrein.models.reading.formats import FORMATS
from checkrein.models.reading.formats.base import Format, Written
from checkrein.models.reading.formats.unknown import TELLTALE
from checkrein.models.reading.literals import Cursor, Unreadable
from checkrein.models.reading.schemas import Schemas

_THINK = r"(?:\w{1,8}:)?(?:think|thinking|thought|reasoning|reflection|scratchpad|scratch_pad)"
THINKING = rf"<{_THINK}>|\[THINK\]|◁think▷|<\|channel\|>analysis<\|message\|>"
_CLOSING = rf"(?:</{_THINK}>|\[/THINK\]|◁/think▷|<\|end\|>(?=<\|start\|>))"
# A closing tag in the middle of a sentence is only mentioned, and closes nothing.
THOUGHT = rf"(?<![ `\"']){_CLOSING}|{_CLOSING}(?! [a-z]|[\"'.,)]|`(?!``))"
_OPENER = (
    r"(?:<\|start\|>assistant)?<\|channel\|>(?:final|commentary)<\|message\|>"
    r"|<tool_call>\s{0,9}\[\s?\]\s{0,9}</tool_call>"
)
_ENDER = (
    r"(?:(?<![ :：])<[|｜](?:im_end|eo[tms]\w{0,4}|end\w{0,9}|return|end▁of▁sentence)[|｜]>"
    r"|(?<=[}\]>])</s>)(?=\s{0,9}\Z)"
)
_STARTS = {
    "thinking": THINKING,
    "thought": THOUGHT,
    "opener": _OPENER,
    "ender": _ENDER,
    "fence": r"`{3,9}|^~{3,9}",
    "code": r"``[^`\n][^\n]{0,400}?``|`[^`\n]{1,400}`",
    **{f"format{i}": each.start for i, each in enumerate(FORMATS)},
}
_ANY = "|".join(f"(?P<{key}>{start})" for key, start in _STARTS.items())
# No format starts inside a word or at a space within a line. Testing that first is much faster.
START = re.compile(rf"(?!(?<=[A-Za-z])[a-z]|(?<=.) )(?:{_ANY})", re.M)
_THOUGHT = re.compile(rf"(?!<\|)(?:{THOUGHT})")
_END_OF_CHANNEL = re.compile(THOUGHT)
SEPARATOR = re.compile(r"[\s,;]*")
SENTENCE_END = ".!?。！？…"
# Models put calls in blocks of these languages. Any other block is a sample, whatever it calls.
CARRIER = r"(?i:json\w{0,5}|xml|te?xt|plaintext|(?:tool|function)\w{0,12})"
PYTHON = r"(?i:py|python3?)"  # such a block counts too, if it holds a list or an object


@dataclass(frozen=True)
class CallSpan:
    """A piece of text that holds calls. If `calls` is empty, it holds a broken call."""

    text: str
    format: Format
    calls: list[Written]
    repairs: list[str] = field(default_factory=list)
    within: Literal["text", "fence", "code"] = "text"
    loose: list[str] = field(default_factory=list)  # as in `Cursor`
    terse: list[str] = field(default_factory=list)


def scan(text: str, schemas: Schemas, nested: bool = False) -> list[str | CallSpan]:
    """Return prose and spans in turn, starting and ending with prose. Reasoning is left out."""
    parts: list[str | CallSpan] = []
    prose: list[str] = []
    at = 0
    spoken = nested  # whether prose came before; inside code, tags are only text
    opened = nested
    unclosed = False  # if no closing tag was found, later openings need no new search
    while match := START.search(text, at):
        prose.append(text[at : match.start()])
        spoken = spoken or bool(prose[-1].strip())
        kind, start, at = match.lastgroup or "", match.start(), max(match.end(), match.start() + 1)
        found: list[CallSpan] = []
        if kind == "thinking":
            closing = _END_OF_CHANNEL if match[0].startswith("<|") else _THOUGHT
            end = None if unclosed else closing.search(text, at)
            opened, unclosed = True, end is None
            if _is_reasoning(match, end, spoken):
                at = end.end() if end else len(text)
                continue
            at = end.end() if end else at
        elif kind == "thought" and not opened and _ends_reasoning(match):
            # The opening tag was part of the prompt, so all until here was reasoning.
            parts, prose, spoken, opened = [], [], False, True
            continue
        elif kind == "ender" or (kind in ("opener", "thought") and not spoken):
            continue
        elif kind == "fence" and not nested:
            found, at = _fenced(text, match, schemas)
        elif kind == "code" and not nested:
            found = [replace(span, within="code") for span in _only(match[0].strip("`"), schemas)]
        elif kind.startswith("format"):
            found, at = _read(FORMATS[int(kind.removeprefix("format"))], text, start, at, schemas)
        if not found:
            prose.append(text[start:at])
            spoken = True
        for i, span in enumerate(found):
            parts += ["".join(prose), replace(span, text="" if i else text[start:at])]
            prose = []
    return [*parts, "".join(prose) + text[at:]]


def _is_reasoning(opening: re.Match[str], closing: re.Match[str] | None, spoken: bool) -> bool:
    """Return whether this tag opens reasoning, and is not just mentioned.

    Reasoning starts the reply, or stands on lines of its own after a finished sentence.
    """
    text = opening.string
    if not spoken or (closing and opening[0].startswith("<|")):
        return bool(closing) or not text.startswith((" ", "标签"), opening.end())
    if "think" not in opening[0].lower():  # a report may have a section of `<reasoning>`
        return False
    apart = re.search(rf"[{SENTENCE_END}]\s*\n\Z", _before(opening))
    return bool(apart and closing and text[closing.end() : closing.end() + 1] in "\r\n")


def _ends_reasoning(closing: re.Match[str]) -> bool:
    following = closing.string[closing.end() : closing.end() + 1]
    if following in "\r\n":
        return not re.search(r"[\w,] \Z|[:：]\s*\Z", _before(closing))
    return following not in " :：" and _before(closing).endswith((*SENTENCE_END, "\n"))


def _before(match: re.Match[str]) -> str:
    return match.string[max(0, match.start() - 8) : match.start()]


def _read(
    form: Format, text: str, start: int, least: int, schemas: Schemas
) -> tuple[list[CallSpan], int]:
    if not schemas and form.kind != "markup":
        return [], least
    cursor = Cursor(text, start)
    try:
        calls = form.read(cursor, schemas)
    except Unreadable as error:
        return [CallSpan("", form, [], loose=cursor.loose, terse=cursor.terse)], max(
            error.at, least
        )
    if not calls:
        return [], max(cursor.at, start + 1)
    span = CallSpan("", form, calls, cursor.repairs, loose=cursor.loose, terse=cursor.terse)
    return [span], cursor.at


def _fenced(text: str, opening: re.Match[str], schemas: Schemas) -> tuple[list[CallSpan], int]:
    language = re.compile(r"[\w+-]{0,20}(?=\s|[{\[])|").match(text, opening.end())
    assert language
    in_sentence = re.search(r"[\w,，] \Z|[\"'“(（]\Z", _before(opening))
    if in_sentence and not text.startswith(tuple("\r\n{["), language.end()):
        return [], opening.end()  # the backticks are only mentioned
    fence = opening[0]
    closing = re.compile(rf"^[ \t]{{0,8}}{fence}|{fence}[ \t\r]{{0,8}}$", re.M).search(
        text, language.end()
    )
    body = text[language.end() : closing.start() if closing else len(text)].strip()
    end = closing.end() if closing else len(text)
    carriers = f"{CARRIER}|{PYTHON}" if body.startswith(("[", "{")) else CARRIER
    if language[0] and not re.fullmatch(carriers, language[0]):
        return [], end
    spans = _only(body, schemas)
    if language[0] in ("tool_code", "tool_call"):
        spans = spans or [CallSpan("", TELLTALE, [])]
        return [replace(span, format=replace(span.format, kind="markup")) for span in spans], end
    return [replace(span, within="fence") for span in spans], end


def _only(code: str, schemas: Schemas) -> list[CallSpan]:
    """The calls in a piece of code, if it holds nothing else."""
    parts = scan(code, schemas, nested=True)
    spans = [part for part in parts if isinstance(part, CallSpan)]
    prose = [part for part in parts if isinstance(part, str)]
    if spans and not spans[-1].calls:
        prose = prose[:1]
    return spans if all(SEPARATOR.fullmatch(part) for part in prose) else []
