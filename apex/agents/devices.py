"""Chooses the device, the precision and whether to compile, and sets torch up for them."""

import ctypes
import logging
import platform
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from apex.agents.registry import find_agent
from apex.config.encoders import built_in_encoder
from apex.config.settings import Settings
from apex.core.process import Parent, Subprocess
from apex.core.scheduler import Scheduler
from apex.errors import ApexError, UsageError
from apex.jit import Compiler

if TYPE_CHECKING:
    import torch

log = logging.getLogger(__name__)

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_HEAVY_ENCODERS = ("nature", "impala")
"""A CPU spends its time on their convolutions, which compiling does not change."""
_NOT_CHOSEN = "none"
"""The value of `fp32_precision` until somebody sets a precision, in either of torch's two ways."""
_NO_GPU = ("Found no NVIDIA driver", "GPUs are available")
"""What torch says on a machine that has none, which is no fault."""
_REMEDIES = {
    "driver on your system is too old": "update the NVIDIA driver to one for CUDA {cuda}, or install a torch for "
    "the CUDA version that nvidia-smi shows",
    "no kernel image": "install a torch that supports this GPU from pytorch.org, since this one, for CUDA {cuda}, "
    "does not",
    "not compiled with CUDA": "install a torch with CUDA from pytorch.org, or use --device cpu",
    "out of memory": "end what else uses the GPU, or choose another, as with --device cuda:1",
}


def check_device(name: str) -> str:
    """The type of the device that `name` stands for. It opens no CUDA context, which would hold GPU memory."""
    if name == "cpu":
        return name
    import torch

    if name == "auto":
        return _auto_in_a_child() if torch.cuda.is_available() else "cpu"
    device = _parse_device(name)
    if device.type != "cuda" or not torch.cuda.is_available():
        return choose_device(name).type
    count = torch.cuda.device_count()
    if (device.index or 0) >= count:
        raise UsageError(f"there is no device {name!r}: the last GPU here is cuda:{count - 1}")
    return device.type


def choose_device(name: str) -> "torch.device":
    """The device that `name` stands for, once a small computation has worked on it."""
    import torch

    if name == "auto":
        name = "cuda" if _cuda_works() else "cpu"
    elif fault := _fault(_parse_device(name)):
        raise UsageError(f"device {name!r} cannot be used {_explained(fault)}")
    # Other threads have no current GPU, so it is named.
    return torch.device("cuda", torch.cuda.current_device()) if name == "cuda" else torch.device(name)


def _parse_device(name: str) -> "torch.device":
    import torch

    try:
        return torch.device(name)
    except RuntimeError:
        raise UsageError(f"{name[:100]!r} is not a device: use --device auto, cpu, cuda, cuda:N or mps") from None


def _cuda_works() -> bool:
    """Whether "auto" is CUDA. It is never MPS, which has no float64, and some of whose pooling is silently wrong."""
    import torch

    if not torch.backends.cuda.is_built():  # type: ignore[no-untyped-call]
        return False
    fault = _fault(torch.device("cuda"))
    if fault and not any(words in fault for words in _NO_GPU):
        log.warning("using the CPU, since CUDA does not work %s", _explained(fault))
    return not fault


def _auto_in_a_child() -> str:
    """Ask a child, since only a computation tells whether a GPU works, and its context lasts as long as its process."""
    with Subprocess(_choose_auto, stderr=subprocess.DEVNULL) as child, suppress(ApexError):
        return str(child.result())
    return "cpu"


def _choose_auto(_: Parent) -> str:
    return choose_device("auto").type


def _fault(device: "torch.device") -> str | None:
    """Why a small computation fails there, if it does."""
    import torch

    try:
        ones = torch.ones(2, 2, dtype=torch.float32, device=device)
        (ones @ ones).sum().cpu()
    except Exception as error:  # Each backend has kinds of its own.
        return str(error).strip().partition("\n")[0].partition(". ")[0] or type(error).__name__
    return None


def _explained(fault: str) -> str:
    import torch

    other = "check its driver and your build of torch, or use --device cpu"
    remedy = next((remedy for words, remedy in _REMEDIES.items() if words in fault), other)
    return f"({fault}): {remedy.format(cuda=torch.version.cuda)}"


def choose_precision(name: str, device: "torch.device", *, is_convolutional: bool) -> "torch.dtype":
    """The dtype in which encoders compute. "auto" is bfloat16 for convolutions, where the hardware has it."""
    import torch

    if name == "auto":
        name = "bfloat16" if is_convolutional and _has_bfloat16(device) else "float32"
    return torch.bfloat16 if name == "bfloat16" else torch.float32


def _has_bfloat16(device: "torch.device") -> bool:
    """Whether its hardware computes in that, with no emulation."""
    import torch

    if device.type == "cuda":
        with torch.cuda.device(device):
            return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def choose_compiler(
    what: str,
    asked: bool | None,
    settings: Settings,
    device: "torch.device",
    scheduler: Scheduler,
    wait: Callable[[], bool],
) -> Compiler | None:
    """A compiler, if the process is to compile. `asked` is its `compile` setting. `what` and `wait` are passed on.

    Compiled code rounds differently. A serial run must repeat, so it never switches at a moment that chance decides.
    """
    suits_cpu = device.type == "cpu" and built_in_encoder(settings.network) not in _HEAVY_ENCODERS
    pays = find_agent(settings.agent.kind).compiles and (suits_cpu or device.type == "cuda")
    if asked or (asked is None and pays and not scheduler.is_inline):
        return Compiler(what, device, wait=wait if asked else None)
    return None


def set_up_cuda_training(*, repeatable: bool) -> None:
    """Has cuDNN time its algorithms and take the fastest, or else makes every kernel give the same result each time.

    Only a learner does this. An actor's batches can have any size, and each new size would be timed anew.
    """
    import torch

    if repeatable and not torch.are_deterministic_algorithms_enabled():
        # If a user's network has an operator that cannot repeat, torch names it, and training goes on.
        torch.set_deterministic_debug_mode("warn")
    torch.backends.cudnn.benchmark = not torch.are_deterministic_algorithms_enabled()


def set_up_torch(*, threads: int, seed: int, trains: bool = False) -> None:
    """Set this process's threads and seed, and the switches that make torch faster."""
    import torch

    torch.set_num_threads(threads)
    torch.manual_seed(seed)
    if torch.cuda.is_available() and torch.backends.cuda.matmul.fp32_precision == _NOT_CHOSEN:
        torch.set_float32_matmul_precision("high")  # This sets both of torch's switches, which must agree.
    # An optimizer's moments for dead units decay into denormals, which some CPUs are slow at.
    torch.set_flush_denormal(trains)
    if platform.libc_ver()[0] == "glibc":
        # Otherwise each large temporary tensor goes back to the kernel, and is faulted in again at the next step.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 512 << 20)


@contextmanager
def keeping_torch() -> Iterator[None]:
    """Undoes `set_up_torch` and `set_up_cuda_training`, for a run in its caller's process."""
    import torch

    threads = torch.get_num_threads()
    flushes_denormals = sys.float_info.min / 2 == 0
    benchmark = torch.backends.cudnn.benchmark
    determinism = torch.get_deterministic_debug_mode()
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()  # type: ignore[no-untyped-call]
    try:
        with torch.random.fork_rng(devices=list(gpus)), _keeping_matmul_precision():
            yield
    finally:
        torch.set_num_threads(threads)
        torch.set_flush_denormal(flushes_denormals)
        torch.backends.cudnn.benchmark = benchmark
        torch.set_deterministic_debug_mode(determinism)


@contextmanager
def _keeping_matmul_precision() -> Iterator[None]:
    import torch

    cuda, cpu = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    on_cuda, on_cpu = cuda.fp32_precision, cpu.fp32_precision
    try:
        yield
    finally:
        if on_cuda == _NOT_CHOSEN:  # A caller's choice is never changed.
            torch.set_float32_matmul_precision("highest")
            cuda.fp32_precision, cpu.fp32_precision = on_cuda, on_cpu
