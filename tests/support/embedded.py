"""The embedded model with its real worker process, around a scripted engine."""

import json
import os
import time
from pathlib import Path

import pytest

from checkrein.models.local import LocalModel

TOKENIZER = {"added_tokens": [{"id": 2, "content": "<|im_end|>", "special": True}]}
MESSAGES = "{{ messages | tojson }}"
FILES = {
    "config.json": b"{}",
    "tokenizer.json": json.dumps(TOKENIZER).encode(),
    "chat_template.jinja": f"An assistant named SmolLM\n{MESSAGES}".encode(),
    "model.safetensors": bytes(2_000_000),
}


class Rig:
    def __init__(self, folder):
        self.folder = folder
        self.weights = folder / "模型 one"
        self.cache = folder / "cache" / "checkrein" / "models"
        self.weights.mkdir()
        for name, content in FILES.items():
            (self.weights / name).write_bytes(content)
        (folder / "asked.jsonl").touch()
        self.play()

    def play(self, *replies, **script):
        script |= {"replies": replies} if replies else {}
        (self.folder / "script.json").write_text(json.dumps(script))

    def model(self, **fields):
        return LocalModel(self.weights, **fields)

    def asked(self, action=None):
        lines = (self.folder / "asked.jsonl").read_text().split("\n")[:-1]
        return [each for each in map(json.loads, lines) if action in (None, each["action"])]


@pytest.fixture
def rig(tmp_path, monkeypatch):
    from checkrein.models.local.engine import _engines

    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("engine")), os.pathsep)
    monkeypatch.setenv("ENGINE_FOLDER", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    before = set(_engines)
    yield Rig(tmp_path)
    for name in set(_engines) - before:
        if process := _engines.pop(name)._process:
            process.close()


def eventually(check):
    end = time.monotonic() + 60
    while not (found := check()):
        assert time.monotonic() < end, "it never happened"
        time.sleep(0.02)
    return found


def ended(pid):
    try:
        os.kill(pid, 0)
        stat = Path(f"/proc/{pid}/stat")
        return stat.parent.parent.is_dir() and ") Z " in stat.read_text()
    except (ProcessLookupError, FileNotFoundError):
        return True
