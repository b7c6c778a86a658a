"""Loads a compiled package as a function of tensors."""

import ctypes
import tempfile
import zipfile
from collections.abc import Callable
from itertools import repeat
from pathlib import Path

import torch
from torch import Tensor

Kernel = Callable[[list[Tensor]], list[Tensor]]

_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_capsule_of = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


def load_package(path: Path, device: torch.device, *, outputs: int) -> Kernel:
    """Raises if the file is damaged, before any of its code has run."""
    with zipfile.ZipFile(path) as package:
        if damaged := package.testzip():
            raise zipfile.BadZipFile(f"{damaged} has a wrong checksum")
        names = package.namelist()
        # That file lists the operators that the code can call only with the help of torch's loader.
        if device.type == "cpu" and not any(name.endswith("wrapper.json") for name in names):
            (library,) = (name for name in names if name.endswith(".so"))
            return _UnlockedKernel(package.read(library), outputs)
    # The public `aoti_load_package` would import the compiler, which takes seconds.
    index = -1 if device.index is None else device.index
    return torch._C._aoti.AOTIModelPackageLoader(str(path), "model", True, 1, index).run


class _UnlockedKernel:
    """Calls the code through AOTInductor's C interface, without the interpreter lock.

    torch's loader holds that lock, so sampling and renewing the lease would stand still during every update.
    """

    def __init__(self, code: bytes, outputs: int) -> None:
        with tempfile.NamedTemporaryFile(suffix=".so") as file:
            file.write(code)
            file.flush()
            library = ctypes.CDLL(file.name)
        self._run, self._model = library.AOTInductorModelContainerRunSingleThreaded, ctypes.c_void_p()
        pointer, size = ctypes.c_void_p, ctypes.c_size_t
        self._run.argtypes = [pointer, pointer, size, pointer, size, pointer, pointer]
        self._outputs = (ctypes.c_void_p * outputs)()
        if library.AOTInductorModelContainerCreateWithDevice(ctypes.byref(self._model), size(1), b"cpu", None):
            raise RuntimeError("the compiled code could not be set up")

    def __call__(self, inputs: list[Tensor]) -> list[Tensor]:
        handles = (ctypes.c_void_p * len(inputs))()
        handles[:] = list(map(_pointer_in, torch._C._aoti.unsafe_alloc_void_ptrs_from_tensors(inputs), repeat(None)))
        if self._run(self._model, handles, len(inputs), self._outputs, len(self._outputs), None, None):
            raise RuntimeError("the compiled code has failed")
        outputs = [_capsule_of(handle, None, None) for handle in self._outputs]
        return torch._C._aoti.alloc_tensors_by_stealing_from_void_ptrs(outputs)
