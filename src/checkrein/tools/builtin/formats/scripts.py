"""Raised and lowered text, written so that 10⁶ does not become 106."""

from typing import Literal

Shift = Literal["^", "_"]

_PLAIN = "0123456789+-−=()"
_SHIFTED = {"^": "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻⁻⁼⁽⁾", "_": "₀₁₂₃₄₅₆₇₈₉₊₋₋₌₍₎"}


def shifted(text: str, shift: Shift) -> str:
    if set(text.strip()) <= set(_PLAIN):
        return text.translate(str.maketrans(_PLAIN, _SHIFTED[shift]))
    # 1st, a note such as [2] and a sign such as ® mean the same on the line.
    if text in ("st", "nd", "rd", "th") or text[0] == "[" or not any(map(str.isalnum, text)):
        return text
    return f"{shift}({text})"
