"""The quick checks of a machine."""

import os
import platform
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from importlib import metadata

from packaging.requirements import Requirement

from apex.agents.devices import choose_device
from apex.config.sources import library_versions
from apex.core.host import cores, free_memory
from apex.errors import ApexError
from apex.jit.cache import cache_fault, find_compiler, has_cuda_toolkit, packages_folder
from apex.report.text import size_text
from apex.store.connection import Store
from apex.store.server import LocalServer
from apex.tools.doctor.findings import Finding

_OLDEST_DRIVERS = {"12": 525, "13": 580}
"""By the major version of CUDA, from NVIDIA's table of minor version compatibility."""


def check_machine(url: str | None, device: str) -> Iterator[Finding]:
    yield Finding("ok", "system", f"{platform.platform()}, {cores()} cores, {size_text(free_memory())} free")
    yield _versions()
    yield _server(url)
    yield _compiler()
    yield _cache()
    gpus = _output("nvidia-smi", "--query-gpu=driver_version,name,memory.total", "--format=csv,noheader")
    yield _driver(gpus)
    # With a GPU in the machine, falling back to the CPU is a fault, and its cause is wanted.
    yield (found := _device("cuda" if device == "auto" and gpus else device))
    if found.verdict == "ok" and found.text.startswith("cuda"):
        yield _cuda_toolkit()


def _versions() -> Finding:
    text = ", ".join(f"{name} {version}" for name, version in library_versions().items())
    wanted = []
    with suppress(metadata.PackageNotFoundError):
        wanted = [each for each in map(Requirement, metadata.requires("apex-replay") or ()) if not each.marker]
    if unmet := " ".join(f"'{each}'" for each in wanted if not _is_installed(each)):
        return Finding("FAILED", "versions", text, f"run: pip install {unmet}")
    return Finding("ok", "versions", text)


def _is_installed(requirement: Requirement) -> bool:
    try:
        return requirement.specifier.contains(metadata.version(requirement.name), prereleases=True)
    except metadata.PackageNotFoundError:
        return False


def _server(url: str | None) -> Finding:
    try:
        with ExitStack() as stack:
            store = stack.enter_context(closing(Store(url or stack.enter_context(LocalServer()).url)))
            store.check_server()
            info = next(iter(store.primaries().values()))
    except (ApexError, OSError) as error:
        return Finding("FAILED", "server", str(error))
    kind = f"Valkey {info['valkey_version']}" if "valkey_version" in info else f"Redis {info['redis_version']}"
    return Finding("ok", "server", f"{kind} answers at {store.address}" if url else f"{kind} starts and answers")


def _compiler() -> Finding:
    remedy = "install g++ 10 or later, or name a C++ compiler in CXX. Until then, apex runs without compiling"
    if not (compiler := find_compiler()):
        return Finding("slow", "compiler", "none was found", remedy)
    version = _output(compiler, "--version").partition("\n")[0] or compiler
    flags = ["-std=c++20", "-xc++", "-E", "-dM", "-include", "omp.h" if sys.platform == "linux" else "version"]
    if not _output(compiler, *flags, os.devnull):
        return Finding("slow", "compiler", f"{version} lacks C++20 or OpenMP", remedy)
    return Finding("ok", "compiler", version)


def _cache() -> Finding:
    if fault := cache_fault():
        return Finding("slow", "cache", fault, "set XDG_CACHE_HOME to a folder that can be written")
    return Finding(
        "ok", "cache", f"{len(list(packages_folder().glob('*.pt2')))} compiled graphs in {packages_folder()}"
    )


def _driver(gpus: str) -> Finding:
    import torch

    if not gpus:
        return Finding("ok", "driver", "nvidia-smi finds no GPU")
    version, cuda = gpus.partition(",")[0], torch.version.cuda
    cards = "; ".join(line.partition(", ")[2] for line in gpus.splitlines())
    text = f"NVIDIA {version} for {cards}. torch is built {f'for CUDA {cuda}' if cuda else 'without CUDA'}"
    oldest, major = _OLDEST_DRIVERS.get(str(cuda).partition(".")[0], 0), version.partition(".")[0]
    if major.isdecimal() and int(major) < oldest:
        remedy = f"update the driver to {oldest} or later, or install a torch for an older CUDA from pytorch.org"
        return Finding("FAILED", "driver", text, remedy)
    return Finding("ok", "driver", text)


def _device(name: str) -> Finding:
    import torch

    try:
        device = choose_device(name)
    except ApexError as error:
        return Finding("FAILED", "device", str(error))
    if device.type == "cuda":
        return Finding("ok", "device", f"{device}, {torch.cuda.get_device_name(device)}")
    model = torch.cpu.get_capabilities().get("cpu_name") if device.type == "cpu" else None
    return Finding("ok", "device", f"{device}, {model}" if model else str(device))


def _cuda_toolkit() -> Finding:
    if has_cuda_toolkit():
        return Finding("ok", "CUDA toolkit", "it is there, with Triton")
    remedy = "install both, and set CUDA_HOME. Until then, the update is replayed as a CUDA graph without compiling"
    return Finding("slow", "CUDA toolkit", "it or Triton is missing", remedy)


def _output(*command: str) -> str:
    """Empty if the command fails."""
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(command, capture_output=True, text=True, timeout=10, check=True).stdout.strip()
    return ""
