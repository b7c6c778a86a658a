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
from itertools import count

import numpy as np
import torch

from apex.agents.trainer import Trainer
from apex.config.resolving import RunSpec
from apex.config.sources import Overrides
from apex.core.host import cache_folder
from apex.jit import Compiler, TensorFunction
from apex.launch.planning import plan
from apex.learner.build import build_trainer
from scripts.benchmark.measure import Results

CASES = {"control": "LunarLander-v3", "sac": "Pendulum-v1"}
PEERS = {"torch.compile": {}, "torch.compile, cpp_wrapper": {"cpp_wrapper": True}}
_WARM_UP = 50


class TorchCompiler(Compiler):
    """Gives the whole update to `torch.compile`, with these options of Inductor's."""

    def __init__(self, options: dict) -> None:
        super().__init__("the update", torch.device("cpu"))
        self._options = options

    def jit(self, function: TensorFunction, owners: Sequence[object]) -> TensorFunction:
        return torch.compile(function, dynamic=False, options=self._options)


def against_torch_compile(results: Results) -> None:
    """The first turn fills the caches, and does not count."""
    for preset in CASES:
        sides = ["apex", "eager", *PEERS]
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
    if side == "apex":
        trainer.compile(Compiler("the update", trainer.device, wait=lambda: True))
    elif side in PEERS:
        trainer.compile(TorchCompiler(PEERS[side]))

    steps = count()
    update(next(steps))
    if side == "apex":
        while not trainer.is_compiled:
            step = next(steps)
            assert step < _WARM_UP, "the update was not compiled"
            update(step)
        update(next(steps))
    start = sum(os.times()[:4])

    for _ in range(_WARM_UP):  # torch.compile may compile again for the second call.
        update(next(steps))
    first = next(steps)
    began = time.process_time()
    for step in count(first):
        update(step)
        elapsed = time.process_time() - began
        if elapsed >= seconds:
            break
    return {"start": start, "rate": (step + 1 - first) / elapsed}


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
