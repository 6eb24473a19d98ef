"""One element for each argument: Qwen's XML, DeepSeek's DSML, MiniMax, and Llama's function tag."""

import re
from typing import Any

from checkrein.models.reading.formats.base import Format, Written, close, schema_of
from checkrein.models.reading.literals import Cursor, decoded
from checkrein.models.reading.names import known_name
from checkrein.models.reading.schemas import Schemas
from checkrein.runtime.schemas import alternatives

_SPACE = r"(?: ?[｜|]{1,2} ?DSML ?[｜|]{1,2} ?|\w{1,12}:)?"
_NAMED = r"(?:=| name ?= ?)[\"']?([^<>\"'\s]{1,128})[\"']?"
_CALL = rf"<{_SPACE}(?:function|invoke)"
_GROUP = r"(?:tool_calls?|function_calls|calls)>"


def _value(text: str, is_string: str | None, schema: Any, root: Any) -> Any:
    """Read one argument, as text where possible. The tool's schema converts it later."""
    if is_string == "true":
        return text
    text = text.removeprefix("\r\n").removeprefix("\n").removesuffix("\n").removesuffix("\r")
    kinds = {each.get("type") for each in alternatives(schema, root)}
    if is_string == "false" and None in kinds:
        return decoded(text)
    return None if "null" in kinds and text in ("null", "None") else text


def _call(cursor: Cursor, name: str, schemas: Schemas) -> Written:
    if cursor.take(r"(?=\{)"):
        call = Written(name, cursor.value())
        close(cursor, rf"</{_SPACE}(?:function|invoke)>")
        return call
    schema = schema_of(name, schemas)
    args: dict[str, Any] = {}
    while key := cursor.take(rf"<{_SPACE}parameter{_NAMED}(?: string=\"(true|false)\")?\s*>"):
        text = cursor.until(rf"</{_SPACE}parameter>")
        declared = schema.get("properties", {}).get(key[1])
        cursor.put(args, key[1], _value(text, key[2], declared, schema))
    cursor.need(rf"</{_SPACE}(?:function|invoke)>|(?=</tool_call>)")
    return Written(name, args)


def _read(cursor: Cursor, schemas: Schemas) -> list[Written]:
    cursor.take(f"<{_SPACE}{_GROUP}")
    opening = rf"{_CALL}{_NAMED}\s*>"
    calls = [_call(cursor, cursor.need(opening)[1], schemas)]
    while following := cursor.take(opening):
        calls.append(_call(cursor, following[1], schemas))
    close(cursor, f"</{_SPACE}{_GROUP}")
    return calls


def _read_plain(cursor: Cursor, schemas: Schemas) -> list[Written]:
    name = re.compile(rf"<\w+{_NAMED}").match(cursor.text, cursor.at)
    return _read(cursor, schemas) if name and known_name(name[1], schemas) else []


ELEMENTS = Format("XML", "markup", rf"{_CALL}(?:=| name ?=)|< ?[｜|]{{1,2}} ?DSML", _read)
# Outside any call tags, `<function name="main">` is also what XML files hold.
PLAIN_XML = Format("XML", "data", r"<(?:function|invoke) name ?=", _read_plain)
