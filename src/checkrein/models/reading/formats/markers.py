"""Special tokens around a name and its JSON arguments: DeepSeek, Kimi, Mistral and gpt-oss."""

from checkrein.models.reading.formats.base import NAME, Format, Written, close
from checkrein.models.reading.formats.tagged import read_json_calls
from checkrein.models.reading.literals import Cursor
from checkrein.models.reading.schemas import Schemas


def _token(words: str) -> str:
    """A pattern for a special token, which also matches its ASCII spelling."""
    return rf"< ?[｜|] ?{words.replace(' ', '[▁_ ]')} ?[｜|] ?>"


_GROUP_BEGIN = _token("tool calls (?:section )?begin")
_GROUP_END = _token("tool calls (?:section )?end")
_BEGIN, _END = _token("tool call begin"), _token("tool call end")
_SEPARATOR = _token("tool (?:sep|call argument begin)")
# A server's own parser may have removed the opening tokens.
_SECTION = rf"{_GROUP_BEGIN}|{_BEGIN}|^{NAME}(?::\d{{1,4}})?{_SEPARATOR}"


def _read_sections(cursor: Cursor, _: Schemas) -> list[Written]:
    cursor.take(_GROUP_BEGIN)
    cursor.take(_BEGIN)
    calls = []
    while True:
        cursor.take(rf"function\s*{_SEPARATOR}")
        name = cursor.need(rf"({NAME})(?::\d+)?")[1]
        cursor.take(_SEPARATOR)
        fenced = cursor.take(r"```(?:json)?")
        calls.append(Written(name, None if cursor.take(f"(?={_END})") else cursor.value()))
        if fenced:
            cursor.need("```")
        close(cursor, _END)
        if not cursor.take(_BEGIN):
            close(cursor, _GROUP_END)
            return calls


def _read_mistral(cursor: Cursor, schemas: Schemas) -> list[Written]:
    cursor.take(r"\[TOOL_CALLS\]")
    if name := cursor.take(rf"({NAME})(?:\[CALL_ID\]\w+)?(?:\[ARGS\])?"):
        return [Written(name[1], cursor.value())]
    return read_json_calls(cursor, schemas)


_CHANNEL = r"<\|channel\|>(?:commentary|analysis)"
_RECIPIENT = rf"(?:<\|start\|>assistant ?)?(?:{_CHANNEL} )?to=(?=functions\.)"


def _read_harmony(cursor: Cursor, _: Schemas) -> list[Written]:
    name = cursor.need(rf"{_RECIPIENT}({NAME})")[1]
    cursor.need(rf"(?:{_CHANNEL})?\s*(?:<\|constrain\|>)?\s*(?:json|code)?\s*<\|message\|>")
    call = Written(name, cursor.value())
    close(cursor, r"<\|call\|>")
    return [call]


SECTIONS = Format("DeepSeek or Kimi markers", "markup", _SECTION, _read_sections)
MISTRAL = Format("Mistral markers", "markup", rf"\[TOOL_CALLS\]|^{NAME}\[ARGS\]", _read_mistral)
HARMONY = Format("harmony channel", "markup", _RECIPIENT, _read_harmony)
