"""Writes the embedded model as an 8-bit GGUF file, which Ollama imports without converting it."""

import json
import sys
from pathlib import Path

import gguf
from gguf import GGMLQuantizationType as Kind
from gguf.utility import SafetensorsLocal
from huggingface_hub import snapshot_download

files = ["*config.json", "tokenizer.json", "model.safetensors"]
source = Path(snapshot_download("HuggingFaceTB/SmolLM2-1.7B-Instruct", allow_patterns=files))
config = json.loads((source / "config.json").read_bytes())
tokenizer = json.loads((source / "tokenizer.json").read_bytes())
heads, layers = config["num_attention_heads"], config["num_hidden_layers"]

writer = gguf.GGUFWriter(sys.argv[1], "llama")
writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
writer.add_block_count(layers)
writer.add_head_count(heads)
writer.add_head_count_kv(heads)
writer.add_context_length(config["max_position_embeddings"])
writer.add_embedding_length(config["hidden_size"])
writer.add_feed_forward_length(config["intermediate_size"])
writer.add_rope_freq_base(config["rope_theta"])
writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

numbers = tokenizer["model"]["vocab"]
tokens = sorted(numbers, key=numbers.get)
controls = {token["content"]: gguf.TokenType.CONTROL for token in tokenizer["added_tokens"]}
writer.add_tokenizer_model("gpt2")
writer.add_tokenizer_pre("smollm")
writer.add_token_list(tokens)
writer.add_token_types([controls.get(token, gguf.TokenType.NORMAL) for token in tokens])
gguf.SpecialVocab(source, load_merges=True).add_to_gguf(writer)

names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
for name, tensor in SafetensorsLocal(source / "model.safetensors").tensors.items():
    weights = gguf.dequantize(tensor.mmap_bytes(), Kind[tensor.dtype]).reshape(tensor.shape)
    if name.endswith(("q_proj.weight", "k_proj.weight")):  # GGUF interleaves each head's halves
        weights = weights.reshape(heads, 2, -1, tensor.shape[1]).swapaxes(1, 2)
    kind = Kind.Q8_0 if len(tensor.shape) == 2 else Kind.F32
    stored = gguf.quantize(weights.reshape(tensor.shape), kind)
    writer.add_tensor(names.get_name(name, [".weight"]), stored, raw_dtype=kind)

writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_tensors_to_file()
writer.close()
