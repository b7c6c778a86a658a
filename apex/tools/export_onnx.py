"""`apex policy export`: a checkpoint's policy as an ONNX file."""

import logging
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from apex.agents.export import ExportedPolicy
from apex.core.actions import nested
from apex.core.arrays import Array
from apex.core.files import Output
from apex.core.lazy import import_extra
from apex.core.spaces import MASK, ArraySpec, EnvironmentSpec
from apex.errors import ApexError, UsageError
from apex.tools.load_policy import load_exported

FORMAT = 1
_TOLERANCE = 1e-3
_MARK = rb"\x0a\x0bapex_format\x12"
"""The key of an export's last metadata, as protobuf writes it."""


def export_policy(
    path: Path, checkpoint: str | None, file: Path, *, as_trained: bool = False, overwrite: bool = False
) -> str:
    """Write the policy as ONNX, once onnxruntime agrees with it. Returns its inputs in words.

    A graph cannot refuse a wrong environment, so `as_trained` must say that its user will provide the right one.
    """
    output = Output(file, _MARK, overwrite)
    output.check()
    runtime, _, onnx = (import_extra(module, "onnx") for module in ("onnxruntime", "onnxscript", "onnx"))
    loaded = load_exported(path, checkpoint, torch.device("cpu"))
    differences = loaded.hidden_differences
    if differences and not as_trained:
        raise UsageError(
            f"this policy was trained {differences}, which an ONNX file does not do for it, so it would play the "
            "plain environment wrongly. Add --as-trained if your program does the same, as the environment from "
            "apex.load_policy(...).make_env() does"
        )
    spaces = loaded.spaces
    inputs = _inputs(loaded.module, spaces)
    exported = _WithOwnActions(loaded.module, spaces)
    outputs = [_unique(name, inputs) for name in exported.outputs]
    rng = np.random.default_rng(0)
    example = {name: _random_input(part, 2, rng, spaces) for name, part in inputs.items()}
    checks = {name: _random_input(part, 16, rng, spaces) for name, part in inputs.items()}

    model = _traced(exported, example, outputs)
    notes = {"apex_trained": differences} if differences else {}
    onnx.helper.set_model_props(model, notes | {"apex_format": str(FORMAT)})
    content = model.SerializeToString()
    found = runtime.InferenceSession(content, providers=["CPUExecutionProvider"]).run(outputs, checks)
    wanted = [tensor.numpy() for tensor in loaded.module(*map(torch.from_numpy, checks.values()))]
    if not _agree(exported.as_agents_actions(found), wanted, spaces):
        raise ApexError("onnxruntime does not give the policy's values and actions, so nothing was written")
    with output.open() as opened:
        opened.write(content)
    return ", ".join(f"{name} {part.dtype}{['batch', *part.shape]}".replace("'", "") for name, part in inputs.items())


class _WithOwnActions(torch.nn.Module):
    """Gives the action as the environment takes it, with an output for each part of a Dict or Tuple."""

    def __init__(self, module: ExportedPolicy, spaces: EnvironmentSpec) -> None:
        super().__init__()
        self.module = module
        self._spaces = spaces
        self.outputs = [*([part.name for part in spaces.action_parts] or ["action"]), *module.outputs[1:]]
        self.eval()

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        actions, *others = self.module(*inputs)
        parts = self._spaces.action_parts
        if not parts:
            return actions if self._spaces.bounds else actions + self._spaces.first_action, *others
        own = []
        for part, piece in zip(parts, actions.split([part.size for part in parts], 1), strict=True):
            values = piece.long() + torch.tensor(part.starts) if part.starts else piece
            own.append(values.reshape(-1, *part.shape))
        return *own, *others

    def as_agents_actions(self, outputs: list[Array]) -> list[Array]:
        """Turn its outputs back into those of the `ExportedPolicy`."""
        parts = self._spaces.action_parts
        count = len(parts) or 1
        rows = (nested(parts, row) if parts else row[0] for row in zip(*outputs[:count], strict=True))
        return [np.array([self._spaces.flattened(row) for row in rows]), *outputs[count:]]


def _inputs(module: ExportedPolicy, spaces: EnvironmentSpec) -> dict[str, ArraySpec]:
    """The file's inputs by their names, in the order in which the module takes them."""
    paths = {part.name: path or "observation" for path, part in spaces.inputs.items()}
    inputs = {paths.get(part.name, MASK): part for part in spaces.leaves}
    for name, shape in module.memory.items():
        inputs[_unique(name, inputs)] = ArraySpec(name, shape, "float32")
    return inputs


def _unique(name: str, taken: dict[str, ArraySpec]) -> str:
    """The name, with underscores added until it is not taken."""
    return _unique(f"{name}_", taken) if name in taken else name


def _traced(module: torch.nn.Module, example: dict[str, Array], outputs: list[str]) -> Any:
    """The module as an ONNX model that takes any size of batch."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                module,
                tuple(map(torch.from_numpy, example.values())),
                input_names=list(example),
                output_names=outputs,
                dynamic_shapes=(tuple({0: torch.export.Dim.DYNAMIC} for _ in example),),
                verbose=False,
            )
    except Exception as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ApexError(f"torch cannot export this network to ONNX: {cause}") from error
    assert program
    model = program.model_proto
    for node in model.graph.node:  # They would tell the paths of this machine.
        node.ClearField("metadata_props")
    return model


def _agree(found: list[Array], wanted: list[Array], spaces: EnvironmentSpec) -> bool:
    """Whether onnxruntime has `found` the actions, values and next states that torch gives.

    Between Discrete actions of nearly equal value either choice will do. The next state holds the choice, so it is
    compared only where both chose the same.
    """
    if len(wanted) == 1:
        return _is_close(found[0], wanted[0]) if spaces.bounds else np.array_equal(found[0], wanted[0])
    found_actions, found_values, *found_states = found
    actions, values, *states = wanted
    found_columns = found_actions.reshape(len(actions), -1) + spaces.branches.offsets
    columns = actions.reshape(len(actions), -1) + spaces.branches.offsets
    is_same = (found_columns == columns).all(axis=1)
    return (
        _is_close(found_values, values)
        and _is_close(np.take_along_axis(values, found_columns, 1), np.take_along_axis(values, columns, 1), 2 * values)
        and all(_is_close(one[is_same], other[is_same]) for one, other in zip(found_states, states, strict=True))
    )


def _is_close(found: Array, wanted: Array, scale: Array | None = None) -> bool:
    size = np.abs(wanted if scale is None else scale).max(initial=1)
    return found.shape == wanted.shape and bool((np.abs(found - wanted) <= _TOLERANCE * size).all())


def _random_input(part: ArraySpec, count: int, rng: np.random.Generator, spaces: EnvironmentSpec) -> Array:
    """A batch of valid values for one input. A mask allows at least the first choice of each branch."""
    if part.classes:
        firsts, counts = np.array(part.classes).T
        return np.reshape(firsts + rng.integers(counts, size=(count, len(counts))), (count, *part.shape))
    values = rng.random((count, *part.shape)) * (255 if part.dtype == "uint8" else 1)
    if spaces.mask and part.name == MASK:
        values[:, spaces.branches.offsets] = 1
    return (values if part.dtype.startswith("float") else values.round()).astype(part.dtype)
