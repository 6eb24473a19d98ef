"""Runs an embedding model of the ModernBERT kind with NumPy, which spares users PyTorch."""

import json
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  it teaches NumPy the type of the weights, bfloat16
import numpy as np
import tokenizers
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import LocalEntryNotFoundError
from langchain_core.embeddings import Embeddings
from numpy.typing import NDArray
from safetensors import safe_open

from checkrein.errors import UsageError

Array = NDArray[np.float32]

DEFAULT = "ibm-granite/granite-embedding-311m-multilingual-r2"

_MAX_TOKENS = 512
_TOKENS = "embeddings.tok_embeddings.weight"
_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": lambda x: x / 2 * (1 + np.tanh(0.7978846 * (x + 0.044715 * x * x * x))),
    "silu": lambda x: x / 2 * (1 + np.tanh(x / 2)),
}


@cache
def load_encoder(name: str) -> "Encoder":
    try:
        return Encoder(name)
    except UsageError:
        raise
    except Exception as error:  # the hub, the tokenizer and safetensors each have their own
        raise UsageError(
            f"The embedding model {name} cannot be loaded ({type(error).__name__}). Check the "
            "name or folder, and your connection. HF_ENDPOINT names a mirror of the hub."
        ) from error


def _file(model: str, name: str) -> Path:
    if (folder := Path(model).expanduser()).is_dir():
        return folder / name
    with suppress(LocalEntryNotFoundError):
        return Path(hf_hub_download(model, name, local_files_only=True))
    return Path(hf_hub_download(model, name))


def _batch_tokenizer(file: Path) -> Callable[[list[str]], Any]:
    """Return a function that cuts and pads texts. litellm holds `tokenizers` below version 1."""
    tokenizer: Any = tokenizers.Tokenizer.from_file(str(file))
    if hasattr(tokenizer, "compile"):
        padding, cut = tokenizers.Padding(), tokenizers.Truncation(_MAX_TOKENS)
        return partial(tokenizer.compile().encode_batch, padding=padding, truncation=cut)
    tokenizer.enable_padding()
    tokenizer.enable_truncation(_MAX_TOKENS)
    return partial(tokenizer.encode_batch)


class Encoder(Embeddings):
    def __init__(self, model: str) -> None:
        file = partial(_file, model)
        self.config = json.loads(file("config.json").read_bytes())
        pooling = json.loads(file("1_Pooling/config.json").read_bytes())
        if self.config["model_type"] != "modernbert" or not pooling.get("pooling_mode_cls_token"):
            raise UsageError(
                f"{model} is not a ModernBERT model with CLS pooling, as {DEFAULT} is. "
                "For another model, pass a LangChain Embeddings object."
            )
        self._tokenize = _batch_tokenizer(file("tokenizer.json"))
        with safe_open(file("model.safetensors"), "np") as stored:
            self.tokens = stored.get_tensor(_TOKENS)  # most of the weights, so it stays narrow
            self.weights: dict[str, Array] = {
                name.removesuffix(".weight"): stored.get_tensor(name).astype(np.float32)
                for name in set(stored.keys()) - {_TOKENS}
            }

    def embed_query(self, text: str) -> list[float]:
        return self.embed_documents([text])[0]

    def embed_documents(self, texts: list[str]) -> list[list[float]]:
        return [vector.tolist() for vector in self._encode(texts)]

    def _encode(self, texts: list[str]) -> Array:
        encoded = self._tokenize(texts)
        is_real = np.array([each.attention_mask for each in encoded], bool)
        x = self.tokens[[each.ids for each in encoded]].astype(np.float32)
        x = self._norm(x, "embeddings.norm")
        activation = _ACTIVATIONS[self.config["hidden_activation"]]
        for number in range(self.config["num_hidden_layers"]):
            layer = f"layers.{number}"
            x += self._attend(self._norm(x, f"{layer}.attn_norm") if number else x, number, is_real)
            inner = self._linear(self._norm(x, f"{layer}.mlp_norm"), f"{layer}.mlp.Wi")
            value, gate = np.split(inner, 2, -1)
            x += self._linear(activation(value) * gate, f"{layer}.mlp.Wo")
        return self._norm(x[:, 0], "final_norm")

    def _attend(self, x: Array, number: int, is_real: NDArray[np.bool_]) -> Array:
        texts, length, _ = x.shape
        is_global = number % self.config["global_attn_every_n_layers"] == 0
        theta = self.config["global_rope_theta" if is_global else "local_rope_theta"]
        reach = length if is_global else self.config["local_attention"] // 2
        mixed = self._linear(x, f"layers.{number}.attn.Wqkv")
        by_head = mixed.reshape(texts, length, 3, self.config["num_attention_heads"], -1)
        query, key, value = by_head.transpose(2, 0, 3, 1, 4)
        scores = _rotated(query, theta) @ _rotated(key, theta).swapaxes(2, 3) / key.shape[3] ** 0.5
        is_near = abs(np.arange(length) - np.arange(length)[:, None]) <= reach
        scores = np.where(is_near & is_real[:, None, None], scores, -1e9)
        shares = np.exp(scores - scores.max(-1, keepdims=True))
        attended = shares @ value / shares.sum(-1, keepdims=True)
        return self._linear(attended.swapaxes(1, 2).reshape(x.shape), f"layers.{number}.attn.Wo")

    def _linear(self, x: Array, name: str) -> Array:
        """As one matrix, which is far quicker than one for each text."""
        return (x.reshape(-1, x.shape[-1]) @ self.weights[name].T).reshape(*x.shape[:-1], -1)

    def _norm(self, x: Array, name: str) -> Array:
        spread = np.sqrt(x.var(-1, keepdims=True) + self.config["norm_eps"])
        normed: Array = (x - x.mean(-1, keepdims=True)) / spread * self.weights[name]
        return normed


def _rotated(x: Array, theta: float) -> Array:
    """With rotary position embeddings."""
    first, second = np.split(x, 2, -1)
    length, half = first.shape[-2:]
    angles = np.outer(np.arange(length), theta ** -(np.arange(half) / half)).astype(np.float32)
    cos, sin = np.cos(angles), np.sin(angles)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin], -1)
