"""What this machine offers, and how a process takes no more than its share."""

import ctypes
import os
import platform
from typing import TYPE_CHECKING

from apex.store.errors import UsageError
from apex.store.host import cores

if TYPE_CHECKING:
    import torch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def half_the_cores() -> int:
    """The learner takes one half, and actors, their writers and Redis the other."""
    return max(1, min(8, cores() // 2))


def choose_device(name: str) -> "torch.device":
    import torch

    if name == "auto":
        has_mps = torch.backends.mps.is_available() and "RANK" not in os.environ  # Gloo cannot reach it.
        name = "cuda" if torch.cuda.is_available() else "mps" if has_mps else "cpu"
    try:
        torch.zeros(1, device=name).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).partition("\n")[0].partition(". ")[0]
        raise UsageError(f"device {name!r} cannot be used ({cause}): try --device auto") from None
    # Other threads have no current GPU, so it is named.
    return torch.device("cuda", torch.cuda.current_device()) if name == "cuda" else torch.device(name)


def choose_precision(name: str, device: "torch.device", *, is_convolutional: bool) -> "torch.dtype":
    import torch

    if name == "auto":
        capabilities = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
        is_native = device.type == "cpu" and capabilities.get("avx512_bf16")
        is_native = is_native or (device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False))
        name = "bfloat16" if is_native and is_convolutional else "float32"
    return torch.bfloat16 if name == "bfloat16" else torch.float32


def set_up_torch(*, threads: int, seed: int, trains: bool = False) -> None:
    import torch

    torch.set_num_threads(threads)
    torch.manual_seed(seed)
    if torch.cuda.is_available():
        torch.set_float32_matmul_precision("high")
        torch.backends.cudnn.benchmark = True
    # An optimizer's moments for dead units decay into denormals, which some CPUs are slow at.
    torch.set_flush_denormal(trains)
    if platform.libc_ver()[0] == "glibc":
        # Otherwise each large temporary tensor goes back to the kernel, and is faulted in again at the next step.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 512 << 20)
