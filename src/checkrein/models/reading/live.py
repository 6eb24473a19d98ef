"""Passes on a reply's text as it streams, and holds back what may be a call or reasoning."""

import re
from collections.abc import Callable, Iterable

from checkrein.models.reading.spans import CARRIER, PYTHON, START, THINKING, THOUGHT
from checkrein.runtime.jsondata import sendable

_LOOKAHEAD = 64  # the start of any format can be recognised within this many characters
_SLICE = 512  # the pending text is copied often, so a huge chunk is fed in slices
_SUSPECT = re.compile(
    r"[<\[{｛`~◁✿⟦⟪〈【«]|@@|%%|>>>|\bto=|\bfunctools"
    r"|\*{0,2}(?:(?<![A-Za-z])(?i:action)\b|行动|动作|调用)"
    r"|^(?:Thought|思考|工具|函数|(?i:tool|function|call))"
    r"|^[ \t]*[A-Za-z_][\w.\-]{0,127}+[(\[\n]",
    re.M,
)
# The next chunk may turn these endings into the start of a call, so they are held back.
_UNFINISHED = re.compile(r"\s*[*@%>]*(?:[A-Za-z_][A-Za-z0-9_.\-]*|[行动调思工函\ud800-\udbff])?\Z")
_THINKING, _THOUGHT = re.compile(THINKING), re.compile(THOUGHT)
_PROGRAM = re.compile(rf"```(?!{CARRIER}\s|{PYTHON}\s+[\[{{])[\w+-]{{1,20}}\s+[^`\s]")
_INLINE_CODE = re.compile(r"`[^`\n<{(\[]{1,60}`")


class LiveText:
    """Picks the text that may be shown from a reply that is still streaming.

    Call `feed` with each chunk, and `finish` with the final text. Both return what to show.
    """

    def __init__(self, names: Iterable[str]) -> None:
        self._names = tuple(names)
        self._shown: list[str] = []
        self._pending = ""
        self._previous = "\n"  # the character before `_pending`, for patterns that look back
        # Each state shows or drops the text that it can judge, and returns whether to go on.
        self._state: Callable[[], bool] | None = self._in_prose

    def feed(self, chunk: str) -> str:
        before = len(self._shown)
        for start in range(0, len(chunk), _SLICE):
            if self._state:
                self._pending += chunk[start : start + _SLICE]
            while self._state and self._state():
                pass
        return "".join(self._shown[before:])

    def finish(self, text: str) -> str:
        shown = "".join(self._shown)
        if text.startswith(shown):
            return text[len(shown) :]
        return "" if shown.startswith(text) else f"\n\n{text}"

    def _in_prose(self) -> bool:
        text = self._previous + self._pending
        suspect = _SUSPECT.search(text, 1)
        if not suspect:
            tail = _UNFINISHED.search(text, max(1, len(text) - 2 * _LOOKAHEAD))
            self._release(tail.start() - 1 if tail else 0)
            return False
        at = suspect.start()
        if not self._shown and not text[:at].strip() and (opening := _THINKING.match(text, at)):
            self._pending, self._state = text[opening.end() :], self._in_reasoning
            return True
        if code := _PROGRAM.match(text, at) or _INLINE_CODE.match(text, at):
            self._release(code.end() - 1)
            self._state = self._in_program if code.re is _PROGRAM else self._in_prose
            return True
        clear = len(text) - at >= _LOOKAHEAD
        if clear and not self._may_be_a_call(text, at):
            self._release(at)
            return True
        self._release(len(text[1:at].rstrip()))
        if clear:
            self._state = None  # only the whole reply can tell
        return False

    def _in_reasoning(self) -> bool:
        end = _THOUGHT.search(self._pending)
        if end and len(self._pending) - end.end() < 3:
            return False  # the next characters may show that the tag is only mentioned
        self._pending = self._pending[end.end() :] if end else self._pending[-_LOOKAHEAD:]
        if end:
            self._state = self._in_prose
        return end is not None

    def _in_program(self) -> bool:
        end = self._pending.find("```")
        self._release(end + 3 if end >= 0 else len(self._pending.rstrip("` \t\r\n")))
        if end >= 0:
            self._state = self._in_prose
        return end >= 0

    def _may_be_a_call(self, text: str, at: int) -> bool:
        ahead = text[at : at + _LOOKAHEAD]
        if ahead.startswith(("Thought", "思考")):
            return not self._shown
        return bool(START.match(text, at)) or any(name in ahead for name in self._names)

    def _release(self, count: int) -> None:
        if count <= 0:
            return
        piece, self._pending = self._pending[:count], self._pending[count:]
        self._previous = piece[-1]
        if piece := piece if self._shown else piece.lstrip("\ufeff").lstrip():
            self._shown.append(sendable(piece))
