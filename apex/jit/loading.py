"""Loads a package of compiled code, as a function of tensors."""

import ctypes
import tempfile
import weakref
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_capsule_of = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


class UnlockedGraph:
    """Calls code for the CPU through `scan.cpp`, without the interpreter lock.

    torch's loader holds that lock, so sampling and renewing the lease would stand still during every update.
    """

    def __init__(self, code: bytes, outputs: int) -> None:
        with tempfile.NamedTemporaryFile(suffix=".so") as file:
            file.write(code)
            file.flush()
            library = ctypes.CDLL(file.name)
        self._to_capsules = torch._C._aoti.unsafe_alloc_void_ptrs_from_tensors
        self._to_tensors = torch._C._aoti.alloc_tensors_by_stealing_from_void_ptrs
        self._outputs = outputs
        self._state = self._handles([])
        self._model = ctypes.c_void_p()
        self._scan = library.apex_scan
        pointer, size = ctypes.c_void_p, ctypes.c_size_t
        self._scan.argtypes = [pointer, size, pointer, size, pointer, size, pointer, size]
        self._scan.restype = size
        if library.AOTInductorModelContainerCreateWithDevice(ctypes.byref(self._model), size(1), b"cpu", None):
            raise RuntimeError("the compiled code could not be set up")

    def bind(self, state: list[Tensor]) -> None:
        """Give it the inputs that follow the arguments. Handing them over at each call would cost 1 µs for each."""
        self._state = self._handles(state)
        capsules = [_capsule_of(handle, None, None) for handle in self._state]
        weakref.finalize(self, self._to_tensors, capsules).atexit = False  # It could still be called after that.

    def __call__(self, *arguments: Tensor) -> Sequence[Tensor]:
        runs = self.scan(arguments, 1)
        if not runs:
            raise RuntimeError("the compiled code has failed")
        return runs[0]

    def scan(self, arguments: Sequence[Tensor], rows: int) -> list[Sequence[Tensor]]:
        """The outputs for each of the arguments' rows in turn, up to the first on which the code fails."""
        width = self._outputs
        inputs = self._handles([*map(contiguous, arguments)])
        outputs = (ctypes.c_void_p * (rows * width))()
        done = self._scan(self._model, rows, inputs, len(inputs), self._state, len(self._state), outputs, width)
        tensors = self._to_tensors([_capsule_of(handle, None, None) for handle in outputs[: done * width]])
        return [tensors[row * width : (row + 1) * width] for row in range(done)]

    def _handles(self, tensors: list[Tensor]) -> "ctypes.Array[ctypes.c_void_p]":
        capsules = self._to_capsules(tensors)
        return (ctypes.c_void_p * len(tensors))(*[_pointer_in(capsule, None) for capsule in capsules])


CompiledGraph = UnlockedGraph | Callable[[list[Tensor]], list[Tensor]]
"""The latter takes the arguments and the state in one list."""


def load_package(path: Path, device: torch.device, *, outputs: int) -> CompiledGraph:
    """A damaged file raises before any of its code has run."""
    with zipfile.ZipFile(path) as package:
        if damaged := package.testzip():
            raise zipfile.BadZipFile(f"{damaged} has a wrong checksum")
        names = package.namelist()
        # That file lists the operators that the code can call only with the help of torch's loader.
        if device.type == "cpu" and not any(name.endswith("wrapper.json") for name in names):
            (library,) = (name for name in names if name.endswith(".so"))
            return UnlockedGraph(package.read(library), outputs)
    # The public `aoti_load_package` would import the compiler, which takes seconds.
    index = -1 if device.index is None else device.index
    return torch._C._aoti.AOTIModelPackageLoader(str(path), "model", True, 1, index).run


def contiguous(tensor: Tensor) -> Tensor:
    """As `Tensor.contiguous`, which would give the interpreter lock away even with nothing to do."""
    return tensor if tensor.is_contiguous() else tensor.contiguous()
