"""A serial `apex.train` runs in its caller's process, and gives that back as it was."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def keeping_torch() -> Iterator[None]:
    """Undoes `set_up_torch`."""
    import torch

    threads, precision = torch.get_num_threads(), torch.get_float32_matmul_precision()
    benchmark, flushes_denormals = torch.backends.cudnn.benchmark, sys.float_info.min / 2 == 0
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()  # type: ignore[no-untyped-call]
    try:
        with torch.random.fork_rng(devices=list(gpus)):
            yield
    finally:
        torch.set_num_threads(threads)
        torch.set_float32_matmul_precision(precision)
        torch.backends.cudnn.benchmark = benchmark
        torch.set_flush_denormal(flushes_denormals)
