"""A simulated CUDA device for a CPU build of torch. `install()` gives its process `cuda:0` and `cuda:1` for good.

Their tensors lie in the host's memory, and the CPU's kernels compute on them, so results can be compared with the CPU's
almost to the bit. Around those kernels, the device keeps CUDA's rules:

- An operator refuses tensors of different devices.
- Each wait of the host is counted. An asynchronous copy needs pinned memory, and reaches the host only with a wait.
- A capture computes nothing, and fails at a wait. A replay repeats its kernels at the same addresses, without Python.
- Recurrent layers keep their weights in one buffer, as with cuDNN.
- Kernels that would not repeat on a GPU are counted, and so are the shapes that cuDNN would time.
- Only `cuda:1` has bfloat16.

It is no GPU. It has no races between streams, no memory limit, no NCCL and no Triton, and says nothing about speed.
"""

import ctypes
import hashlib
import importlib.metadata
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

_SOURCE = Path(__file__).with_name("backend.cpp")


def install():
    """Call it before importing torch, which looks for CUDA only once."""
    assert "torch" not in sys.modules
    backend = ctypes.CDLL(_built_backend())

    from apex.jit import tracing
    from tests.support.simulated_cuda import api, kernels, recurrent, streams

    ctypes.c_void_p.in_dll(backend, "on_wait").value = ctypes.cast(streams.on_wait, ctypes.c_void_p).value
    kernels.register()
    recurrent.register()
    api.replace_torch_cuda()
    tracing._LIBRARIES.add("tests")  # The variables of these kernels count as torch's own, and not as a user's.


def _built_backend():
    """The library of backend.cpp. It is compiled once for each source and installation of torch."""
    home = Path(importlib.util.find_spec("torch").origin).parent
    identity = f"{_SOURCE.read_text()} {home} {importlib.metadata.version('torch')}"
    library = Path(sys.prefix, "test-cache", f"simulated-cuda-{hashlib.sha256(identity.encode()).hexdigest()[:16]}.so")
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        partial = library.with_suffix(f".{os.getpid()}")
        linking = [f"-L{home}/lib", f"-Wl,-rpath,{home}/lib", "-lc10", "-ltorch_cpu"]
        command = ["g++", "-std=c++20", "-shared", "-fPIC", f"-I{home}/include", _SOURCE, *linking, "-o", partial]
        subprocess.run(command, check=True)
        partial.replace(library)
    return library
