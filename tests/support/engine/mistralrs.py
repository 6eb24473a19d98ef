"""A scripted stand-in for the engine, which the real worker process imports in its place.

It takes its script from $ENGINE_FOLDER/script.json and notes what it is asked in asked.jsonl.
The tests' chat templates write the messages as JSON on the prompt's last line.
"""

import json
import os
import shutil
import time
from pathlib import Path
from types import SimpleNamespace as Box

FOLDER = Path(os.environ["ENGINE_FOLDER"])
ChatCompletionRequest = dict
Which = Box(Plain=Box)


def _script():
    return json.loads((FOLDER / "script.json").read_text())


def _note(**asked):
    with (FOLDER / "asked.jsonl").open("a") as notes:
        print(json.dumps({"pid": os.getpid(), **asked}), file=notes)


class Runner:
    def __init__(self, which, **settings):
        os.write(1, b"INFO engine log\n")
        os.write(2, b"WARN engine log\n")
        action = "convert" if hasattr(which, "write_uqff") else "load"
        if action == "convert":
            target = Path(which.write_uqff).parent
            (target / "model-0.uqff").write_bytes(b"weights")
            for file in [
                *Path(which.model_id).glob("*.json"),
                *Path(which.model_id).glob("*.jinja"),
            ]:
                shutil.copy(file, target)
        _note(action=action)
        _misbehave(_script().get(action))

    def tokenize_text(self, text, *_):
        return list(text.encode())

    def send_chat_completion_request(self, request):
        before = (FOLDER / "asked.jsonl").read_text().count('"action": "generate"')
        prompt = request["messages"]
        request |= {"prompt": prompt, "messages": json.loads(prompt.split("\n")[-1])}
        _note(action="generate", **request)
        replies = _script().get("replies", ["<echo>"])
        reply = replies[min(before, len(replies) - 1)]
        _misbehave(reply)
        text = request["messages"][-1]["content"] if reply == "<echo>" else reply
        return _chunks(text, request["max_tokens"])


def _misbehave(how):
    if how == "<hang>":
        time.sleep(600)
    elif how == "<die>":
        os._exit(3)
    elif how and how.startswith("<error>"):
        raise ValueError(how.removeprefix("<error>"))


def _chunks(text, limit):
    """One character is one token."""
    for character in text[:limit]:
        yield Box(choices=[Box(delta=Box(content=character), finish_reason=None)])
    finish = "length" if len(text) > limit else "stop"
    usage = Box(prompt_tokens=100, completion_tokens=min(limit, len(text)))
    yield Box(choices=[Box(delta=Box(content=None), finish_reason=finish)], usage=usage)
