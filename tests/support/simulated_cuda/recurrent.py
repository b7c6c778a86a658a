"""LSTMs and GRUs of one layer for the simulated device. CUDA's fused kernels have no twin on the CPU."""

import torch
from torch import nn
from torch.nn.functional import linear

_library = torch.library.Library("aten", "IMPL")


def register():
    kernels = {"lstm_cell": _lstm_cell, "gru_cell": _gru_cell, "lstm.input": _lstm, "gru.input": _gru}
    for name, kernel in kernels.items():
        for key in ("AutogradCUDA", "CUDA"):
            _library.impl(name, kernel, key)
    nn.RNNBase.flatten_parameters = _flatten_parameters


def _flatten_parameters(layer):
    """Moves the weights into one buffer, as for cuDNN."""
    weights = list(layer.parameters())
    if weights[0].is_cuda:
        with torch.no_grad():
            buffer = torch.cat([weight.flatten() for weight in weights])
            for weight, part in zip(weights, buffer.split([weight.numel() for weight in weights]), strict=True):
                weight.set_(part.view_as(weight))


def _find_buffer(weights):
    """As torch does before each call of cuDNN. It would warn and copy the weights, where this raises."""
    buffer = weights[0].new_empty(0).set_(weights[0].untyped_storage())
    if len(buffer) < sum(weight.numel() for weight in weights):
        raise RuntimeError("the weights of the recurrent layer are not in one buffer")


def _lstm_cell(inputs, state, input_weight, hidden_weight, input_bias=None, hidden_bias=None):
    hidden, cell = state
    gates = linear(inputs, input_weight, input_bias) + linear(hidden, hidden_weight, hidden_bias)
    input_gate, forget_gate, candidate, output_gate = gates.chunk(4, 1)
    cell = torch.sigmoid(forget_gate) * cell + torch.sigmoid(input_gate) * torch.tanh(candidate)
    return torch.sigmoid(output_gate) * torch.tanh(cell), cell


def _gru_cell(inputs, hidden, input_weight, hidden_weight, input_bias=None, hidden_bias=None):
    from_input = linear(inputs, input_weight, input_bias).chunk(3, 1)
    from_hidden = linear(hidden, hidden_weight, hidden_bias).chunk(3, 1)
    reset_gate = torch.sigmoid(from_input[0] + from_hidden[0])
    update_gate = torch.sigmoid(from_input[1] + from_hidden[1])
    return torch.lerp(torch.tanh(from_input[2] + reset_gate * from_hidden[2]), hidden, update_gate)


def _lstm(inputs, state, weights, has_biases, layers, dropout, train, bidirectional, batch_first):
    assert layers == 1 and batch_first and not bidirectional
    _find_buffer(weights)
    hidden, cell = state[0][0], state[1][0]
    outputs = []
    for step in inputs.unbind(1):
        hidden, cell = _lstm_cell(step, (hidden, cell), *weights)
        outputs.append(hidden)
    return torch.stack(outputs, 1), hidden[None], cell[None]


def _gru(inputs, state, weights, has_biases, layers, dropout, train, bidirectional, batch_first):
    assert layers == 1 and batch_first and not bidirectional
    _find_buffer(weights)
    hidden = state[0]
    outputs = []
    for step in inputs.unbind(1):
        hidden = _gru_cell(step, hidden, *weights)
        outputs.append(hidden)
    return torch.stack(outputs, 1), hidden[None]
