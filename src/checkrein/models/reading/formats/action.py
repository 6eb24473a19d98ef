"""ReAct lines: `Action: Search[today]` in any brackets or none, and `调用 search：今天`."""

import re

from checkrein.models.reading.formats.base import Format, Written, schema_of, unnamed
from checkrein.models.reading.formats.pythonic import KEYWORD, read_keywords
from checkrein.models.reading.literals import Cursor, Unreadable
from checkrein.models.reading.names import known_name
from checkrein.models.reading.schemas import Schemas

_NAME = r"[A-Za-z_][A-Za-z0-9_.\-]{0,127}+"
_COLON = r"\*{0,2} ?[:：]\*{0,2}"
LABEL = rf"(?:\*\*)?(?:(?<![A-Za-z])(?i:action)(?: \d{{1,2}})?|行动|动作){_COLON}"
_CHINESE = r"调用(?:工具|函数)?[ :：]{0,2}"
_INPUT = rf"(?:\*\*)?(?:(?i:action[ _]input)(?: \d+)?|(?:行动|动作)输入|参数){_COLON}"
_PAIRS = dict(zip("[(（【［「", "])）】］」", strict=True))
_QUOTED = re.compile(r"\"([^\"]*)\"|'([^']*)'|“([^“”]*)”|‘([^‘’]*)’")
_QUOTES = "\"'“‘"
_KEY = re.compile(r"(?:^|[,，\s]\s?)([A-Za-z_]\w{0,63}) ?[=＝:：]")
# These can follow a tool's name in a call, but not a word in a sentence.
_EXACT = re.compile(rf"\[|\((?:{KEYWORD}|[\"'{{)])| ?\{{")
# Named arguments show a call. `Action: Refund[pending]` may be one, or may word a decision.
_NAMED = re.compile(rf"\({KEYWORD}|\s*(?:\(\s*|```(?:json)?\s*)?[{{｛]")
TAUGHT = re.compile(rf"{LABEL} ?\S[^\n\[(]{{0,40}}(?<! )[\[(]|{LABEL}[^\n]*\s+{_INPUT}")
_SENTENCE = re.compile(r"[。！；]|[.!;]$|，.*，")


def _read(cursor: Cursor, schemas: Schemas) -> list[Written]:
    labelled = cursor.take(LABEL)
    if cursor.peek() == "`" and cursor.text.startswith("```", cursor.at):
        return []  # the call is in the block, for another reader
    chinese = cursor.take(_CHINESE)
    word = cursor.take(rf"[`*]*({_NAME})[`*]*(?: ?工具)?")
    if not word:
        return []
    name, known = word[1], known_name(word[1], schemas)
    has_input = cursor.take(rf"[,，]?\s*{_INPUT}")
    if known and not _NAMED.match(cursor.text, cursor.at):
        cursor.terse.append(known)
    if has_input:
        return [_input(cursor, name, schemas)] if known or labelled else []
    if not known and not (labelled and re.fullmatch(r"\[.*\]\s*", _rest_of_line(cursor))):
        return []
    if known and not (labelled and _EXACT.match(cursor.text, cursor.at)):
        cursor.loose.append(known)
    line = _rest_of_line(cursor).strip()
    if line[:1] in _PAIRS:
        return [_bracketed(cursor, name, schemas)]
    if line[:1] in (":", "："):
        cursor.need("[:：]")
    elif chinese and not labelled and line:
        return []
    if not line:
        # The line that gives the input may be the one that is missing.
        if schemas[known or name].get("properties"):
            raise Unreadable(cursor.at)
        return [Written(name, {})]
    if _SENTENCE.search(line) and not line.lstrip(":： ").startswith("{"):
        raise Unreadable(cursor.at)
    return [_input(cursor, name, schemas)]


def _rest_of_line(cursor: Cursor) -> str:
    """The rest of the line, up to the greatest length that an unquoted value may have."""
    return cursor.text[cursor.at : cursor.at + 2000].partition("\n")[0]


def _input(cursor: Cursor, name: str, schemas: Schemas) -> Written:
    fenced = cursor.take(r"```(?:json)?")
    if fenced or cursor.take(r"(?=[{｛])"):
        call = Written(name, cursor.value())
        if fenced:
            cursor.need("```")
        return call
    line = _rest_of_line(cursor)
    cursor.at += len(line)
    if len(line) == 2000 or not line.strip(" *"):
        raise Unreadable(cursor.at)
    return _from_text(name, line.strip(), cursor, schemas)


def _bracketed(cursor: Cursor, name: str, schemas: Schemas) -> Written:
    left = cursor.need(".")[0]
    right = _PAIRS[left]
    if left in "[(" and cursor.take(rf"(?={KEYWORD}\s*[\"'\[{{]|\{{)"):
        return read_keywords(cursor, name, right, schemas)
    depth = 1
    for mark in re.compile(f"[{re.escape(left + right)}\n]").finditer(cursor.text, cursor.at):
        depth += 1 if mark[0] == left else -1
        if mark[0] == "\n":
            raise Unreadable(mark.start())
        if depth == 0:
            inner, cursor.at = cursor.text[cursor.at : mark.start()], mark.end()
            return _from_text(name, inner.strip(), cursor, schemas)
    raise Unreadable(len(cursor.text))


def _from_text(name: str, text: str, cursor: Cursor, schemas: Schemas) -> Written:
    properties = schema_of(name, schemas).get("properties", {})
    if not text or (not properties and text.lower() in ("none", "null", "n/a", "无")):
        return Written(name, {})
    if quoted := _QUOTED.fullmatch(text):
        return unnamed(name, quoted[quoted.lastindex or 1], schemas)
    first, *rest = _KEY.split(text)
    if any(key in properties for key in rest[::2]):
        args: dict[str, str] = {}
        for key, value in zip(rest[::2], rest[1::2], strict=True):
            quoted = _QUOTED.fullmatch(value := value.strip())
            if first or not value or (not quoted and value[0] in _QUOTES):
                raise Unreadable(cursor.at)
            cursor.put(args, key, quoted[quoted.lastindex or 1] if quoted else value)
        return Written(name, args)
    # "Salem, Oregon" is one value and "Salem, today" is two.
    if text[0] in _QUOTES or (len(properties) > 1 and re.search("[,，]", text)):
        raise Unreadable(cursor.at)
    return unnamed(name, text, schemas)


ACTION = Format("Action line", "line", rf"{LABEL}|{_CHINESE}`?(?={_NAME})|^(?={_NAME}\[)", _read)
