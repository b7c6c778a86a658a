"""The cache of compiled graphs, the process that adds one, and what that needs. Importing this needs no torch."""

import hashlib
import importlib.util
import os
import platform
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from apex.core.files import replace_file
from apex.core.host import cache_folder
from apex.core.process import Parent
from apex.errors import ApexError

FORMAT = 1
"""Part of each file's name, so that no version loads a file of another layout."""
MOST_PACKAGES = 64

# Words of the log, which the doctor looks for.
REPLAYED = "is replayed as a CUDA graph"
NOT_REPLAYED = "is not replayed as a CUDA graph"
NOT_COMPILED = "is not compiled"


class CompileError(ApexError):
    """Why a graph has no code. The function then goes on eagerly."""


def packages_folder() -> Path:
    return cache_folder() / "compiled"


def package_path(*description: object) -> Path:
    """The file for a graph's code. Its name covers the processor, since several kinds may share a home folder."""
    import torch

    processor = sorted(item for item in torch.cpu.get_capabilities().items() if not item[0].startswith("num_"))
    recipe = [Path(__file__).with_name(name).read_bytes() for name in ("inductor.py", "scan.cpp")]
    identity = repr((recipe, torch.__version__, platform.libc_ver(), processor, description))
    return packages_folder() / f"{FORMAT}-{hashlib.sha256(identity.encode()).hexdigest()[:32]}.pt2"


def compile_into_cache(parent: Parent, package: Path, scratch: str, niceness: int) -> None:
    """The compiler's process. It gets the arguments of `compile_graph` from its parent, once it has become nice."""
    os.nice(niceness)
    parent.on_death = lambda: shutil.rmtree(scratch, ignore_errors=True)
    # Inductor's own cache is not used, since a compiler that is killed can leave half a file there.
    os.environ["TMPDIR"] = os.environ["TORCHINDUCTOR_CACHE_DIR"] = scratch
    made = Path(scratch, package.name)
    try:
        job = parent.recv()
        from apex.jit.inductor import compile_graph

        compile_graph(made, **job)
        replace_file(package, made.read_bytes())
    except Exception as error:
        lines = str(error).strip().splitlines() or [""]
        detail = next((line for line in lines if "error: " in line), lines[0])  # What the C++ compiler has said.
        raise CompileError(f"{type(error).__name__}: {detail[:300]}") from None
    drop_least_used()


def drop_least_used() -> None:
    with suppress(OSError):  # Another process may be doing the same.
        for package in sorted(packages_folder().glob("*.pt2"), key=os.path.getmtime)[:-MOST_PACKAGES]:
            package.unlink()


def find_compiler() -> str | None:
    """The C++ compiler that Inductor will call."""
    return shutil.which(os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++"))


def has_cuda_toolkit() -> bool:
    """Whether the toolkit is where torch looks for it, and Triton is installed."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or shutil.which("nvcc")
    return bool((home or Path("/usr/local/cuda").exists()) and importlib.util.find_spec("triton"))


def cache_fault() -> str | None:
    """Why nothing can be added to the cache, if that is so."""
    try:
        packages_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        return f"{packages_folder()} cannot be made ({error.strerror})"
    return None if os.access(packages_folder(), os.W_OK) else f"{packages_folder()} is read-only"
