"""A model's own chat template, which turns a conversation into the text that the model reads."""

import json
import re
from collections.abc import Sequence
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from checkrein.models.dialects import as_tool
from checkrein.models.protocol import OPEN

# Only training needs these blocks, and Jinja does not know them.
_GENERATION = re.compile(r"(\{%-?\s*)(end)?generation(?=\s*-?%\})")
_CALL_EXAMPLE = re.compile(OPEN + r'\s*\{"name"')


class ChatTemplate:
    """Renders a conversation with the model's own chat template.

    The engine could render it, but it lists tools only if it also parses the calls.
    """

    def __init__(self, folder: Path) -> None:
        settings = _read(folder / "tokenizer_config.json")
        self.source = _source(folder, settings)
        # A template comes with the download, so it gets no access to Python.
        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        jinja.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
        names = {"raise_exception": _refuse, "strftime_now": _now, "enable_thinking": False}
        for name in ("bos_token", "eos_token", "unk_token"):
            token = settings.get(name) or ""
            names[name] = token["content"] if isinstance(token, dict) else token
        known = _GENERATION.sub(
            lambda tag: tag[1] + ("endif" if tag[2] else "if true"), self.source
        )
        self._template = jinja.from_string(known, names)
        added = _read(folder / "tokenizer.json").get("added_tokens", [])
        control = [re.escape(token["content"]) for token in added if token.get("special")]
        self._control = re.compile("|".join(control) or "(?!)")
        self.tokens: dict[str, int] = {token["content"]: token["id"] for token in added}

    @property
    def is_smollm2(self) -> bool:
        """Whether the model is SmolLM2. The template tells, so a copy in any folder counts too."""
        return "named SmolLM" in self.source and "tools" not in self.source

    def teaches_calls(self, tools: Sequence[dict[str, Any]]) -> bool:
        """Whether it lists `tools` itself, and asks for each call as JSON between tags."""
        if OPEN not in self.source:
            return False
        return bool(_CALL_EXAMPLE.search(self.render([{"role": "user", "content": ""}], tools)))

    def render(self, chat: list[dict[str, str]], tools: Sequence[dict[str, Any]] = ()) -> str:
        messages = [{**turn, "content": self._defused(turn["content"])} for turn in chat]
        listed = json.loads(self._defused(json.dumps([as_tool(tool) for tool in tools])))
        return self._template.render(
            messages=messages, tools=listed or None, add_generation_prompt=True
        )

    def _defused(self, text: str) -> str:
        """Put a space into text that spells a control token, so that it does not become one."""
        return self._control.sub(lambda token: f"{token[0][0]} {token[0][1:]}", text)


def _source(folder: Path, settings: dict[str, Any]) -> str:
    if (file := folder / "chat_template.jinja").is_file():
        return file.read_text(encoding="utf-8")
    match settings.get("chat_template"):
        case str(source):
            return source
        case list(named):
            return str(min(named, key=lambda each: each["name"] != "default")["template"])
    raise TemplateError("it has no chat template. Use its Instruct or Chat version")


def _read(file: Path) -> dict[str, Any]:
    return dict(json.loads(file.read_bytes())) if file.is_file() else {}


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _now(form: str) -> str:
    return datetime.now().strftime(form)
