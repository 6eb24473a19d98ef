"""Call markup in a format that we cannot read. It is neither run nor taken as an answer."""

import re

from checkrein.models.reading.formats.base import NAME, Format, Written
from checkrein.models.reading.literals import Cursor, Unreadable
from checkrein.models.reading.schemas import Schemas

_WORDS = r"(?i:(?:tool|func|function)[_▁ -]?(?:call|use|request|invo|name|sep|response|result))"
_TELLTALE = (
    rf"<[^<>\n]{{0,16}}?(?:{_WORDS}|use_tool|arg_key|arg_value|parameter=)[^<>\n]{{0,80}}>"
    r"|<[|｜][^<>\n]{0,24}?(?i:tool|call|function|invoke|action)[^<>\n]{0,24}>"
    r"|\[/?(?:TOOL|FUNC|FUNCTION)(?:_[A-Z_]{1,20})?\]|✿[A-Z]{1,12}✿"
    r"|<[|｜]?tool[\w▁]{0,24}\Z"
)
_SIGN = r"<(?=[\w<|｜])|\[\[|\{\{|@@|%%|[⟦⟪〈《【«]|>>>|\[(?i:call|tool|function|invoke|调用)"
# HTML, and a Chinese heading that text follows.
_DOCUMENT = re.compile(
    r"<(?:[abipu]|[dou]l|li|t[dhr]|h\d|div|span|code|table|strong|em|br|form|input|button|label"
    r"|select|option|script|img|html|body|nav|section)\b|[【《][\w.-]+[】》][:： ]?[\u4e00-\u9fff]"
)
_ANNOUNCES = re.compile(r"(?i:call|invoke|tool|func|action|exec|调用)[^<]{0,12}\Z")
_WORD = re.compile(r"[A-Za-z_][A-Za-z0-9_-]*")
_CALLING = r"(?i:(?:tool|function|call|invoke|use|name|工具|函数)[^\w\n{\[<]{0,4}_?){0,3}"
_TAKING = r"(?i:json|arg\w{0,6}|param\w{0,6}|input|with|参数)"
_LABELLED = (
    rf"^[^\w\n{{\[<\"`]{{0,6}}{_CALLING}({NAME})"
    rf"([^\w{{]{{0,16}}(?:{_TAKING}[^\w{{]{{0,16}}){{0,2}})(?=\{{)"
    rf"|^(?:CALL|TOOL|FUNCTION|INVOKE)\w{{0,6}}:? ({NAME})\("
)


def _read_telltale(cursor: Cursor, _: Schemas) -> list[Written]:
    raise Unreadable(cursor.need(_TELLTALE).end())


def _read_sign(cursor: Cursor, schemas: Schemas) -> list[Written]:
    """Raise `Unreadable` at markup in which a tool's name is soon followed by a parameter."""
    head = cursor.text[cursor.at : cursor.at + 240]
    if _DOCUMENT.match(head):
        return []
    for word in _WORD.finditer(head, 0, 120):
        if word[0] in schemas and head.count(" ", 0, word.start()) < 6:
            rest = head[word.end() :]
            parameters = schemas[word[0]].get("properties", {})
            if any(re.search(rf"{re.escape(name)}[\"']?\s?[=:：>|]", rest) for name in parameters):
                raise Unreadable(cursor.at + word.end() + len(rest.partition("\n")[0]))
            announced = _ANNOUNCES.search(head, 0, word.start())
            if announced or not (parameters or head.startswith(("【", "《"))):
                raise Unreadable(cursor.at + word.end())
    return []


def _read_labelled(cursor: Cursor, schemas: Schemas) -> list[Written]:
    """Read GLM-4's form: a line with a tool's name, and then JSON.

    If the line holds more than the name, raise `Unreadable`.
    """
    match = re.compile(_LABELLED, re.M).match(cursor.text, cursor.at)
    if match and match[3] in schemas:
        raise Unreadable(match.end())
    if not match or match[1] not in schemas:
        return []
    cursor.at = match.end()
    arguments = cursor.value()
    if not arguments.keys() <= schemas[match[1]].get("properties", {}).keys():
        return []
    if match[0] != f"{match[1]}\n":
        raise Unreadable(cursor.at)
    return [Written(match[1], arguments)]


TELLTALE = Format("unknown markup", "markup", _TELLTALE, _read_telltale)
SIGN = Format("unknown markup", "markup", _SIGN, _read_sign)
LABELLED = Format("name, then JSON", "data", _LABELLED, _read_labelled)
