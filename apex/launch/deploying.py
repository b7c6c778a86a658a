"""A checkpoint's policy outside a run: as an object, or as an ONNX file."""

import logging
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from apex.agents.deployed import Greedy
from apex.agents.protocols import WEIGHTS_PREFIX, with_prefix
from apex.agents.q_agent import QAgent
from apex.config.settings import Settings
from apex.envs.observer import observe
from apex.envs.registry import import_extra
from apex.experience.spaces import MASK, Part, Spaces
from apex.launch.machine import choose_device
from apex.replay.fields import Array
from apex.run.checkpoints import load_checkpoint
from apex.store.errors import ApexError
from apex.store.files import replace_file

ONNX_FORMAT = 1


class TrainedPolicy:
    """Plays one environment greedily. It stacks frames itself, so call `reset` when an episode begins."""

    def __init__(self, module: Greedy, spaces: Spaces, device: torch.device) -> None:
        self._module = module
        self._spaces = spaces
        self._device = device
        self._previous: Array | None = None

    def reset(self) -> None:
        self._previous = None

    def act(self, observation: Any, info: Mapping[str, Any] | None = None) -> int:
        """Take what the environment returned, after its wrappers. `info` is needed if it holds the action mask."""
        self._previous = seen = observe(self._spaces, observation, info or {}, self._previous).copy()
        parts = [torch.from_numpy(part.of(seen)[None].copy()).to(self._device) for part in self._spaces.leaves]
        with torch.inference_mode():
            return int(self._module(*parts)[0])


def load_policy(path: str | os.PathLike[str], *, checkpoint: str | int = "last", device: str = "cpu") -> TrainedPolicy:
    """`path` is a run's folder, with `checkpoint` "last", "best" or a step; or a checkpoint's file.

    It needs no environment and no server. An encoder of your own must be registered first.
    """
    place = choose_device(device)
    return TrainedPolicy(*_load(Path(path), str(checkpoint), place), place)


def export_policy(path: Path, checkpoint: str, file: Path) -> str:
    """Write the policy as ONNX, once onnxruntime agrees with it. Returns its inputs in words."""
    runtime, _, onnx = (import_extra(module, "onnx") for module in ("onnxruntime", "onnxscript", "onnx"))
    module, spaces = _load(path, checkpoint, torch.device("cpu"))
    paths = {part.name: path or "observation" for path, part in spaces.inputs.items()}
    names = [paths.get(part.name, MASK) for part in spaces.leaves]
    outputs = [f"{name}_" if name in names else name for name in ("action", "values")]
    rng = np.random.default_rng(0)
    example, checks = ([_random(part, count, rng) for part in spaces.leaves] for count in (2, 16))
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                module,
                tuple(map(torch.from_numpy, example)),
                input_names=names,
                output_names=outputs,
                dynamic_shapes=(tuple({0: torch.export.Dim.DYNAMIC} for _ in names),),
                verbose=False,
            )
    except Exception as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ApexError(f"torch cannot export this network to ONNX: {cause}") from error
    assert program
    model = program.model_proto
    for node in model.graph.node:  # They would tell the paths of this machine.
        node.ClearField("metadata_props")
    onnx.helper.set_model_props(model, {"apex_format": str(ONNX_FORMAT)})
    content = model.SerializeToString()

    session = runtime.InferenceSession(content, providers=["CPUExecutionProvider"])
    actions, values = session.run(outputs, dict(zip(names, checks, strict=True)))
    wanted_actions, wanted = (tensor.numpy() for tensor in module(*map(torch.from_numpy, checks)))
    chosen = [np.take_along_axis(wanted, each[:, None] - spaces.first_action, 1) for each in (actions, wanted_actions)]
    tolerance = 1e-3 * max(1, np.abs(wanted).max())
    if not (np.abs(values - wanted).max() <= tolerance and np.abs(chosen[0] - chosen[1]).max() <= 2 * tolerance):
        raise ApexError("onnxruntime does not give the policy's values and actions, so nothing was written")
    file.parent.mkdir(parents=True, exist_ok=True)
    replace_file(file, content)
    return ", ".join(
        f"{name} {part.dtype}{['batch', *part.shape]}".replace("'", "")
        for name, part in zip(names, spaces.leaves, strict=True)
    )


def _load(path: Path, name: str, device: torch.device) -> tuple[Greedy, Spaces]:
    checkpoint = load_checkpoint(path, name)
    settings = Settings.from_sections(checkpoint.manifest.settings)
    spaces = Spaces.from_dict(checkpoint.manifest.spaces)
    agent = QAgent(spaces, settings.agent, settings.network, device)
    with torch.random.fork_rng(devices=[]):  # Building draws first weights, which must not disturb the caller's draws.
        return agent.deployed(with_prefix(checkpoint.tensors, WEIGHTS_PREFIX)), spaces


def _random(part: Part, count: int, rng: np.random.Generator) -> Array:
    if part.classes:
        firsts, counts = np.array(part.classes).T
        return np.reshape(firsts + rng.integers(counts, size=(count, len(counts))), (count, *part.shape))
    values = rng.random((count, *part.shape)) * (255 if part.dtype == "uint8" else 1)
    if part.name == MASK:
        values[:, 0] = 1
    return (values if part.dtype.startswith("float") else values.round()).astype(part.dtype)
