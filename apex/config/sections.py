"""The settings of a run and its processes. Those of environments and agents are defined beside them."""

from dataclasses import dataclass
from typing import Annotated, Literal

from annotated_types import Interval

from apex.agents.settings import Count, NonNegative, Positive, Share

Threads = Annotated[int, Interval(ge=1, le=1024)]


@dataclass(frozen=True)
class RunSettings:
    preset: str = "control"
    """The preset that the settings started from. By default it follows the environment and the device."""
    seed: Annotated[int, Interval(ge=0, le=2**64 - 1)] = 0
    """Seeds the learner, and together with its id, each actor."""
    steps: Count | None = None
    """End after this many environment steps, counted over all actors."""
    updates: Count | None = None
    """End after this many updates."""
    stop_at_return: float | None = None
    """End once an evaluation has reached this score, and fresh episodes have confirmed it."""
    time_limit: Positive | None = None
    """End after the learner process has run this long: seconds, or a duration such as "48h"."""
    start_from: str | None = None
    """Another run's folder, or a checkpoint, whose weights this run begins with. A folder gives its best."""
    warm_start_updates: Annotated[int, Interval(ge=0, le=2**63 - 1)] = 1000
    """With start_from, the updates for which actors keep those weights, while the values adapt to the new task."""
    tensorboard: bool = False
    """Also write TensorBoard events into the run's folder."""

    @property
    def warm_start(self) -> int:
        return self.warm_start_updates if self.start_from else 0


@dataclass(frozen=True)
class ReplaySettings:
    capacity: Count = 100_000
    """The most items that are stored. An item is a transition, or for a recurrent agent a sequence."""
    min_size: Count = 1_000
    """The items that it takes before the learner starts."""
    samples_per_insert: NonNegative = 8.0
    """The ratio: items sampled per item inserted. Whichever side is ahead waits. 0 turns that off."""
    slack: Count | None = None
    """How many items either side may get ahead. Unset, a few batches and flushes, and at least 256."""
    alpha: Annotated[float, Interval(ge=0, le=4)] = 0.6
    """An item is drawn in proportion to its priority to this power. 0 samples uniformly."""
    beta: Share = 0.4
    """The exponent of the importance weights at the first update."""
    final_beta: Share = 1.0
    """That exponent after beta_updates, reached in a straight line."""
    beta_updates: Count = 100_000
    """The horizon of that schedule."""
    shards: Count | None = None
    """The parts that the replay is split into. Unset, one per primary of the server."""
    demo_share: Share = 0.5
    """The share of each batch that is drawn from demonstrations and interventions, once there are any."""
    intervention_capacity: Annotated[int, Interval(ge=256, le=10_000_000)] = 20_000
    """The most items of interventions that are kept beside the demonstrations. The oldest go first."""
    hindsight: bool = False
    """Also store each step under goals that its episode went on to achieve. It is on by default for a goal
    environment, and the preset's capacity and min_size then grow by the copies."""
    hindsight_goals: Annotated[int, Interval(ge=1, le=15)] = 4
    """The copies of each step."""

    def __post_init__(self) -> None:
        if 0 < self.samples_per_insert < 1e-9:
            raise ValueError("replay.samples_per_insert must be at least 1e-9, or 0 to turn the throttle off")

    @property
    def goals_per_step(self) -> int:
        return self.hindsight_goals * self.hindsight

    def beta_at(self, step: int) -> float:
        return self.beta + (self.final_beta - self.beta) * min(1, step / self.beta_updates)


@dataclass(frozen=True)
class LearnerSettings:
    batch_size: Annotated[int, Interval(ge=1, le=65_536)] = 128
    """Items per update, over all learner processes."""
    device: str = "auto"
    """A torch device. auto takes CUDA if it works, and else the CPU."""
    threads: Threads | None = None
    """Threads for torch. Unset, half of the cores, and at most 8."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """What the learner's encoder computes in. auto takes bfloat16 for images, if the device has it built in."""
    compile: bool | None = None
    """Compile the update. With true, training waits for that. Unset, it is compiled in the background where that pays,
    but never in a serial run."""
    resident: bool | None = None
    """Keep sampled items in the learner's memory, to fetch each only once. Unset, if they fit."""
    priority_lag: Annotated[int, Interval(ge=0, le=2**20)] | None = None
    """The most items that may be drawn before an update's new priorities take effect. More is faster. With 0, each
    batch is drawn only after the last one's priorities are stored. Unset, 4,096, or two batches if that is more."""
    publish_every: Count = 20
    """Updates between publishing the weights."""
    publish_half: bool = False
    """Publish the weights as float16, which halves what actors download."""
    report_every: Positive = 2.0
    """Seconds between rows of metrics.csv."""

    @property
    def lag_in_items(self) -> int:
        return max(4096, 2 * self.batch_size) if self.priority_lag is None else self.priority_lag


@dataclass(frozen=True)
class ActorSettings:
    envs: Annotated[int, Interval(ge=1, le=4096)] = 16
    """Environments per actor, served by one batched forward pass."""
    device: str = "cpu"
    """Where the policy runs: a torch device, or auto for CUDA if it works. Under `apex train`, auto is the learner's
    device. `apex actor --device` overrides it."""
    threads: Threads = 1
    """Threads for torch and for Atari emulators, per actor."""
    overlap: bool | None = None
    """Step one half of the environments while the other half's actions are computed. Each half then steps in workers,
    unless the games are Atari's. Unset, it is on for Atari or with env.workers, on CUDA."""
    compile: bool | None = None
    """As learner.compile, for the policy of an actor on a CPU."""
    pull_every: Count = 256
    """An actor's environment steps between looks for new weights."""
    noise_every: Count = 1
    """Forward passes between draws of new noise."""
    flush: Count = 64
    """An actor's environment steps between handing full blocks to its writer, and checking the throttle."""
    throttle_between_episodes: bool = False
    """For a simulator that runs in real time: never wait within an episode. It needs actor.envs = 1, or clients."""
    max_open_episodes: Annotated[int, Interval(ge=1, le=65_536)] = 4096
    """With clients, the most episodes that one actor has open. Further ones wait, or go to another actor."""
    episode_timeout: Positive = 60.0
    """With clients, the seconds of silence after which an episode counts as abandoned."""
    max_block_age: Positive = 30.0
    """Seconds after which a slow environment's block is sent, though it is not full."""


@dataclass(frozen=True)
class CheckpointSettings:
    every: Count = 10_000
    """Updates between periodic checkpoints."""
    keep: Count = 3
    """How many periodic checkpoints are kept."""
    last_every: Positive = 30.0
    """Seconds between saves of the last checkpoint. It is also saved when the learner stops."""


@dataclass(frozen=True)
class EvalSettings:
    share: Annotated[float, Interval(ge=0, le=0.5)] = 0.2
    """The share of the run's steps that evaluations take. They are stored like any others. 0 turns evaluations off."""
    every: Count | None = None
    """Environment steps between evaluations, in place of that share. They never take more than half of the steps."""
    episodes: Count = 10
    """Episodes per evaluation."""
    metric: str = "return"
    """What the score is the mean of: return, or a column of episodes.csv that comes from info, such as info_is_success.
    Higher is better."""
    horizon: Count | None = None
    """The steps after which an evaluation's episode is scored as it stands. Unset, only an environment without a time
    limit has one: 1,000, doubled until it is twice what nine in ten training episodes take."""
    epsilon: Share = 0.0
    """The chance of a random action in evaluations. Noisy layers use their mean weights."""

    def __post_init__(self) -> None:
        if self.metric != "return" and not self.metric.startswith("info_"):
            raise ValueError(f"eval.metric must be return, or begin with info_, as in info_{self.metric}")
