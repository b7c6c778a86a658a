#!/usr/bin/env bash
# Installs apex into .venv at the tested versions, and a Redis server if there is none. It needs no root.
# Usage: scripts/setup.sh [EXTRAS], such as scripts/setup.sh atari,video. PYTHON chooses the interpreter.
set -euo pipefail
cd "$(dirname "$0")/.."
venv=$PWD/.venv

find_python() {
    for python in ${PYTHON:-python3.11 python3.12 python3}; do
        if "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$python"
            return
        fi
    done
    echo "error: apex needs Python 3.11 or later: install it, or name it in PYTHON" >&2
    return 1
}

if [ ! -x "$venv/bin/pip" ]; then
    python=$(find_python)
    echo "Creating $venv with $("$python" --version)"
    "$python" -m venv "$venv"
fi

wanted="$(cat pyproject.toml constraints.txt | cksum) $PWD ${1:-}"
if ! grep -qxF "$wanted" "$venv/installed.txt" 2>/dev/null; then
    echo "Installing apex and its libraries into $venv. The first time, torch makes this take minutes."
    "$venv/bin/python" -m pip install --quiet --constraint constraints.txt --editable ".${1:+[$1]}"
    echo "$wanted" >>"$venv/installed.txt"
fi

"$venv/bin/python" -c '
from apex.errors import StoreError
from apex.store.installer import find_server
try:
    find_server()
except StoreError as error:
    raise SystemExit(f"error: {error}")
'
