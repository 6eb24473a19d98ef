"""Turns safetensors into the engine's UQFF files, with one tensor in memory at a time.

The engine's own conversion holds the whole model in 32 bits, which takes far more memory.
"""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType as Quantisation
from gguf.quants import dequantize, quantize
from gguf.utility import LocalTensor, SafetensorsLocal
from numpy.typing import NDArray
from safetensors.numpy import save_file

from checkrein.models.local.quantise import BLOCK, q4_k

_VERSION = {"major": 1, "minor": 2, "patch": 0}
_AT_ONCE = 2**17  # weights; so few stay in the processor's cache


def convert(source: Path, target: Path) -> Iterator[float]:
    """Write the files into `target`, and yield the share that is done after each matrix."""
    # Some folders hold the same weights a second time, under another file name.
    files = sorted(source.glob("model*.safetensors")) or sorted(source.glob("*.safetensors"))
    tensors = {name: each for f in files for name, each in SafetensorsLocal(f).tensors.items()}
    matrices = [name for name, each in tensors.items() if len(each.shape) == 2]
    if not matrices:
        raise ValueError("it has no layers")
    version = {f"uqff.version.{part}": np.array(n, np.uint32) for part, n in _VERSION.items()}
    for number, name in enumerate(matrices):
        save_file(_layer(name, tensors[name]) | version, target / f"model-{number}.uqff")
        yield (number + 1) / len(matrices)
    rest = {name: _floats(each) for name, each in tensors.items() if name not in matrices}
    save_file(rest, target / "residual.safetensors")
    for pattern in ("*config.json", "tokenizer.json", "chat_template.jinja"):
        for file in source.glob(pattern):
            shutil.copyfile(file, target / file.name)


def _layer(name: str, tensor: LocalTensor) -> dict[str, NDArray[Any]]:
    # The tables of tokens keep 8 bits, since every word of a reply is chosen by them.
    four_bits = ".layers." in name and tensor.shape[1] % BLOCK == 0
    rows = tensor.mmap_bytes().reshape(tensor.shape[0], -1)
    count = _AT_ONCE // tensor.shape[1] + 1
    blocks = []
    for start in range(0, len(rows), count):
        weights = dequantize(rows[start : start + count], Quantisation[tensor.dtype])
        blocks.append(q4_k(weights) if four_bits else quantize(weights, Quantisation.Q8_0))
    return {
        name: np.concatenate(blocks).ravel(),
        f"{name}.format": np.array(0, np.uint8),  # GGML's blocks
        f"{name}.dtype": np.array(Quantisation.Q4_K if four_bits else Quantisation.Q8_0, np.uint32),
        f"{name}.shape": np.array(tensor.shape, np.uint32),
    }


def _floats(tensor: LocalTensor) -> NDArray[np.float32]:
    return np.array(dequantize(tensor.mmap_bytes(), Quantisation[tensor.dtype]))
