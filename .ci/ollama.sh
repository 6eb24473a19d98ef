#!/bin/sh
# Prepares the Ollama server of tests/models/test_real_ollama.py: conda-forge's CPU build, with the
# embedded model's weights imported as "smollm2". Safe to run again; it leaves nothing running.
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

work=$root/import
rm -rf "$work"
mkdir "$work"
"$python" "$here/to_gguf.py" "$work/smollm2.gguf"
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

"$ollama" create smollm2 -f "$work/Modelfile" >"$root/create.log" 2>&1 || {
    tail -n 5 "$root/create.log" >&2
    exit 1
}
cp "$here/Modelfile" "$root/imported"
