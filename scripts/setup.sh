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

has_server() {
    "$venv/bin/python" -c 'from apex.store.programs import find_server; find_server()' 2>/dev/null
}

server_from_conda() {
    local conda
    conda=$(command -v micromamba || command -v conda) || return 1
    echo "Installing conda-forge's redis-server into $venv/redis"
    rm -rf "$venv/redis"
    "$conda" create --quiet --yes --prefix "$venv/redis" --override-channels --channel conda-forge 'redis-server>=7' &&
        ln -sf "$venv/redis/bin/redis-server" "$venv/bin/redis-server"
}

server_from_homebrew() {
    command -v brew >/dev/null || return 1
    echo "Installing Homebrew's redis"
    brew install redis && ln -sf "$(brew --prefix redis)/bin/redis-server" "$venv/bin/redis-server"
}

server_from_debian() {
    command -v apt-get >/dev/null || return 1
    local root=$venv/redis packages
    local apt=(apt-get -qq -o "Dir::State::Lists=$root/apt/lists" -o "Dir::Cache=$root/apt" -o Debug::NoLocking=1
        -o "APT::Sandbox::User=$(id -un)")
    echo "Unpacking Debian's redis-server, and the libraries that it lacks here, into $root"
    rm -rf "$root"
    mkdir -p "$root/apt/lists/partial" "$root/apt/archives/partial"
    "${apt[@]}" update || return 1
    packages=$("${apt[@]}" --simulate --no-install-recommends install redis-server | awk '/^Inst/ { print $2 }')
    # shellcheck disable=SC2086
    (cd "$root/apt" && "${apt[@]}" download redis-server redis-tools $packages) || return 1
    for package in "$root"/apt/*.deb; do dpkg-deb --extract "$package" "$root"; done
    rm -rf "$root/apt" "$venv/bin/redis-server"
    cat >"$venv/bin/redis-server" <<'WRAPPER'
#!/bin/sh
root=$(dirname "$0")/../redis
for folder in "$root"/usr/lib/*-linux-* "$root"/lib/*-linux-*; do
    LD_LIBRARY_PATH=$folder${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
done
export LD_LIBRARY_PATH
exec "$root/usr/bin/redis-server" "$@"
WRAPPER
    chmod +x "$venv/bin/redis-server"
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

for source in conda homebrew debian; do
    has_server && exit
    "server_from_$source" || true
done
has_server || {
    echo "error: found no way to install Redis 7 or later: put redis-server or valkey-server on PATH" >&2
    exit 1
}
