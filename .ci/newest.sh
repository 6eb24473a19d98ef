#!/usr/bin/env bash
# Runs the core tests on the newest Python, with no extra installed. Needs micromamba, unless that
# Python is on the PATH. `.ci/newest.sh 3.12` tries another version.
set -euo pipefail
cd "$(dirname "$0")/.."
export LANGSMITH_TRACING=false
unset PYTHONDONTWRITEBYTECODE

version=${1:-3.14}
dir=${TMPDIR:-/tmp}/checkrein-python$version-$(id -u)
python=python$version
if ! "$python" -c '' 2>/dev/null; then
    python=$dir/conda/bin/python
    [ -x "$python" ] || micromamba create -q -y -p "$dir/conda" -c conda-forge "python=$version"
fi
[ -x "$dir/venv/bin/pip" ] || "$python" -m venv "$dir/venv"
"$dir/venv/bin/pip" install --quiet --no-compile --constraint constraints.txt \
    --editable . pytest hypothesis

# These are chosen for what a new Python changes: annotations, asyncio, threads and sqlite3.
# What it deprecates in our code is an error, since a later version will remove it.
"$dir/venv/bin/pytest" --quiet -p no:cacheprovider \
    --override-ini 'filterwarnings=error::DeprecationWarning:checkrein' \
    tests/project/test_package.py \
    tests/tools/test_{declare,deferred_annotations}.py \
    tests/guard/test_{approvals,authority,execution,writes}.py \
    tests/graph/test_{loop,bare_graph}.py \
    tests/state/test_{storage_suite,private_files}.py \
    tests/models/test_protocol.py \
    tests/integrations/test_tool_node.py \
    tests/released/test_interface.py \
    tests/cli/test_commands.py::test_bad_input_gets_one_message
