"""What the ranks of a learner exchange, through torch.distributed."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
from torch import Tensor, distributed

from apex.errors import ApexError
from apex.jit import foreach


@contextmanager
def _collective() -> Iterator[None]:
    """Turn the failure of an exchange into an `ApexError`."""
    try:
        yield
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0]
        raise ApexError(f"another rank of the learner has failed, or cannot be reached ({cause})") from None


def join_ranks(*, on_gpus: bool, timeout: timedelta) -> None:
    """Joins the ranks that torchrun has started.

    By default, NCCL's errors abort the process from another thread, while the GPU goes on with half-exchanged
    gradients. With this variable, `wait()` raises them before the weights are touched, so that these can be saved.
    It has no effect on a call without `async_op`.
    """
    os.environ["TORCH_NCCL_BLOCKING_WAIT"] = "1"
    distributed.init_process_group("cpu:gloo,cuda:nccl" if on_gpus else "gloo", timeout=timeout)


def has_ranks() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def average(tensors: list[Tensor]) -> None:
    """Average the tensors over all ranks, in place and in one exchange. It does nothing with a single rank."""
    if tensors and has_ranks():
        flat = torch.cat([tensor.reshape(-1) for tensor in tensors])
        _meet(flat.device)
        with _collective():
            distributed.all_reduce(flat, async_op=True).wait()
        parts = torch.split(flat.div_(distributed.get_world_size()), [tensor.numel() for tensor in tensors])
        foreach("copy_", tensors, [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)])


def lowest(*values: float) -> list[float]:
    """The minimum of each value over all ranks. It runs on the CPU, so it waits for no GPU."""
    packed = torch.tensor(values, dtype=torch.float64)
    with _collective():
        distributed.all_reduce(packed, distributed.ReduceOp.MIN)
    return packed.tolist()


def broadcast(message: bytes, group: distributed.ProcessGroup) -> bytes:
    """Return the message of rank 0 on every rank. torch's own function for objects would pickle."""
    size = torch.tensor(len(message))
    with _collective():
        distributed.broadcast(size, 0, group)
        if not size:
            return b""
        content = bytearray(message.ljust(int(size)))
        distributed.broadcast(torch.frombuffer(content, dtype=torch.uint8), 0, group)
    return bytes(content)


def copy_from_first(tensors: list[Tensor]) -> None:
    """Overwrite the tensors with those of rank 0. It does nothing with a single rank."""
    if tensors and has_ranks():
        _meet(tensors[0].device)
        with _collective():
            for tensor in tensors:
                distributed.broadcast(tensor, 0, async_op=True).wait()


def _meet(device: torch.device) -> None:
    """Returns once every rank is ready to exchange tensors on its GPU.

    NCCL may wait for a dead rank until its timeout, whereas Gloo, on the CPU, notices one at once.
    """
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
        lowest(0)
