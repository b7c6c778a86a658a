"""What the ranks of a learner exchange, through torch.distributed."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, distributed

from apex.errors import ApexError


@contextmanager
def _collective() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0]
        raise ApexError(f"another rank of the learner has failed, or cannot be reached ({cause})") from None


def has_ranks() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def average(tensors: list[Tensor]) -> None:
    """In place, over all ranks, in one exchange. It does nothing in a learner of one process."""
    if tensors and has_ranks():
        flat = torch.cat([tensor.reshape(-1) for tensor in tensors])
        with _collective():
            distributed.all_reduce(flat)
        parts = torch.split(flat.div_(distributed.get_world_size()), [tensor.numel() for tensor in tensors])
        torch._foreach_copy_(tensors, [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)])


def lowest(*values: float) -> list[float]:
    """On the CPU, so that it waits for no GPU."""
    packed = torch.tensor(values, dtype=torch.float64)
    with _collective():
        distributed.all_reduce(packed, distributed.ReduceOp.MIN)
    return packed.tolist()


def broadcast(message: bytes, group: distributed.ProcessGroup) -> bytes:
    """The message of rank 0. torch's own function for objects would pickle."""
    size = torch.tensor(len(message))
    with _collective():
        distributed.broadcast(size, 0, group)
        if not size:
            return b""
        content = bytearray(message.ljust(int(size)))
        distributed.broadcast(torch.frombuffer(content, dtype=torch.uint8), 0, group)
    return bytes(content)


def copy_from_first(tensors: list[Tensor]) -> None:
    """In place, from rank 0. It does nothing in a learner of one process."""
    if has_ranks():
        with _collective():
            for tensor in tensors:
                distributed.broadcast(tensor, 0)
