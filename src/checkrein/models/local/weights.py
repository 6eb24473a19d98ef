"""From a hub name or a folder to quantised weights on disk, which are whole or absent."""

import hashlib
import json
import os
import re
import shutil
import sys
import time
from collections.abc import Iterator
from concurrent.futures import wait
from contextlib import closing
from importlib.metadata import version
from pathlib import Path

from checkrein.errors import CheckreinError
from checkrein.models.local.process import EngineError, Process, WorkerEvent
from checkrein.runtime.concurrency import spawn

QUANTISATION = "Q4K"
# In these architectures, the engine reads every matrix under its own name, so `convert` can write
# them. The engine converts the others itself.
_BY_TENSOR = ("llama", "smollm3")
# Measured on the default model, as multiples of the size of its 16-bit weights.
_MEMORY_TO_CONVERT, _MEMORY_TO_RUN, _DISK = 3.0, 1.1, 0.3


def converted(name: str) -> Path:
    """Where the quantised weights of `name` are kept. Changed weights get a new place."""
    source = Path(name)
    stamp: list[object] = [name]
    if source.is_dir():
        files = sorted(source.resolve().glob("*.safetensors"))
        stamp = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    # The engine's file format may change with its minor version.
    stamp += [QUANTISATION, version("mistralrs").split(".")[:2]]
    digest = hashlib.sha256(repr(stamp).encode()).hexdigest()[:12]
    label = re.sub(r"[^\w.-]", "_", source.resolve().name)[:60]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache / "checkrein" / "models" / f"{label}-{digest}"


def prepare(name: str) -> Path:
    """The folder of quantised weights, downloading and converting them on first use."""
    from filelock import FileLock, Timeout

    target = converted(name)
    if target.is_dir():
        return target
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(f"{target}.lock")
        try:
            lock.acquire(timeout=0)
        except Timeout:
            _say(f"Waiting for another process that is preparing {name}.")
            lock.acquire()
        try:
            if not target.is_dir():
                _build(name, target)
        finally:
            lock.release()
    except OSError as error:
        raise CheckreinError(
            f"Cannot keep the model in {target.parent}: {error.strerror or error}. "
            "Set XDG_CACHE_HOME to a folder that you can write to."
        ) from error
    return target


def _build(name: str, target: Path) -> None:
    # Named by process: the worker of a killed parent may still be writing to an older one.
    draft = target.with_name(f"{target.name}.{os.getpid()}.partial")
    for stale in target.parent.glob(f"{target.name}.*.partial"):
        shutil.rmtree(stale, ignore_errors=True)
    try:
        with closing(Process()) as worker:
            source = Path(name).resolve() if Path(name).is_dir() else _download(name, worker)
            draft.mkdir()
            _convert(name, source, draft, worker)
        for file in draft.iterdir():
            with file.open("r+b") as written:
                os.fsync(written.fileno())
        draft.rename(target)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _download(name: str, worker: Process) -> Path:
    progress, missing = _Progress(), 1

    def on_event(event: WorkerEvent) -> None:
        nonlocal missing
        if "missing" in event:
            missing = max(1, event["missing"])
            _say(f"First use of {name}: downloading {_size(missing)} from huggingface.co.")
        else:
            progress.show(f"Downloading: {event['fetched'] / missing:.0%} of {_size(missing)}")

    try:
        with closing(progress):
            return Path(worker.ask("fetch", on_event, name=name)["folder"])
    except EngineError as error:
        raise CheckreinError(
            f"Cannot download {name} from huggingface.co: {_brief(error)}. Check the name and "
            "the connection (HF_ENDPOINT selects a mirror), or use 'local:FOLDER'."
        ) from error


def _convert(name: str, source: Path, draft: Path, worker: Process) -> None:
    from safetensors import SafetensorError

    from checkrein.models.local.convert import convert

    started = time.monotonic()
    try:
        config = dict(json.loads((source / "config.json").read_bytes()))
        by_tensor = config.get("model_type") in _BY_TENSOR and "quantization_config" not in config
        _announce(name, source, draft.parent, by_tensor)
        with closing(_Progress()) as progress:
            if by_tensor:
                for share in convert(source, draft):
                    progress.show(f"Converting: {share:.0%}")
            else:
                for _ in _convert_in_engine(source, draft, worker):
                    progress.show(f"Converting: {time.monotonic() - started:.0f} s")
    except (EngineError, SafetensorError, ValueError, TypeError, KeyError) as error:
        raise CheckreinError(
            f"Cannot convert {name}: {_brief(error)}. Check that {source} holds a whole chat "
            "model in safetensors format, and that there is enough memory and disk."
        ) from error
    _say(f"Converted in {time.monotonic() - started:.0f} s. Later starts skip this.")


def _convert_in_engine(source: Path, draft: Path, worker: Process) -> Iterator[None]:
    """Yield once a second, because the engine reports nothing until it is done."""
    paths = {"source": str(source), "target": str(draft)}
    done = spawn(lambda: worker.ask("convert", id, quantisation=QUANTISATION, **paths))
    while not wait([done], timeout=1).done:
        yield
    done.result()


def _announce(name: str, source: Path, cache: Path, by_tensor: bool) -> None:
    size = sum(file.stat().st_size for file in source.glob("*.safetensors"))
    memory = size * (_MEMORY_TO_RUN if by_tensor else _MEMORY_TO_CONVERT)
    _say(
        f"Converting {name} to 4 bits. This first run needs about {_size(memory)} of memory. "
        f"The result ({_size(size * _DISK)}) is kept in {cache}."
    )


class _Progress:
    """One line that rewrites itself on a terminal, and a line every ten seconds in a log."""

    def __init__(self) -> None:
        self._terminal = sys.stderr.isatty()
        self._shown: float | None = None

    def show(self, text: str) -> None:
        now = time.monotonic()
        if self._shown is None or now - self._shown >= (0.2 if self._terminal else 10):
            self._shown = now
            _say(text, end="\r" if self._terminal else "\n")

    def close(self) -> None:
        if self._terminal and self._shown is not None:
            _say(" " * 40, end="\r")


def _say(text: str, end: str = "\n") -> None:
    print(text, end=end, file=sys.stderr, flush=True)


def _size(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"


def _brief(error: Exception) -> str:
    return str(error).partition("\n")[0][:300].rstrip(".")
