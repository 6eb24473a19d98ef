"""Whether reading a reply takes linear time, also for text made to be hard.

    python benchmarks/reading_time.py

Each text is one fragment repeated up to the size limit, and to a quarter of it. Linear time
gives a ratio near 4, and quadratic time one near 16.
"""

import time

from langchain_core.messages import AIMessage

from checkrein.models.reading import read_reply
from checkrein.models.reading.live import LiveText
from checkrein.runtime.sizes import MAX_CHARACTERS

SCHEMAS = {"find": {"type": "object", "properties": {"q": {"type": "string"}}}}
FRAGMENTS = [
    *("word ", "我", " ", "\n", "<", "[", "`", "```\n", '{"', '{"a":', '{"a"//', "{a:“"),
    *("<think>", "a <think> ", "<tool_call>", "<tool_call>a<arg_key>", "<function=a>", "<x find "),
    *("Action: find[", "Action: find x\n", "调用 find", "find(", "find\n", "Thought: a\n"),
    *("a ``` ", '"', "a.\n<think>", "<call>"),
    '{"name": "find", "arguments": {}} or ',
]


def seconds(text: str) -> float:
    """As a reply's text, as a stream, and as a call's arguments."""
    started = time.process_time()
    read_reply(AIMessage(text), SCHEMAS, writes=SCHEMAS)
    LiveText(SCHEMAS).feed(text)
    call = {"name": "find", "args": text, "id": "1", "error": None}
    read_reply(AIMessage("", invalid_tool_calls=[call]), SCHEMAS)
    return time.process_time() - started


def main() -> None:
    for fragment in FRAGMENTS:
        count = MAX_CHARACTERS // len(fragment)
        short, long = seconds(fragment * (count // 4)), seconds(fragment * count)
        print(f"{fragment!r:42} {long:6.2f} s   ratio {long / short:4.1f}", flush=True)


if __name__ == "__main__":
    main()
