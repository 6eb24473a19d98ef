"""The child process that holds the engine. Run as a script; it imports nothing of checkrein.

Requests arrive on standard input and events leave on standard output, one JSON object a line.
Whatever the engine prints goes to standard error, which the parent keeps from the terminal.
"""

import ctypes
import json
import mmap
import os
import queue
import signal
import sys
import tempfile
import threading
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "model*.safetensors",
    "model.safetensors.index.json",
]


class Worker:
    def __init__(self) -> None:
        self.events = os.fdopen(os.dup(1), "w", encoding="ascii")
        os.dup2(2, 1)
        self.runner: Any = None

    def send(self, **event: Any) -> None:
        print(json.dumps(event), file=self.events, flush=True)

    def fetch(self, name: str) -> dict[str, Any]:
        """Bring a model into the Hugging Face cache, which never keeps half a file as whole."""
        from huggingface_hub import hf_hub_download, snapshot_download
        from huggingface_hub.errors import LocalEntryNotFoundError
        from tqdm import tqdm  # type: ignore[import-untyped]

        cached = partial(snapshot_download, name, allow_patterns=_FILES, local_files_only=True)
        with suppress(LocalEntryNotFoundError):
            if any(Path(folder := cached()).glob("*.safetensors")):
                return {"folder": folder}

        # Smallest first: the weights arrive last, so where they are, the rest is too.
        files = snapshot_download(name, allow_patterns=_FILES, dry_run=True)
        files.sort(key=lambda file: file.file_size or 0)
        missing = [file for file in files if file.will_download]
        self.send(missing=sum(file.file_size or 0 for file in missing))
        send, fetched = self.send, 0

        class ResponseProgress(tqdm):  # type: ignore[misc]
            def display(self, *args: Any, **kwargs: Any) -> None:
                send(fetched=fetched + self.n)

        for file in missing:
            hf_hub_download(name, file.filename, tqdm_class=ResponseProgress)
            fetched += file.file_size or 0
        return {"folder": cached()}

    def convert(self, source: str, target: str, quantisation: str) -> dict[str, Any]:
        """Quantise a model with the engine, which knows more architectures than our converter."""
        from mistralrs import Runner, Which

        which: Any = Which.Plain(model_id=source, write_uqff=str(Path(target, "model.uqff")))
        Runner(which, in_situ_quant=quantisation, token_source="none")
        return {}

    def load(self, folder: str, template: str) -> dict[str, Any]:
        from mistralrs import Runner, Which

        shards = sorted(str(shard.resolve()) for shard in Path(folder).glob("*.uqff"))
        which: Any = Which.Plain(model_id=folder, from_uqff=shards)
        with tempfile.TemporaryDirectory() as scratch:
            # Prompts arrive rendered. The engine still looks in the template's text to learn how
            # the model marks its reasoning, so that text stays, as a comment.
            file, comment = Path(scratch, "template.jinja"), template.replace("#}", "")
            file.write_text("{{ messages[0].content }}{# " + comment + " #}", encoding="utf-8")
            self.runner = Runner(which, jinja_explicit=str(file), token_source="none")
        _release(shards)
        return {}

    def generate(self, text: str, lean: dict[str, float], **settings: Any) -> dict[str, Any]:
        """Send a reply piece by piece, and return how it ended.

        `lean` is added to the logits of single tokens, which are given as text.
        """
        from mistralrs import ChatCompletionRequest

        bias = {self.runner.tokenize_text(t, False, None)[-1]: by for t, by in lean.items()}
        settings |= {"logit_bias": bias or None, "grammar_type": settings["grammar"] and "lark"}
        request = ChatCompletionRequest(messages=text, model="default", stream=True, **settings)
        for chunk in self.runner.send_chat_completion_request(request):
            choice = chunk.choices[0]
            self.send(text=choice.delta.content or "")
            if choice.finish_reason:
                return {
                    "finish_reason": choice.finish_reason,
                    "input_tokens": chunk.usage.prompt_tokens,
                    "output_tokens": chunk.usage.completion_tokens,
                }
        raise RuntimeError("the engine stopped in the middle of a reply")


def _release(files: list[str]) -> None:
    """Give back the pages of weight files that the engine has copied but leaves mapped."""
    if sys.platform == "linux":
        for line in Path("/proc/self/maps").read_text(errors="replace").splitlines():
            span, access, *_ = line.split()
            # Read-only pages of a file come back from disk if they are needed after all.
            if access.startswith("r--") and line.endswith(tuple(files)):
                start, end = (int(address, 16) for address in span.split("-"))
                size = ctypes.c_size_t(end - start)
                ctypes.CDLL(None).madvise(ctypes.c_void_p(start), size, mmap.MADV_DONTNEED)


def _listen(requests: "queue.SimpleQueue[bytes]") -> None:
    for line in sys.stdin.buffer:
        requests.put(line)
    os._exit(0)  # The parent is gone, however it ended.


def main() -> None:
    # Ctrl-C reaches the whole process group, and only the parent knows what it should stop.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    worker = Worker()
    requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=[requests], daemon=True).start()
    while True:
        action, arguments = json.loads(requests.get())
        try:
            worker.send(done=getattr(worker, action)(**arguments))
        except BaseException as error:  # A panic in the engine is no `Exception`.
            worker.send(error=str(error).strip() or type(error).__name__)


if __name__ == "__main__":
    main()
