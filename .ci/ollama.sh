#!/bin/sh
# Prepares the Ollama server of tests/test_real_ollama.py: conda-forge's CPU build, with
# SmolLM2-360M imported as "smollm2". Safe to run again; it leaves nothing running.
set -eu

here=$(cd "$(dirname "$0")" && pwd)
root=${XDG_CACHE_HOME:-$HOME/.cache}/checkrein/ollama
python=${PYTHON:-$here/../.venv/bin/python}
ollama=$root/env/bin/ollama

cmp -s "$here/Modelfile" "$root/imported" && [ -x "$ollama" ] && exit 0
mkdir -p "$root"
if [ ! -x "$ollama" ]; then
    command -v micromamba >/dev/null || {
        echo "Ollama is installed with micromamba, which is not on the PATH." >&2
        exit 1
    }
    micromamba create -q -y -p "$root/env" -c conda-forge 'ollama=0.24.*=cpu*'
fi

# Ollama refuses links that lead out of the folder, and the Hugging Face cache is made of them.
weights=$("$python" -c 'from huggingface_hub import snapshot_download as fetch
print(fetch("HuggingFaceTB/SmolLM2-360M-Instruct",
    allow_patterns=["*config.json", "tokenizer.json", "model.safetensors"]))')
work=$root/import
rm -rf "$work"
mkdir "$work"
for file in config.json tokenizer.json tokenizer_config.json model.safetensors; do
    ln -L "$weights/$file" "$work/$file" 2>/dev/null || cp "$weights/$file" "$work/$file"
done
cp "$here/Modelfile" "$work/Modelfile"

port=$("$python" -c 'import socket
with socket.create_server(("127.0.0.1", 0)) as free: print(free.getsockname()[1])')
export OLLAMA_HOST="127.0.0.1:$port" OLLAMA_MODELS="$root/models" OLLAMA_NO_CLOUD=1 HOME="$root"
"$ollama" serve >"$root/serve.log" 2>&1 &
server=$!
trap 'kill "$server"; rm -rf "$work"' EXIT
trap 'exit 130' INT TERM
tries=0
until "$ollama" list >/dev/null 2>&1; do
    tries=$((tries + 1))
    [ "$tries" -lt 60 ] || { cat "$root/serve.log" >&2; exit 1; }
    sleep 1
done

"$ollama" create smollm2 -q q8_0 -f "$work/Modelfile" >"$root/create.log" 2>&1 || {
    tail -n 5 "$root/create.log" >&2
    exit 1
}
cp "$here/Modelfile" "$root/imported"
