"""Writes a number in one of Word's list formats, such as iv, 十二 or ③."""

import string
from collections.abc import Callable
from functools import partial

_ROMAN = {"M": 1000, "CM": 900, "D": 500, "CD": 400, "C": 100, "XC": 90, "L": 50, "XL": 40}
_ROMAN |= {"X": 10, "IX": 9, "V": 5, "IV": 4, "I": 1}
_ONES = (
    "One Two Three Four Five Six Seven Eight Nine Ten Eleven Twelve Thirteen Fourteen Fifteen "
    "Sixteen Seventeen Eighteen Nineteen"
)
_TENS = "Twenty Thirty Forty Fifty Sixty Seventy Eighty Ninety"
_ORDINALS = {"one": "first", "two": "second", "three": "third", "five": "fifth", "eight": "eighth"}
_ORDINALS |= {"nine": "ninth", "twelve": "twelfth", "ty": "tieth"}
_CHINESE = "一二三四五六七八九"
_RUSSIAN = "абвгдежзиклмнопрстуфхцчшщыэюя"
_LARGEST = 9_999


def numeral(number: int, form: str) -> str | None:
    """Return the number as Word writes it in this `numFmt`, or None if that is not known."""
    if form in ("none", "bullet"):
        return ""
    if form in _PADDED:
        return f"{number:0{_PADDED[form]}}"
    if form in _DIGITS:
        return _in_digits(number, _DIGITS[form])
    if form in _SIGNS:  # Word goes on in plain digits
        return _SIGNS[form][number - 1] if 0 < number <= len(_SIGNS[form]) else str(number)
    return _SPELLED[form](number) if form in _SPELLED and 0 < number <= _LARGEST else None


def _in_digits(number: int, digits: str) -> str:
    return str(number).translate(str.maketrans(string.digits, digits))


def _letters(number: int, alphabet: str) -> str:
    """After z come aa and bb."""
    rounds, place = divmod(number - 1, len(alphabet))
    return alphabet[place] * (rounds % 30 + 1)


def _roman(number: int) -> str:
    text = ""
    for sign, value in _ROMAN.items():
        times, number = divmod(number, value)
        text += sign * times
    return text


def _counted(number: int, digits: str, units: str = "十百千") -> str:
    """Write each digit with its unit, and one zero for each gap."""
    text, gap = "", ""
    for digit, unit in zip(map(int, f"{number:04}"), [*reversed(units), ""], strict=True):
        if digit:
            text, gap = text + gap + digits[digit] + unit, ""
        elif text:
            gap = digits[0]
    return text.removeprefix("一") if 10 <= number < 20 else text


def _counted_to_99(number: int) -> str:
    return (_counted if number < 100 else _in_digits)(number, f"○{_CHINESE}")


def _japanese(number: int) -> str:
    text = _counted(number, f"〇{_CHINESE}").replace("〇", "")
    return text[:-1].replace("一", "") + text[-1]


def _ordinal(number: int) -> str:
    last = 0 if 10 < number % 100 < 20 else number % 10
    return str(number) + {1: "st", 2: "nd", 3: "rd"}.get(last, "th")


def _in_words(number: int) -> str | None:
    if number < 20:
        return _ONES.split()[number - 1]
    tens, ones = divmod(number, 10)
    last = f"-{_ONES.split()[ones - 1].lower()}" if ones else ""
    return _TENS.split()[tens - 2] + last if tens < 10 else None


def _ordinal_in_words(number: int) -> str | None:
    if not (words := _in_words(number)):
        return None
    ending = next(filter(words.lower().endswith, _ORDINALS), "")
    return (words.lower().removesuffix(ending) + _ORDINALS.get(ending, "th")).capitalize()


def _signs(first: str, count: int) -> str:
    return "".join(chr(ord(first) + step) for step in range(count))


_PADDED = {"decimal": 1, "decimalHalfWidth": 1, "decimalZero": 2}
_PADDED |= {", ".join(f"{n:0{width}}" for n in (1, 2, 3)) + ", ...": width for width in (3, 4, 5)}
_DIGITS = {
    **dict.fromkeys(["decimalFullWidth", "decimalFullWidth2"], _signs("０", 10)),
    **dict.fromkeys(["ideographDigital", "japaneseDigitalTenThousand"], f"〇{_CHINESE}"),
    "taiwaneseDigital": f"○{_CHINESE}",
    "hindiNumbers": _signs("०", 10),
    "thaiNumbers": _signs("๐", 10),
}
_SIGNS = {
    "decimalEnclosedCircle": _signs("①", 20),
    "decimalEnclosedCircleChinese": _signs("①", 10),
    "decimalEnclosedFullstop": _signs("⒈", 20),
    "decimalEnclosedParen": _signs("⑴", 20),
    "ideographEnclosedCircle": _signs("㈠", 10),
    "ideographTraditional": "甲乙丙丁戊己庚辛壬癸",
    "ideographZodiac": "子丑寅卯辰巳午未申酉戌亥",
}
_SPELLED: dict[str, Callable[[int], str | None]] = {
    "lowerLetter": partial(_letters, alphabet=string.ascii_lowercase),
    "upperLetter": partial(_letters, alphabet=string.ascii_uppercase),
    "russianLower": partial(_letters, alphabet=_RUSSIAN),
    "russianUpper": partial(_letters, alphabet=_RUSSIAN.upper()),
    "lowerRoman": lambda number: _roman(number).lower(),
    "upperRoman": _roman,
    "ordinal": _ordinal,
    "cardinalText": _in_words,
    "ordinalText": _ordinal_in_words,
    "chineseCounting": _counted_to_99,
    "taiwaneseCounting": _counted_to_99,
    "chineseCountingThousand": partial(_counted, digits=f"〇{_CHINESE}"),
    "taiwaneseCountingThousand": partial(_counted, digits=f"零{_CHINESE}"),
    "chineseLegalSimplified": partial(_counted, digits="零壹贰叁肆伍陆柒捌玖", units="拾佰仟"),
    "ideographLegalTraditional": partial(_counted, digits="零壹貳參肆伍陸柒捌玖", units="拾佰仟"),
    "japaneseCounting": _japanese,
}
