"""The embedded model as a LangChain chat model."""

import asyncio
import queue
import re
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar

from jinja2 import TemplateError
from langchain_core.callbacks import AsyncCallbackManagerForLLMRun, CallbackManagerForLLMRun
from langchain_core.exceptions import ContextOverflowError, ModelInvalidRequestError
from langchain_core.language_models import BaseChatModel, LanguageModelInput
from langchain_core.language_models.chat_models import agenerate_from_stream, generate_from_stream
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage
from langchain_core.outputs import ChatGenerationChunk, ChatResult
from langchain_core.runnables import Runnable
from pydantic import Field

from checkrein.errors import UsageError, missing_extra
from checkrein.models.absence import unneeded
from checkrein.models.listing import BoundTools
from checkrein.models.local.engine import EngineJob, engine_for
from checkrein.models.local.process import EngineError
from checkrein.models.local.reply import write_reply

DEFAULT = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
# Half of what the default model can read: this much already takes two minutes on two cores.
WINDOW = 4096
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_TOO_LONG = re.compile(r"(sequence|context) length", re.IGNORECASE)
_HEARTBEAT = 0.25
_POLL = 0.05


class LocalModel(BaseChatModel):
    """A model from Hugging Face or a folder, quantised to 4 bits and run on the CPU.

    Making one is cheap. `load()` or the first reply fetches and starts it, once per process.
    """

    name: str = DEFAULT
    max_tokens: int = Field(default=512, gt=0)
    temperature: float = Field(default=0.0, ge=0)
    # A reply can take minutes, and only a stream shows that it is alive and can be left.
    streaming: ClassVar[bool] = True

    def __init__(self, name: str | Path = DEFAULT, **fields: Any) -> None:
        needed = () if unneeded.get() else ("mistralrs", "huggingface_hub", "gguf", "safetensors")
        if not all(map(find_spec, needed)):
            raise missing_extra("local", "The embedded model")
        profile = {"max_input_tokens": WINDOW, "tool_calling": True}
        profile |= {f"{kind}_inputs": False for kind in ("image", "pdf", "audio", "video")}
        super().__init__(**{"name": _located(name), "profile": profile, **fields})

    def load(self) -> None:
        """Download, convert and start the model, as far as that is still to do."""
        engine_for(self.name).load()

    def bind_tools(
        self, tools: Sequence[Any], *, tool_choice: Any = None, **kwargs: Any
    ) -> Runnable[LanguageModelInput, AIMessage]:
        return self.bind(**BoundTools.of(tools, tool_choice).as_kwargs(), **kwargs)

    @property
    def _llm_type(self) -> str:
        return "local"

    @property
    def _identifying_params(self) -> Mapping[str, Any]:
        return {
            "model_name": self.name,
            "temperature": self.temperature,
            "max_tokens": self.max_tokens,
        }

    def _generate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> ChatResult:
        return generate_from_stream(self._stream(messages, stop, **kwargs))

    async def _agenerate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: AsyncCallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> ChatResult:
        return await agenerate_from_stream(self._astream(messages, stop, **kwargs))

    def _stream(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> Iterator[ChatGenerationChunk]:
        job = self._start(messages, stop, kwargs)
        try:
            while chunk := self._next(job, _HEARTBEAT):
                yield chunk
        finally:
            job.cancel()

    async def _astream(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: AsyncCallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> AsyncIterator[ChatGenerationChunk]:
        job = self._start(messages, stop, kwargs)
        try:
            while True:
                while job.reports.empty():
                    await asyncio.sleep(_POLL)
                if not (chunk := self._next(job, 0)):
                    return
                yield chunk
        finally:
            job.cancel()

    def _start(
        self, messages: list[BaseMessage], stop: list[str] | None, kwargs: dict[str, Any]
    ) -> EngineJob:
        temperature = kwargs.get("temperature", self.temperature)
        sampling = {
            "max_tokens": kwargs.get("max_tokens") or self.max_tokens,
            "temperature": temperature,
            "top_k": None if temperature else 1,
            "stop_seqs": stop,
        }
        work = partial(write_reply, messages, BoundTools.take(kwargs), sampling)
        return EngineJob(engine_for(self.name), work)

    def _next(self, job: EngineJob, patience: float) -> ChatGenerationChunk | None:
        """The next chunk, an empty one while the engine is silent, or None at the end."""
        try:
            message = job.reports.get(timeout=patience)
        except queue.Empty:
            message = AIMessageChunk(content="")
        if message is not None:
            if message.chunk_position == "last":
                message.response_metadata["model_name"] = self.name
            return ChatGenerationChunk(message=message)
        try:
            job.outcome.result()
        except (EngineError, TemplateError) as error:
            too_long = _TOO_LONG.search(str(error))
            kind = ContextOverflowError if too_long else ModelInvalidRequestError
            raise kind(f"{self.name} could not reply: {error}") from error
        return None


def _located(name: str | Path) -> str:
    """Return a hub name as it is, or a folder as an absolute path."""
    folder = Path(name).expanduser()
    if name and folder.is_dir():
        if not (folder / "config.json").is_file() or not any(folder.glob("*.safetensors")):
            raise UsageError(
                f"{folder} holds no model. It needs config.json, tokenizer.json and "
                ".safetensors weights, as on huggingface.co."
            )
        return str(folder.resolve())
    if isinstance(name, str) and _HUB_NAME.fullmatch(name):
        return name
    raise UsageError(f"{str(name)!r} is neither a folder nor a model name such as {DEFAULT}.")
