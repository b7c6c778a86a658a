"""The process that compiles one graph. It reads the job from a pipe, and prints the cause if it fails."""

import os
import pickle
import shutil
import signal
import sys
import threading
import time
from pathlib import Path

from apex.core.files import replace_file
from apex.core.host import is_orphaned
from apex.jit.cache import drop_least_used


def main(package: Path, scratch: str, niceness: int) -> None:
    os.nice(niceness)
    threading.Thread(target=_end_with_parent, args=(scratch,), daemon=True).start()
    job, cause = sys.stdin.buffer.read(), os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    # Inductor's own cache is not used, since a compiler that is killed can leave half a file there.
    os.environ["TMPDIR"] = os.environ["TORCHINDUCTOR_CACHE_DIR"] = scratch
    try:
        from apex.jit.inductor import compile_graph

        compile_graph(made := Path(scratch, package.name), **pickle.loads(job))
        replace_file(package, made.read_bytes())
        drop_least_used()
    except Exception as error:
        lines = str(error).strip().splitlines() or [""]
        detail = next((line for line in lines if "error: " in line), lines[0])  # What the C++ compiler has said.
        print(f"{type(error).__name__}: {detail[:300]}", file=cause, flush=True)
        os._exit(1)
    os._exit(0)  # Tearing torch down would take a second.


def _end_with_parent(scratch: str) -> None:
    """Its process group has the C++ compiler too."""
    while not is_orphaned():
        time.sleep(0.2)
    shutil.rmtree(scratch, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
