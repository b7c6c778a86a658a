"""The functions of `torch.cuda` that apex calls, for the simulated device. Any other raises, as in any CPU build."""

from contextlib import contextmanager

import torch
from torch import accelerator

from tests.support.simulated_cuda import streams
from tests.support.simulated_cuda.kernels import Graph


def replace_torch_cuda():
    replacements = {
        "_lazy_init": lambda: None,
        "is_available": lambda: True,
        "device_count": lambda: 2,
        "get_device_name": lambda device=None: "a simulated device",
        "is_bf16_supported": lambda including_emulation=True: including_emulation or _current_device() == 1,
        "current_device": _current_device,
        "set_device": accelerator.set_device_index,
        "device": lambda device: accelerator.device_index(torch.device(device).index),
        "Stream": lambda: torch.Stream("cuda"),
        "stream": _using,
        "current_stream": accelerator.current_stream,
        "default_stream": _default_stream,
        "CUDAGraph": Graph,
        "graph": _capture,
    }
    for name, replacement in replacements.items():
        setattr(torch.cuda, name, replacement)
    torch.backends.cuda.is_built = lambda: True
    torch.Tensor.__deepcopy__ = _deep_copy


def _current_device():
    return accelerator.current_device_index()


def _default_stream(device):
    return torch.Stream(stream_id=0, device_index=device.index, device_type=accelerator.current_stream().device_type)


@contextmanager
def _using(stream):
    previous = accelerator.current_stream(stream.device)
    with accelerator.device_index(stream.device_index):
        accelerator.set_stream(stream)
        try:
            yield
        finally:
            accelerator.set_stream(previous)


@contextmanager
def _capture(graph, *, stream, capture_error_mode):
    """As `torch.cuda.graph`, it stays on the capture's stream if the capture has become invalid."""
    previous = accelerator.current_stream(stream.device)
    streams.wait("the start of a capture", streams.current(stream.device))
    accelerator.set_stream(stream)
    key = streams.current(stream.device)
    streams.capturing[key] = graph
    try:
        yield
    finally:
        del streams.capturing[key]
        if graph.is_invalid:
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")
        accelerator.set_stream(previous)
    streams.activity.captures += 1


def _deep_copy(tensor, memo, on_cpu=torch.Tensor.__deepcopy__):
    """torch would copy the storage, which a CPU build cannot make on CUDA."""
    return tensor.detach().clone().requires_grad_(tensor.requires_grad) if tensor.is_cuda else on_cpu(tensor, memo)
