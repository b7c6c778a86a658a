"""Runs an operator for the simulated device: at once with the CPU's kernel, or later as part of a graph."""

from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from tests.support.simulated_cuda import streams

aten = torch.ops.aten

_TAKE_INDICES_FROM_THE_HOST = {"index", "_index_put_impl_"}
_READ_ON_THE_HOST = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2", "bincount"}

# These two follow the documentation of `torch.use_deterministic_algorithms`.
_REPEATABLE_IF_ASKED = {"convolution", "convolution_backward", "scatter_add", "scatter_add_", "index_add", "index_add_"}
_NEVER_REPEATABLE = {
    "_adaptive_avg_pool2d_backward",
    "adaptive_max_pool2d_backward",
    "cumsum",
    "grid_sampler_2d_backward",
    "histc",
    "median",
    "nll_loss_forward",
    "put_",
    "reflection_pad2d_backward",
    "upsample_bilinear2d_backward",
}

_libraries = []


def register():
    everything, named = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    _libraries.extend([everything, named])  # A library's kernels last only as long as it does.
    everything.fallback(_operator, "CUDA")
    # The fallback never sees the rest, which torch would build from other operators.
    for operator in (aten.convolution.default, aten.convolution_backward.default):
        named.impl(operator, partial(_convolution, operator), "CUDA")
    named.impl(aten.native_layer_norm.default, partial(_operator, aten.native_layer_norm.default), "CUDA")
    named.impl(aten.copy_.default, _copy, "CUDA")
    named.impl(aten.record_stream.default, lambda tensor, stream: None, "CUDA")


class Graph:
    """`torch.cuda.CUDAGraph`."""

    def __init__(self):
        self.is_invalid = False
        self._kernels = []
        self._memory = []

    def add(self, operator, arguments, results):
        """Keeps the addresses of the device's tensors, and the present values of the host's scalars."""
        self._memory += [tensor.untyped_storage() for tensor in _tensors((arguments, results))]
        frozen = _each_tensor(lambda each: _on_host(each) if each.is_cuda or each.ndim else each.clone(), arguments)
        self._kernels.append((operator, frozen, [_on_host(tensor) for tensor in _tensors(results)]))

    def replay(self):
        streams.activity.replays += 1
        with _below_torch():
            for operator, (args, kwargs), outputs in self._kernels:
                for output, values in zip(outputs, _tensors(operator(*args, **kwargs)), strict=True):
                    output.copy_(values)


def _operator(operator, *args, **kwargs):
    with _below_torch():
        name = operator.overloadpacket.__name__
        stream = _stream_for(name, _tensors((args, kwargs)))
        if name in _READ_ON_THE_HOST:
            streams.wait(name, stream)
        _note_chance(name, args)
        if not torch._C._should_allow_numbers_as_tensors(name):
            args = tuple(map(_as_declared, args, operator._schema.arguments))
        return _launch(operator, (args, kwargs), stream)


def _convolution(operator, *args):
    """It rounds as the CPU usually does, even while apex's recorder has turned the CPU's oneDNN off."""
    was_enabled, torch.backends.mkldnn.enabled = torch.backends.mkldnn.enabled, True
    try:
        return _operator(operator, *args)
    finally:
        torch.backends.mkldnn.enabled = was_enabled


def _as_declared(value, argument):
    """torch hands a tensor that was made of a Python number over as that number, but may not take it back."""
    if isinstance(argument.type, torch.TensorType) and isinstance(value, int | float):
        return torch.tensor(value, dtype=type(value))
    return value


def _stream_for(name, tensors):
    """Refuses tensors of several devices. A scalar may be on the host."""
    device = next(tensor.device for tensor in tensors if tensor.is_cuda)
    stream = streams.current(device)
    others = {tensor.device for tensor in tensors if tensor.is_cuda or tensor.ndim} - {device}
    if others == {torch.device("cpu")} and name in _TAKE_INDICES_FROM_THE_HOST and tensors[0].is_cuda:
        streams.wait("copy to the device", stream)
    elif others:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got {device} and {others.pop()}")
    return stream


def _note_chance(name, args):
    if name in _NEVER_REPEATABLE or (name in _REPEATABLE_IF_ASKED and not torch.are_deterministic_algorithms_enabled()):
        streams.activity.unrepeatable.add(name)
    if name == "convolution" and torch.backends.cudnn.benchmark:
        streams.activity.tuned.add(tuple(args[0].shape))


def _copy(destination, source, non_blocking=False):
    with _below_torch():
        if not isinstance(source, Tensor):  # See `_as_declared`.
            return destination.fill_(source)
        stream = streams.current((destination if destination.is_cuda else source).device)
        if source.is_cpu and not (non_blocking and source.is_pinned()):
            streams.wait("copy to the device", stream)
        if destination.is_cuda:
            return _launch(aten.copy_.default, ((destination, source), {}), stream)
        streams.activity.launches += 1
        streams.undelivered[stream].append((destination, _on_host(source).clone()))
        if non_blocking and destination.is_pinned():
            return destination.zero_()
        streams.wait("copy to the host", stream)
        return destination


def _launch(operator, arguments, stream):
    device = torch.device("cuda", stream[0])
    if (graph := streams.capturing.get(stream)) is None:
        streams.activity.launches += 1
        return _call(operator, arguments, device, _on_host)
    results = _call(operator, arguments, device, _without_values) if operator._schema.returns else None
    graph.add(operator, arguments, results)
    return results


def _call(operator, arguments, device, stand_in_for):
    """Calls the operator on stand-ins for its tensors, and gives its results as the device's."""
    pairs = {}

    def replaced(tensor):
        stand_in = stand_in_for(tensor)
        pairs[id(stand_in)] = stand_in, tensor
        return stand_in

    def brought_back(result):
        if id(result) in pairs:
            return pairs[id(result)][1]
        return _filled(torch.empty_like(result, device=device), result)

    args, kwargs = _each_tensor(replaced, arguments)
    results = operator(*args, **kwargs)
    for stand_in, tensor in pairs.values():
        if stand_in.shape != tensor.shape:  # An empty `out` has been given its size.
            _filled(tensor.resize_(stand_in.shape), stand_in)
    return _each_tensor(brought_back, results)


def _filled(tensor, source):
    if not source.is_meta:
        _on_host(tensor).copy_(source)
    return tensor


def _on_host(tensor):
    """A CPU tensor at the same address. It does not keep that memory alive."""
    if tensor.is_cpu:
        return tensor
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype)
    storage = tensor.untyped_storage()
    memory = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), torch.device("cpu"), storage.nbytes())
    return torch.empty(0, dtype=tensor.dtype).set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


def _without_values(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


@contextmanager
def _below_torch():
    """What a kernel does is seen neither by autograd, nor by a mode such as apex's recorder."""
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
    ):
        yield


def _each_tensor(function, value):
    """As `tree_map_only` of torch, which would take most of a kernel's time."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        return type(value)(_each_tensor(function, each) for each in value)
    if isinstance(value, dict):
        return {key: _each_tensor(function, each) for key, each in value.items()}
    return value


def _tensors(value):
    found = []
    _each_tensor(found.append, value)
    return found
