#!/usr/bin/env bash
# Runs the tests on the lowest version of each library that pyproject.toml allows. Arguments go to pytest.
# APEX_LOWEST_VENV names the environment's folder, and PYTHON the interpreter. UV_TORCH_BACKEND=cpu saves gigabytes.
set -euo pipefail
cd "$(dirname "$0")/.."
venv=${APEX_LOWEST_VENV:-.venv-lowest}
extras=atari,minatar,box2d,video,onnx,minari,tensorboard,dev

if [ ! -x "$venv/bin/uv" ]; then
    "${PYTHON:-python3.11}" -m venv "$venv"
    "$venv/bin/python" -m pip install --quiet uv
fi
venv=$(cd "$venv" && pwd)
# Without --upgrade, a version that is installed would stay after its bound is lowered.
"$venv/bin/uv" pip install --python "$venv/bin/python" --upgrade --resolution lowest-direct --editable ".[$extras]"

# The servers that scripts/test.sh has installed serve here too.
[ ! -d .venv/servers ] || ln -sfn "$PWD/.venv/servers" "$venv/servers"
export PATH=$venv/bin:$PATH:$PWD/.venv/bin
exec pytest "$@"
