"""The process that compiles one graph. It reads the job from a pipe, and prints the cause if it fails.

It ends, with the C++ compiler that it has started, when that pipe is closed or its parent dies.
"""

import os
import pickle
import select
import shutil
import signal
import sys
import tempfile
import threading
from pathlib import Path

from apex.agents.compiling.cache import drop_least_used
from apex.files import replace_file
from apex.host import is_orphaned


def main(package: Path, niceness: int) -> None:
    os.nice(niceness)
    job, cause = sys.stdin.buffer.read(int(sys.stdin.buffer.readline())), os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    # Inductor's own cache is not used, since a compiler that is killed can leave half a file there.
    scratch = os.environ["TMPDIR"] = os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.mkdtemp(prefix="apex-compile-")
    tempfile.tempdir = scratch
    threading.Thread(target=_end_with_parent, args=(scratch,), daemon=True).start()
    try:
        from apex.agents.compiling.inductor import compile_graph

        compile_graph(made := Path(scratch, package.name), **pickle.loads(job))
        replace_file(package, made.read_bytes())
        drop_least_used()
    except Exception as error:
        lines = str(error).strip().splitlines() or [""]
        detail = next((line for line in lines if "error: " in line), lines[0])  # What the C++ compiler has said.
        print(f"{type(error).__name__}: {detail[:300]}", file=cause, flush=True)
    _end(scratch)


def _end_with_parent(scratch: str) -> None:
    while not (is_orphaned() or select.select([0], [], [], 0.2)[0]):
        pass
    _end(scratch)


def _end(scratch: str) -> None:
    shutil.rmtree(scratch, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
