"""Runs a function of tensors as one graph: traces it, compiles the trace in a child process, and caches the code.

This package is the only user of torch's private API. Other packages call this module, which imports that API only
when it is needed, and falls back on eager code if a version of torch has changed it.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from apex.jit.cache import NOT_COMPILED

if TYPE_CHECKING:
    import torch

    from apex.jit.backend import Backend

log = logging.getLogger(__name__)

TensorFunction = Callable[..., Sequence["torch.Tensor"]]


class Compiler:
    """Compiles one process's functions for `device`. `what` names them in the log. Close it to stop compiling.

    Without `wait`, they run eagerly while they are compiled in the background. With it, a call waits for its code
    for as long as `wait()` returns true.
    """

    def __init__(self, what: str, device: "torch.device", *, wait: Callable[[], bool] | None = None) -> None:
        self.wait = wait
        self._what = what
        self._device = device

    def jit(self, function: TensorFunction, owners: Sequence[object], *, follow_up: str = "") -> TensorFunction:
        """Returns a function with the same effects, which switches to compiled code once that is ready.

        `owners` are the objects whose attributes `function` might change. If it does, it stays eager.
        A lesser function, which is given once the main one has its code, has the name `follow_up` in the log.
        """
        if self.backend is None:
            return function
        from apex.jit.function import CompiledFunction

        return CompiledFunction(function, self.backend.following(follow_up) if follow_up else self.backend, owners)

    @cached_property
    def backend(self) -> "Backend | None":
        """None, after one warning, if it does not work with this version of torch."""
        try:
            from apex.jit import backend, function, tracing  # noqa: F401

            tracing.self_test()
            return backend.Backend(self._what, self._device, wait=self.wait)
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            message = "%s %s, which is slower: apex's compiler does not work with this version of torch (%s)"
            log.warning(message, self._what, NOT_COMPILED, cause)
            return None

    def close(self) -> None:
        if backend := vars(self).get("backend"):
            backend.close()


def scan(function: TensorFunction, columns: Sequence["torch.Tensor"]) -> Iterator[Sequence["torch.Tensor"]]:
    """Calls a function on each row of the columns in turn, as tensors of [1, ...], and yields each call's outputs.

    Code that was compiled for the CPU takes all the rows before the first is yielded, without the interpreter lock.
    """
    rows = len(columns[0])
    outputs = function.scan_at_once(columns) if hasattr(function, "scan_at_once") else []
    yield from outputs
    if len(outputs) < rows:
        parts = [[column] if rows == 1 else column.split_with_sizes([1] * rows) for column in columns]
        for row in list(zip(*parts, strict=True))[len(outputs) :]:
            yield function(*row)


def is_compiled(function: TensorFunction) -> bool:
    """Whether calls of what `Compiler.jit` has returned now run compiled code."""
    return getattr(function, "is_compiled", False)


def is_replayed(function: TensorFunction) -> bool:
    """Whether calls of what `Compiler.jit` has returned are now replays of a CUDA graph."""
    return getattr(function, "is_replayed", False)


def foreach(method: str, tensors: Sequence["torch.Tensor"], *arguments: Any, **keywords: Any) -> list["torch.Tensor"]:
    """Calls a method such as `"lerp_"` on each tensor, in one kernel where torch has one.

    An argument that is a list or a tuple has an entry for each tensor.
    """
    import torch

    fused = getattr(torch, f"_foreach_{method}", None)
    if fused is not None:
        return list(fused(tensors, *arguments, **keywords) or tensors)
    columns = [each if isinstance(each, list | tuple) else [each] * len(tensors) for each in arguments]
    return [getattr(tensor, method)(*own, **keywords) for tensor, *own in zip(tensors, *columns, strict=True)]
