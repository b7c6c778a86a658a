"""The actor's and the learner's real loops, each against the same work with nothing around it."""

import statistics
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial

import numpy as np
import torch

from apex.actor.build import open_actor
from apex.actor.local_envs import envs_of
from apex.agents.devices import choose_device
from apex.agents.exploration import ladder_positions
from apex.agents.registry import make_agent
from apex.core.signals import Stop
from apex.envs.make import Builder
from apex.envs.native import NativeEnv
from apex.jit import Compiler
from apex.launch.command import collect_less_garbage
from apex.learner.build import build_trainer
from apex.learner.dataset import DeviceTransfer
from apex.replay.sampler import Sampler
from scripts.benchmark.measure import Results
from scripts.benchmark.runs import bench
from scripts.benchmark.workers.timing import rate

GAMES = ("Pong", "Breakout", "SpaceInvaders", "Seaquest", "MsPacman", "BattleZone")


def actor_rates(
    results: Results, title: str, env: str, assignments: Sequence[str], device: str = "cpu", *, is_native: bool = False
) -> None:
    """A native simulator is stepped directly on the bare side, so that all of apex's work with it counts."""
    with bench(env, "replay.samples_per_insert=0", *assignments) as setup, ExitStack() as stack:
        setup.fill(2000)
        run, settings = setup.run(), setup.spec.settings
        count = settings.usual_envs
        actor = stack.enter_context(open_actor(run, 0, Stop(), device=device))
        envs = stack.enter_context(closing(envs_of(run.manifest, settings, list(range(count)))))
        agent = make_agent(settings, envs.spaces, choose_device(device))
        policy = agent.make_exploring_policy(
            positions=ladder_positions(actor=0, envs=count), noise_every=settings.actor.noise_every, seed=0
        )
        policy.load(run.weights().tensors)

        def real() -> float:
            before, started = actor.outbox.steps, time.perf_counter()
            rate(actor.step, results.seconds)
            return (actor.outbox.steps - before) / (time.perf_counter() - started)

        def bare() -> float:
            return count * rate(
                lambda: policy.observe(envs.step(policy.act(envs.observations).actions)), results.seconds
            )

        def bare_simulator() -> float:
            started = time.perf_counter()
            observations, _ = simulator.reset()
            steps = resetting = 0
            while time.perf_counter() - started < results.seconds:
                observations, _, terminated, truncated, _ = simulator.step(policy.act(observations).actions)
                steps += count - resetting  # In the next-step mode, a reset takes the place of a step.
                resetting = int(np.count_nonzero(terminated | truncated))
            return steps / (time.perf_counter() - started)

        if is_native:
            native = stack.enter_context(Builder(settings.env).env(0, count=count))
            assert isinstance(native, NativeEnv)
            simulator = native.simulator
        turns = results.take_turns({"real": real, "bare": bare_simulator if is_native else bare})
    results.add(f"Actor, {title}", "steps/s", turns["real"], "a bare loop", turns["bare"])


def learner_rates(
    results: Results, title: str, env: str, assignments: Sequence[str], items: int, per_call: int = 1
) -> None:
    """The bare side takes `per_call` updates in one go, and never refreshes the statistics or the target."""
    with bench(env, "replay.samples_per_insert=0", *assignments) as setup:
        setup.fill(items)
        settings = setup.spec.settings
        trainer = build_trainer(settings, setup.spec.spaces, seed=0)
        batch = Sampler(setup.run().storage, resident=False).sample(settings.learner.batch_size, beta=0.4)
        columns = DeviceTransfer(trainer.device).send(batch.data)
        data = {path: torch.stack([column] * per_call) for path, column in columns.items()}
        weights = np.stack([batch.weights] * per_call)
        updates = []
        if settings.learner.compile:
            trainer.compile(Compiler("the update", trainer.device, wait=lambda: True))

        def bare_update() -> None:
            updates.append(trainer.update(data, weights, 1))
            if len(updates) > 1:  # As in the learner, a GPU may be one update behind.
                np.asarray(updates.pop(0).priorities)

        real = partial(setup.updates_per_second, 2 * results.seconds)
        turns = results.take_turns({"real": real, "bare": lambda: per_call * rate(bare_update, 2 * results.seconds)})
    results.add(f"Learner, {title}", "updates/s", turns["real"], "one batch in memory", turns["bare"])


def on_the_cpu(results: Results) -> None:
    for preset, env, items in (("control", "LunarLander-v3", 20_000), ("atari-cpu", "ALE/SpaceInvaders-v5", 8_000)):
        assignments = [f"run.preset={preset}", "learner.device=cpu", "learner.compile=false", "actor.compile=false"]
        actor_rates(results, f"`{preset}`", env, assignments)
        learner_rates(results, f"`{preset}`", env, assignments, items)


def compiled_learner(results: Results) -> None:
    collect_less_garbage()  # As the learner's own process does.
    assignments = ["learner.device=cpu", "learner.compile=true", "actor.compile=false"]
    for preset, env, items in (
        ("control", "LunarLander-v3", 2_000),
        ("control", "LunarLander-v3", 100_000),
        ("sac", "Hopper-v5", 2_000),
    ):
        learner_rates(results, f"`{preset}`, compiled, {items:,} items", env, assignments, items, per_call=15)


def on_native_simulators(results: Results) -> None:
    """Neither side compiles its policy, and EnvPool has one thread, so that the writer and Redis have a core."""
    collect_less_garbage()  # As an actor's own process does.
    assignments = ["env.native=true", "actor.envs=1024", "learner.compile=false", "actor.compile=false"]
    for env in ("CartPole-v1", "envpool/CartPole-v1", "envpool/Pendulum-v1", "envpool/Hopper-v5"):
        threads = ["env.kwargs.num_threads=1"] if env.startswith("envpool/") else []
        actor_rates(results, f"1,024 of `{env}`", env, [*assignments, *threads], is_native=True)


def on_a_gpu(results: Results) -> None:
    results.versions["GPU"] = torch.cuda.get_device_name(choose_device("cuda"))
    game = "ALE/SpaceInvaders-v5"
    tasks = {"sac": "HalfCheetah-v5"} | dict.fromkeys(("atari-gpu", "rainbow-iqn", "btr", "apex-dqn"), game)
    for preset, env in tasks.items():
        for compiled in ("false", "true"):
            assignments = [f"run.preset={preset}", "learner.device=cuda", f"learner.compile={compiled}"]
            learner_rates(results, f"`{preset}`, compile = {compiled}", env, assignments, 8_000)
    assignments = ["run.preset=atari-gpu", "learner.device=cuda", "actor.envs=128", "actor.threads=8"]
    actor_rates(results, "`atari-gpu`, 128 games, CUDA", game, assignments, "cuda")


def memory(results: Results, items: int = 20_000) -> None:
    sizes = []
    for game in GAMES:
        # n = 3, as in the published agents. The learner only has to keep the throttle going.
        small = ["run.preset=atari-cpu", "agent.n_step=3", "learner.batch_size=8", "replay.samples_per_insert=0.05"]
        with bench(f"ALE/{game}-v5", *small, "agent.epsilon=1") as setup:
            setup.fill(items)
            storage = setup.run().storage
            used = sum(setup.store.call("MEMORY", "USAGE", key, "SAMPLES", 0) or 0 for key in storage.shards[0].keys)
            sizes.append(used / storage.stats().size)
        results.add(f"Redis memory, {game}", "bytes per transition", sizes[-1:])
    results.add("Redis memory, mean of the six", "bytes per transition", [statistics.fmean(sizes)])
