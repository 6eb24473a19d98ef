"""Learns from a server's refusals how high the limit on a reply may be.

A budget makes us send a limit. Some servers have a lower maximum, and some refuse a limit that does
not fit in the context beside the prompt.
"""

import math
import re
from dataclasses import dataclass, replace

_LEAST = 128  # tokens; with less room for the reply, it is the prompt that must shrink
_MARGIN = 1.2  # on our estimate of a prompt
_NAMES_THE_LIMIT = re.compile(
    r"max(?:imum)?[_ ]?(?:new|output|completion|gen)?[_ ]?tokens|num_predict"
    r"|(?:output|completion) tokens|(?:in the|for the|or) (?:completion|output)",
    re.I,
)
_TOO_HIGH = re.compile(
    r"range|too (?:large|high|big)|at most|(?:less|lower|(?<!must be )(?:greater|larger)) than"
    r"|exceed|between|[<>≤]|maximum|above|范围|超过|大于|小于",
    re.I,
)
_NOT_A_COUNT = re.compile(r"<\d{3}>|(?:code|status)\W{0,4}\d+|https?://\S+", re.I)
_COUNT = re.compile(r"(?<![\w.-])\d{2,9}(?![\w-]|\.\d)")
# Each of these has a group for each way to word it.
_CONTEXT = re.compile(
    r"\d \+ \d+ > (\d+)|limit:? (\d+)\W{1,3}requested|\+ `?\w+`? must be <= (\d+)"
    r"|(?:context[_ ](?:length|window|limit|size)|max_(?:model|seq)_len)"
    r"[^\d.]{0,20}(\d+)(?! \+|\d)",
    re.I,
)
_TOTAL = re.compile(r"requested:? (?:about |a total of )?(\d+)", re.I)
_PROMPT = re.compile(
    r"(\d+) \+ \d+ >"
    r"|(?<!at least )\b(\d+) (?:tokens )?(?:`?input|prompt|in the messages|from the in)",
    re.I,
)


@dataclass(frozen=True)
class Ceiling:
    """The most tokens that a server takes."""

    reply: float = math.inf
    total: float = math.inf  # for the reply and our estimate of the prompt together
    guess: float = math.inf  # for the reply to one request, if the server gave no figures

    def room(self, prompt: int) -> float:
        """Return the highest limit for the reply to a prompt of this estimated size."""
        return min(self.reply, self.guess, max(self.total - int(_MARGIN * prompt), _LEAST))

    def lasting(self) -> "Ceiling":
        """Return what holds for later requests too."""
        return replace(self, guess=math.inf)

    def lowered(self, said: str, sent: int, prompt: int, overflow: bool) -> "Ceiling | None":
        """Return the ceiling after the limit `sent` was refused, or None if no lower one can help.

        `said` is the server's message, and `overflow` is whether it says that the context is full.
        """
        said = re.sub(r"(?<=\d),(?=\d{3}\b)", "", _NOT_A_COUNT.sub("", said))
        blamed = bool(_NAMES_THE_LIMIT.search(said) and (overflow or _TOO_HIGH.search(said)))
        if context := _figure(_CONTEXT, said):
            total = _figure(_TOTAL, said)
            used = total - sent if total > sent else _figure(_PROMPT, said)
            room = context - (used or int(_MARGIN * prompt))
            if room < _LEAST and used:
                return None
            if _LEAST <= room < sent and (blamed or used):
                return replace(self, total=room + int(_MARGIN * prompt))
        elif blamed and not overflow:
            lower = [count for count in map(int, _COUNT.findall(said)) if _LEAST <= count < sent]
            if most := max(lower, default=sent // 2 * (sent >= 2 * _LEAST)):
                return replace(self, reply=most)
        return replace(self, guess=sent // 2) if blamed and sent >= 2 * _LEAST else None


def _figure(pattern: re.Pattern[str], said: str) -> int:
    found = pattern.search(said)
    return int(found[found.lastindex or 0][:9]) if found else 0
