"""apex's compiler against `torch.compile`, on the same update: the rate, and the start with a warm cache.

Each turn is a new process. Both figures are by its CPU time, so other work on the machine disturbs them less.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from apex.agents.trainer import Trainer
from apex.config.resolving import RunSpec
from apex.config.sources import Overrides
from apex.core.host import cache_folder
from apex.jit import Compiler, TensorFunction
from apex.jit.loading import CompiledGraph
from apex.jit.tracing import Graph
from apex.launch.planning import plan
from apex.learner.build import build_trainer
from scripts.benchmark.measure import Results

CASES = {"control": "LunarLander-v3", "sac": "Pendulum-v1"}
_WARM_UP = 50


class TorchCompiler(Compiler):
    """Gives the update's function to `torch.compile`, which breaks the graph at the backward pass and the optimizer."""

    def jit(self, function: TensorFunction, owners: Sequence[object], *, follow_up: str = "") -> TensorFunction:
        return torch.compile(function, dynamic=False)


class TracedTorchCompiler(Compiler):
    """Gives apex's trace to `torch.compile`. That is its best case: one graph, with Adam spelt out."""

    def jit(self, function: TensorFunction, owners: Sequence[object], *, follow_up: str = "") -> TensorFunction:
        self.backend.find = _compile_trace  # type: ignore[method-assign]
        return super().jit(function, owners)


def _compile_trace(graph: Graph) -> CompiledGraph:
    from torch.fx.experimental.proxy_tensor import make_fx

    from apex.jit.inductor import Interpreter

    inputs = [torch.empty_strided(each.shape, each.strides, dtype=each.dtype) for each in graph.inputs]
    module = make_fx(Interpreter(graph), tracing_mode="fake")(*inputs)
    compiled = torch.no_grad()(torch.compile(module, dynamic=False, fullgraph=True))
    return lambda tensors: compiled(*tensors)


SIDES = {"apex": Compiler, "eager": None, "torch.compile": TorchCompiler, "torch.compile, traced": TracedTorchCompiler}


def against_torch_compile(results: Results) -> None:
    """The first turn fills the caches, and does not count."""
    for preset in CASES:
        sides = list(SIDES)
        turns = results.take_turns({side: partial(_in_a_process, side, preset, results.seconds) for side in sides})
        rates = {side: [turn["rate"] for turn in turns[side]] for side in sides}
        starts = {side: [turn["start"] for turn in turns[side]] for side in sides}
        for peer in sides[1:]:
            results.add(f"Update, `{preset}`", "per CPU second", rates["apex"], peer, rates[peer])
        for peer in sides[1:]:
            results.add(f"Warm start, `{preset}`", "CPU seconds", starts["apex"], peer, starts[peer], is_time=True)


def _in_a_process(side: str, preset: str, seconds: float) -> dict[str, float]:
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(cache_folder() / "benchmark-inductor")}
    command = [sys.executable, "-m", __name__, side, preset, str(seconds)]
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout
    return json.loads(output.splitlines()[-1])


def _measure(side: str, preset: str, seconds: float) -> dict[str, float]:
    """`start` is the CPU time of this process and its children until its first compiled update has ended."""
    assignments = [f"env.id={CASES[preset]}", f"run.preset={preset}", "learner.device=cpu", "learner.threads=1"]
    spec = plan(Overrides.load(assignments=assignments))
    trainer = build_trainer(spec.settings, spec.spaces, seed=0)
    update = partial(_update, trainer, _random_batch(spec))
    if compiler := SIDES[side]:
        trainer.compile(compiler("the update", trainer.device, wait=lambda: True))

    update(0)
    update = partial(update, 1)  # At this step, neither the statistics nor the target are refreshed.
    if compiler in (Compiler, TracedTorchCompiler):
        for _ in range(3):  # It is traced twice, and then runs as compiled code.
            update()
        assert trainer.is_compiled
    start = sum(os.times()[:4])

    for _ in range(_WARM_UP):  # torch.compile may compile again for the second call.
        update()
    began = time.process_time()
    updates = 0
    while (elapsed := time.process_time() - began) < seconds:
        update()
        updates += 1
    return {"start": start, "rate": updates / elapsed}


def _update(trainer: Trainer, batch: dict[str, torch.Tensor], step: int) -> None:
    result = trainer.update(batch, np.ones(batch["discount"].shape, np.float32), step)
    assert np.isfinite(result.priorities).all()


def _random_batch(spec: RunSpec) -> dict[str, torch.Tensor]:
    rng = np.random.default_rng(0)
    shape = 1, spec.settings.learner.batch_size
    fields = spec.settings.item_fields(spec.spaces)
    return {
        path: torch.from_numpy(rng.random((*shape, *field.shape)).astype(field.dtype)) for path, field in fields.items()
    }


if __name__ == "__main__":
    print(json.dumps(_measure(sys.argv[1], sys.argv[2], float(sys.argv[3]))))
