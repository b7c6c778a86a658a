"""`apex check`: plays an environment at random, and says what a run on it would be like."""

import time
from collections import Counter
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass, field

import numpy as np

from apex.actor.build import actor_seeds
from apex.adders.adder import Items
from apex.agents.devices import choose_device, set_up_torch
from apex.agents.exploration import ladder_positions
from apex.agents.registry import make_agent
from apex.config.encoders import convolved
from apex.config.resolving import RunSpec
from apex.config.settings import Settings
from apex.core.spaces import ArraySpec, EnvironmentSpec
from apex.core.steps import Episode
from apex.envs.arranging import Arrangement, arranged
from apex.envs.goals import Hindsight
from apex.envs.make import Builder, make_envs
from apex.envs.registry import may_never_end
from apex.learner.sizing import check_size
from apex.replay.blocks import Layout
from apex.replay.reader import Reader
from apex.report.text import number_text, size_text

_SERVER_BYTES_PER_BLOCK = 64
_SERVER_BYTES_PER_ITEM = 6
_ALLOCATOR_ROUNDING = 1.1
_STEPS_TOGETHER = 3


@dataclass
class _Trial:
    """What playing one environment has shown."""

    parameters: int = 0
    steps: int = 0
    seconds: float = 0.0
    items: int = 0
    stored_bytes: int = 0
    last_block: bytes = b""
    episodes: list[Episode] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)


def check(spec: RunSpec, seconds: float) -> tuple[dict[str, str], list[str]]:
    """Play for so many seconds. Returns the lines of the report, by their headings, and the environment's failures."""
    settings, spaces = spec.settings, spec.spaces
    trial = _try(spec, seconds)
    arrangement, failures = _try_together(settings)
    trial.failures += failures
    per_step = trial.seconds / max(1, trial.steps)
    item_bytes = trial.stored_bytes * _ALLOCATOR_ROUNDING / trial.items if trial.items else spec.item_bytes
    item_bytes += _SERVER_BYTES_PER_ITEM
    images = convolved(spaces, settings.network)
    alone = "one simulator" if settings.env.native else "one environment"
    facts = {
        "env": settings.env.id,
        **{f"obs {path}".strip(): _part_text(part, path in images) for path, part in spaces.inputs.items()},
        "actions": _actions_text(spaces),
        "speed": f"{1 / per_step:,.1f} steps/s in {alone}, over {trial.steps:,} steps",
        "an actor": arrangement,
        "episodes": _episodes_text(trial),
        "agent": f"{settings.agent.kind}, which has acted{' and taken two updates' if trial.last_block else ''}",
        "preset": f"{settings.run.preset}, with encoder {settings.network.encoder} and {trial.parameters:,} parameters",
        "memory": f"about {size_text(item_bytes * settings.replay.capacity)} of Redis for "
        f"{settings.replay.capacity:,} items of {item_bytes:,.0f} bytes",
    }
    if spaces.agents > 1:
        facts["agents"] = f"up to {spaces.agents:,}, which share one policy. A step is one agent's"
    if settings.replay.hindsight:
        facts["hindsight"] = f"each step is also stored under {settings.replay.hindsight_goals} later goals"
    if trial.episodes and may_never_end(settings.env):
        facts["time limit"] = "none: if a good policy ends no episode, set env.max_episode_steps"
    for key in (*settings.env.info_last, *settings.env.info_sum):
        if trial.episodes and not any(f"info_{key}" in episode.extras for episode in trial.episodes):
            facts[f"info {key}"] = "no episode gave a number for it"
    return facts, trial.failures


def _try(spec: RunSpec, seconds: float) -> _Trial:
    """Play at random, but with the real policy, adder and update, so that a faulty encoder or agent shows too."""
    trial = _Trial()
    settings = spec.settings
    manifest = spec.replay_manifest("check")
    check_size(settings, spec.spaces, choose_device("cpu"))
    set_up_torch(threads=1, seed=0)
    agent = make_agent(settings, spec.spaces, choose_device("cpu"))
    env_count = settings.usual_envs if settings.env.native else 1
    policy = agent.make_exploring_policy(
        positions=ladder_positions(actor=0, envs=env_count * spec.spaces.agents), noise_every=1000, seed=0
    )
    layout = Layout(manifest.fields)
    goals = settings.replay.goals_per_step
    adder = agent.make_adder(block_items=manifest.played_items(goals), hindsight=bool(goals))
    hindsight = Hindsight(goals, settings.agent.n_step) if goals else None

    def count(blocks: list[Items]) -> None:
        if blocks:
            agent.make_initial_priorities(blocks, policy)
        for block in (block for items in blocks for block in items.pack(layout)):
            trial.items += block.items
            trial.last_block = layout.seal(block.data)
            trial.stored_bytes += len(trial.last_block) + _SERVER_BYTES_PER_BLOCK

    seeds = actor_seeds(settings.run.seed, 0, 1, 0, 2 + env_count)[2:]
    with closing(make_envs(settings.env, settings.atari, seeds=seeds, timed=True, hindsight=hindsight)) as envs:
        deadline = time.monotonic() + seconds
        while not trial.steps or time.monotonic() < deadline:
            observations = envs.observations
            output = policy.act(observations)
            began = time.perf_counter()
            step = envs.step(output.actions)
            trial.seconds += 0 if step.abandoned.any() else time.perf_counter() - began
            trial.steps += step.steps
            trial.episodes += step.episodes
            trial.failures += step.failures.values()
            policy.observe(step)
            step.shape_rewards(settings.agent.shape_rewards)
            count(adder.add(observations, output, step))
        count(adder.finish())
    trainer = agent.make_trainer(settings.optimizer)
    if trial.last_block:
        batch = Reader(layout).gather([trial.last_block] * 3, np.zeros(3, int))
        for update in range(2):  # An optimizer may step at only some updates.
            trainer.update({path: column[None] for path, column in batch.items()}, np.ones((1, 3), np.float32), update)
    trial.parameters = sum(parameter.numel() for parameter in trainer.online.parameters())
    return trial


def _try_together(settings: Settings) -> tuple[str, list[str]]:
    """Arrange environments as an actor would, and step them. Returns how they were arranged, and their failures."""
    if settings.actor.envs == 1:
        return "has 1 environment", []
    if settings.env.native:  # They have all been played already.
        return f"has one natively vectorised simulator, of {settings.usual_envs:,} environments", []

    def step(arrangement: Arrangement) -> tuple[str, list[str]]:
        seeds = actor_seeds(settings.run.seed, 0, 1, 0, 2 + arrangement.envs)[2:]
        rng = np.random.default_rng(0)
        env = arrangement.apply(settings.env)
        with closing(make_envs(env, settings.atari, seeds=seeds, timed=True, room=arrangement.room)) as envs:
            steps = [envs.step(envs.spaces.random_actions(envs.observations, rng)) for _ in range(_STEPS_TOGETHER)]
        count = len(envs.observations) // envs.spaces.agents
        failures = [cause for each in steps for cause in each.failures.values()]
        return _arrangement_text(count, min(count, arrangement.workers)), failures

    return arranged(step, settings, Builder(settings.env, settings.atari))


def _arrangement_text(envs: int, workers: int) -> str:
    if envs == 1:
        return "has 1 environment"
    place = f"{workers:,} worker processes" if workers > 1 else "one process"
    return f"has {envs:,} environments in {place}, which have stepped together"


def _part_text(part: ArraySpec, is_convolved: bool) -> str:
    if part.classes:
        return f"one-hot, {' + '.join(str(count) for _, count in part.classes)} values"
    stack = f", stacked by {part.shape[0]}" if part.stacked else ""
    return f"{part.dtype} {'image ' if is_convolved else ''}of shape {part.frame_shape}{stack}"


def _actions_text(spaces: EnvironmentSpec) -> str:
    if mixed := spaces.mixed_choices:
        return f"{mixed.count(0):,} continuous and {_choices_text(filter(None, mixed))}"
    if bounds := spaces.bounds:
        return f"{bounds.dtype} of shape {bounds.shape}, between {min(bounds.low):g} and {max(bounds.high):g}"
    masks = f", masked by {spaces.mask}['action_mask']" if spaces.mask else ""
    if spaces.choices:
        return _choices_text(spaces.choices) + masks
    return f"{spaces.actions}, from {spaces.first_action}{masks}"


def _choices_text(choices: Iterable[int]) -> str:
    return " and ".join(f"{times:,} of {count:,} values" for count, times in Counter(choices).items()) + " at once"


def _episodes_text(trial: _Trial) -> str:
    episodes = trial.episodes
    if not episodes:
        return "none ended" + ("" if trial.failures else "; if none ever does, set env.max_episode_steps")
    length, score = np.mean([(episode.length, episode.score) for episode in episodes], axis=0)
    return f"{len(episodes):,} at random, with a mean length of {length:,.1f} and a mean return of {number_text(score)}"
