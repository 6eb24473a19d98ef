"""A pair of tags around the call: Hermes and its relatives, Llama, Granite, Phi and GLM."""

from typing import Any

from checkrein.models.reading.formats.base import NAME, Format, Written, close
from checkrein.models.reading.formats.elements import ELEMENTS
from checkrein.models.reading.formats.objects import calls_in
from checkrein.models.reading.formats.pythonic import read_python
from checkrein.models.reading.literals import Cursor, Unreadable
from checkrein.models.reading.names import known_name
from checkrein.models.reading.schemas import Schemas

_TAGS = r"(?:\w{1,12}:)?(?i:tool_?calls?|function_?calls?|tool_use|tool_code)"
_OPEN = (
    rf"<\|?{_TAGS}\|?>|<\|(?:python_tag|python_start|tool_call_start|START_ACTION)\|>"
    r"|<tools>(?=\s{0,9}\{\s{0,9}\"name\")"
    r"|<\|action_start\|> ?<\|plugin\|>|\[TOOL_REQUEST\]|functools(?=\[)"
)
_CLOSE = (
    rf"<\|?/{_TAGS}\|?>|<\|(?:python_end|tool_call_end|END_ACTION|action_end|eom_id)\|>"
    r"|\[END_TOOL_REQUEST\]|</tools>"
)


def read_json_calls(cursor: Cursor, schemas: Schemas) -> list[Written]:
    """Read one or more JSON values as calls. Raise `Unreadable` if one is no call."""
    calls = []
    while True:
        value = cursor.value()
        if isinstance(value, dict) and value.keys() == {"name"}:
            value = {**value, "arguments": None}
        if not (found := calls_in(value, schemas)):
            raise Unreadable(cursor.at)
        calls += found
        if not cursor.take(r"[,;]?\s*(?=\{)"):
            return calls


def _glm(cursor: Cursor, schemas: Schemas) -> Written:
    name = cursor.need(NAME)[0]
    if cursor.take(r"(?=\{)"):
        return Written(name, cursor.value())
    args: dict[str, Any] = {}
    while key := cursor.take(r"<arg_key>([^<]*)</arg_key>\s*<arg_value>"):
        cursor.put(args, key[1].strip(), cursor.until("</arg_value>"))
    if not args and not known_name(name, schemas):
        raise Unreadable(cursor.at)  # any word can stand between two tags
    # Only the closing tag says that no argument is missing.
    cursor.need(f"(?={_CLOSE})")
    return Written(name, args)


def _read(cursor: Cursor, schemas: Schemas) -> list[Written]:
    while cursor.take(_OPEN):
        pass
    fenced = cursor.take(r"```\w*")
    if cursor.take(f"(?={ELEMENTS.start})"):
        calls = ELEMENTS.read(cursor, schemas)
    elif cursor.take(rf"(?=\[?\s*{NAME}\()"):
        calls = read_python(cursor, schemas)
    elif cursor.take(rf"(?={NAME})"):
        calls = [_glm(cursor, schemas)]
    else:
        calls = read_json_calls(cursor, schemas)
    if fenced:
        cursor.need("```")
    if cursor.take(rf"\}}(?=\s*(?:{_CLOSE}))"):
        cursor.repairs.append("leftover closing marks")
    close(cursor, rf"(?:\s*(?:{_CLOSE}))+")
    return calls


TAGGED = Format("tags", "markup", _OPEN, _read)
