"""`apex check`: plays an environment at random, and says what a run on it would be like."""

import time
from contextlib import closing
from dataclasses import dataclass, field, replace

import numpy as np

from apex.agents.exploration import rungs
from apex.agents.images import convolved
from apex.envs.registry import family, make_envs, may_never_end
from apex.experience.adder import Items
from apex.experience.spaces import Part, Spaces
from apex.experience.steps import Episode
from apex.launch.actor import actor_seeds
from apex.launch.agents import make_agent
from apex.launch.machine import choose_device, set_up_torch
from apex.launch.plan import Plan
from apex.launch.sizing import check_size
from apex.replay.blocks import Layout
from apex.report.number_text import number_text
from apex.report.status_text import size_text

_SERVER_BYTES_PER_BLOCK, _SERVER_BYTES_PER_ITEM, _ALLOCATOR_ROUNDING = 64, 6, 1.1
_SLOW_STEP = 0.005


@dataclass
class _Trial:
    steps: int = 0
    seconds: float = 0.0
    items: int = 0
    stored_bytes: int = 0
    episodes: list[Episode] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)


def check(plan: Plan, seconds: float) -> tuple[dict[str, str], list[str]]:
    """What there is to say, and the environment's failures."""
    settings, spaces = plan.settings, plan.spaces
    trial, parameters = _try(plan, seconds)
    per_step = trial.seconds / max(1, trial.steps)
    item_bytes = trial.stored_bytes * _ALLOCATOR_ROUNDING / trial.items if trial.items else plan.item_bytes
    item_bytes += _SERVER_BYTES_PER_ITEM
    images = convolved(spaces, settings.network)
    facts = {
        "env": settings.env.id,
        **{f"obs {path}".strip(): _part_text(part, path in images) for path, part in spaces.inputs.items()},
        "actions": _actions_text(spaces),
        "speed": f"{1 / per_step:,.1f} steps/s in one environment, over {trial.steps:,} steps",
        "episodes": _episodes_text(trial),
        "preset": f"{settings.run.preset}, with encoder {settings.network.encoder} and {parameters:,} parameters",
        "memory": f"about {size_text(item_bytes * settings.replay.capacity)} of Redis for "
        f"{settings.replay.capacity:,} items of {item_bytes:,.0f} bytes",
    }
    if per_step > _SLOW_STEP and settings.actor.envs > 1 and not settings.env.workers:
        facts["advice"] = (
            f"an actor's {settings.actor.envs} environments would take turns: set env.workers, or actor.envs=1"
        )
    if trial.episodes and may_never_end(settings.env):
        facts["time limit"] = "none: if a good policy ends no episode, set env.max_episode_steps"
    for key in (*settings.env.info_last, *settings.env.info_sum):
        if trial.episodes and not any(f"info_{key}" in episode.extras for episode in trial.episodes):
            facts[f"info {key}"] = "no episode gave a number for it"
    return facts, trial.failures


def _try(plan: Plan, seconds: float) -> tuple[_Trial, int]:
    """With the real policy and adder, so that a faulty encoder shows too. Without weights, it acts at random."""
    settings, manifest, trial = plan.settings, plan.replay_manifest("check"), _Trial()
    check_size(settings, plan.spaces, choose_device("cpu"))
    set_up_torch(threads=1, seed=0)
    agent = make_agent(settings, plan.spaces, choose_device("cpu"))
    policy = agent.exploring_policy(rungs=rungs(actor=0, envs=1), noise_every=1000, seed=0)
    adder, layout = agent.adder(policy, block_items=manifest.block_items), Layout(manifest.fields)

    def count(blocks: list[Items]) -> None:
        for items in blocks:
            trial.items += len(items.priorities)
            trial.stored_bytes += len(layout.seal(items.pack(layout).data)) + _SERVER_BYTES_PER_BLOCK

    can_hang = settings.env.step_timeout and family(settings.env.id) != "atari"
    env = replace(settings.env, workers=1) if can_hang else settings.env  # Only a worker can be cut short.
    with closing(make_envs(env, settings.atari, seeds=actor_seeds(settings.run.seed, 0, 1, 0, 3)[2:])) as envs:
        deadline = time.monotonic() + seconds
        while not trial.steps or time.monotonic() < deadline:
            observations, decision = envs.observations, policy.act(envs.observations)
            began = time.perf_counter()
            outcome = envs.step(decision.actions)
            trial.seconds += 0 if outcome.failures else time.perf_counter() - began
            trial.steps += outcome.steps
            trial.episodes += outcome.episodes
            trial.failures += [*outcome.failures.values(), *outcome.reset_failures.values()]
            policy.observe(outcome)
            count(adder.add(observations, decision, outcome))
        count(adder.finish())
    return trial, sum(parameter.numel() for parameter in agent.build_network().parameters())


def _part_text(part: Part, is_convolved: bool) -> str:
    if part.classes:
        return f"one-hot, {' + '.join(str(count) for _, count in part.classes)} values"
    stack = f", stacked by {part.shape[0]}" if part.stacked else ""
    return f"{part.dtype} {'image ' if is_convolved else ''}of shape {part.frame_shape}{stack}"


def _actions_text(spaces: Spaces) -> str:
    if bounds := spaces.bounds:
        return f"{bounds.dtype} of shape {bounds.shape}, between {min(bounds.low):g} and {max(bounds.high):g}"
    masks = f", masked by {spaces.mask}['action_mask']" if spaces.mask else ""
    return f"{spaces.actions}, from {spaces.first_action}{masks}"


def _episodes_text(trial: _Trial) -> str:
    if not (episodes := trial.episodes):
        return "none ended" + ("" if trial.failures else "; if none ever does, set env.max_episode_steps")
    length, score = np.mean([(episode.length, episode.score) for episode in episodes], axis=0)
    return f"{len(episodes):,} at random, with a mean length of {length:,.1f} and a mean return of {number_text(score)}"
