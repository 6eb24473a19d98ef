"""Safetensors as the engine's UQFF files, with one tensor in memory at a time.

The engine's own conversion holds the whole model in 32 bits. It is left the other architectures.
"""

import json
import shutil
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind
from gguf.utility import LocalTensor, SafetensorsLocal
from numpy.typing import NDArray
from safetensors.numpy import save_file

from checkrein.models.local.quantise import BLOCK, q4_k

# In these, every matrix is a layer that the engine reads under its own name.
MODEL_TYPES = ("gemma", "gemma2", "llama", "mistral", "phi3", "qwen2", "qwen3", "smollm3")
_VERSION = {"major": 1, "minor": 2, "patch": 0}
_AT_ONCE = 2**17  # weights, which then stay in the processor's cache


def can_convert(source: Path) -> bool:
    config = json.loads((source / "config.json").read_bytes())
    return config.get("model_type") in MODEL_TYPES and "quantization_config" not in config


def convert(source: Path, target: Path) -> None:
    # Some folders hold the same weights a second time, under another file name.
    files = sorted(source.glob("model*.safetensors")) or sorted(source.glob("*.safetensors"))
    tensors = {name: each for f in files for name, each in SafetensorsLocal(f).tensors.items()}
    rest = {name: _floats(each) for name, each in tensors.items() if len(each.shape) < 2}
    version = {f"uqff.version.{part}": np.array(n, np.uint32) for part, n in _VERSION.items()}
    for number, name in enumerate(name for name in tensors if name not in rest):
        entries = _layer(name, tensors[name])
        if (bias := name.removesuffix("weight") + "bias") in tensors:
            entries[bias] = _floats(tensors[bias])
        save_file(entries | version, target / f"model-{number}.uqff")
    save_file(rest, target / "residual.safetensors")
    for file in [*source.glob("*config.json"), *source.glob("tokenizer.json"), *source.glob("*.jinja")]:
        shutil.copyfile(file, target / file.name)


def _layer(name: str, tensor: LocalTensor) -> dict[str, NDArray[Any]]:
    # The tables of tokens keep 8 bits, since every word of a reply is chosen by them.
    small = ".layers." in name and tensor.shape[1] % BLOCK == 0
    rows, count = tensor.mmap_bytes().reshape(tensor.shape[0], -1), _AT_ONCE // tensor.shape[1] + 1
    blocks = []
    for start in range(0, len(rows), count):
        weights = gguf.dequantize(rows[start : start + count], Kind[tensor.dtype])
        blocks.append(q4_k(weights) if small else gguf.quantize(weights, Kind.Q8_0))
    return {
        name: np.concatenate(blocks).ravel(),
        f"{name}.format": np.array(0, np.uint8),  # GGML's blocks
        f"{name}.dtype": np.array(Kind.Q4_K if small else Kind.Q8_0, np.uint32),
        f"{name}.shape": np.array(tensor.shape, np.uint32),
    }


def _floats(tensor: LocalTensor) -> NDArray[np.float32]:
    return np.array(gguf.dequantize(tensor.mmap_bytes(), Kind[tensor.dtype]))
