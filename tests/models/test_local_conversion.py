"""Llama's weights are converted without the engine. `gguf` reads the blocks back."""

import json

import numpy as np
import pytest
from gguf import GGMLQuantizationType, dequantize
from safetensors.numpy import load_file, save_file
from support.embedded import rig  # noqa: F401

from checkrein.errors import CheckreinError

# ruff: noqa: F811

LAYER = "model.layers.0.mlp.up_proj.weight"
RANDOM = np.random.default_rng(0).normal(0, 0.05, (600, 512)).astype(np.float16)


def as_llama(rig, tensors):
    (rig.weights / "config.json").write_text(json.dumps({"model_type": "llama"}))
    save_file(tensors, rig.weights / "model.safetensors")


@pytest.mark.parametrize(
    ("name", "weights", "kind", "error"),
    [
        (LAYER, RANDOM, "Q4_K", 0.08),
        (LAYER, np.abs(RANDOM), "Q4_K", 0.08),
        (LAYER, np.full((2, 256), -0.5, np.float32), "Q4_K", 0.001),
        (LAYER, np.zeros((2, 256), np.float32), "Q4_K", 0),
        (LAYER, RANDOM[:, :96].copy(), "Q8_0", 0.01),
        ("model.embed_tokens.weight", RANDOM, "Q8_0", 0.01),
    ],
    ids=["random", "positive", "constant", "zero", "narrow", "tokens"],
)
def test_converted_weights_stay_close_to_the_originals(rig, name, weights, kind, error):
    as_llama(rig, {name: weights, "model.norm.weight": RANDOM[0]})
    rig.model().load()
    assert not rig.asked("convert")

    [file] = rig.cache.glob("*/*.uqff")
    stored = load_file(file)
    assert stored[f"{name}.dtype"] == GGMLQuantizationType[kind]
    back = dequantize(stored[name], GGMLQuantizationType[kind]).reshape(stored[f"{name}.shape"])
    assert np.linalg.norm(back - weights) <= error * np.linalg.norm(weights.astype(np.float32))
    rest = load_file(file.with_name("residual.safetensors"))
    assert np.array_equal(rest["model.norm.weight"], RANDOM[0])


@pytest.mark.parametrize(
    ("file", "kept"), [("model.safetensors", 20), ("model.safetensors", 9000), ("config.json", 5)]
)
def test_a_file_that_is_cut_short_is_a_clear_error_and_nothing_is_kept(rig, file, kept):
    as_llama(rig, {LAYER: RANDOM})
    (rig.weights / file).write_bytes((rig.weights / file).read_bytes()[:kept])
    with pytest.raises(CheckreinError, match=r"Cannot convert.*holds a whole chat model"):
        rig.model().load()
    assert not any(path.is_dir() for path in rig.cache.iterdir())
