"""`apex policy export`: a checkpoint's policy as an ONNX file."""

import logging
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch

from apex.agents.deployed import Deployed
from apex.envs.registry import import_extra
from apex.errors import ApexError
from apex.experience.spaces import MASK, Part, Spaces
from apex.files import replace_file
from apex.replay.fields import Array
from apex.tools.load_policy import load_deployed

FORMAT = 1
_TOLERANCE = 1e-3


def export_policy(path: Path, checkpoint: str, file: Path) -> str:
    """Write the policy as ONNX, once onnxruntime agrees with it. Returns its inputs in words."""
    runtime, _, onnx = (import_extra(module, "onnx") for module in ("onnxruntime", "onnxscript", "onnx"))
    module, spaces = load_deployed(path, checkpoint, torch.device("cpu"))
    paths = {part.name: path or "observation" for path, part in spaces.inputs.items()}
    inputs = {paths.get(part.name, MASK): part for part in spaces.leaves}
    inputs |= {_free(name, inputs): Part(name, shape, "float32") for name, shape in module.memory.items()}
    outputs = [_free(name, inputs) for name in module.outputs]
    rng = np.random.default_rng(0)
    example, checks = ({name: _random(part, count, rng) for name, part in inputs.items()} for count in (2, 16))

    model = _traced(module, example, outputs)
    onnx.helper.set_model_props(model, {"apex_format": str(FORMAT)})
    content = model.SerializeToString()
    found = runtime.InferenceSession(content, providers=["CPUExecutionProvider"]).run(outputs, checks)
    if not _agree(found, [tensor.numpy() for tensor in module(*map(torch.from_numpy, checks.values()))], spaces):
        raise ApexError("onnxruntime does not give the policy's values and actions, so nothing was written")
    file.parent.mkdir(parents=True, exist_ok=True)
    replace_file(file, content)
    return ", ".join(f"{name} {part.dtype}{['batch', *part.shape]}".replace("'", "") for name, part in inputs.items())


def _free(name: str, taken: dict[str, Part]) -> str:
    return _free(f"{name}_", taken) if name in taken else name


def _traced(module: Deployed[Any], example: dict[str, Array], outputs: list[str]) -> Any:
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


def _agree(found: list[Array], wanted: list[Array], spaces: Spaces) -> bool:
    """Between Discrete actions of nearly equal value either choice will do, and the next state holds the choice."""
    if len(wanted) == 1:
        return _is_close(found[0], wanted[0]) if spaces.bounds else np.array_equal(found[0], wanted[0])
    values, is_same = wanted[1], found[0] == wanted[0]
    ours, theirs = (np.take_along_axis(values, each[0][:, None] - spaces.first_action, 1) for each in (found, wanted))
    states = (_is_close(one[is_same], other[is_same]) for one, other in zip(found[2:], wanted[2:], strict=True))
    return _is_close(found[1], values) and _is_close(ours, theirs, scale=2 * values) and all(states)


def _is_close(found: Array, wanted: Array, scale: Array | None = None) -> bool:
    size = np.abs(wanted if scale is None else scale).max(initial=1)
    return found.shape == wanted.shape and bool((np.abs(found - wanted) <= _TOLERANCE * size).all())


def _random(part: Part, count: int, rng: np.random.Generator) -> Array:
    if part.classes:
        firsts, counts = np.array(part.classes).T
        return np.reshape(firsts + rng.integers(counts, size=(count, len(counts))), (count, *part.shape))
    values = rng.random((count, *part.shape)) * (255 if part.dtype == "uint8" else 1)
    if part.name == MASK:
        values[:, 0] = 1
    return (values if part.dtype.startswith("float") else values.round()).astype(part.dtype)
