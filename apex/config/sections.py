"""The settings of a run, its environment and its processes. A field's type checks it, and its docstring is its help."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from annotated_types import Interval

from apex.config.schema import Count, NonNegative, Positive, Share, Tag, Threads, Whole, tagged

OBJECT_PREFIX = "python/"
"""Begins the id of a class or function that was passed to `apex.train`."""
REMOTE = "remote"
"""The id of a run whose simulators connect as clients."""
SUCCESS = "is_success"
"""The key of `info` that becomes a column without being named in `env.info_last`."""


@dataclass(frozen=True)
class RunSettings:
    preset: str = "control"
    """The preset that the settings started from. By default it follows the environment and the device."""
    seed: Annotated[int, Interval(ge=0, le=2**64 - 1)] = 0
    """Seeds the learner, and together with its id, each actor."""
    steps: Annotated[Count | None, Tag.OPERATING] = None
    """End after this many environment steps, counted over all actors."""
    updates: Annotated[Count | None, Tag.OPERATING] = None
    """End after this many updates."""
    stop_at_return: Annotated[float | None, Tag.OPERATING] = None
    """End once an evaluation has reached this score, and fresh episodes have confirmed it."""
    time_limit: Annotated[Positive | None, Tag.OPERATING] = None
    """End after the learner process has run this long: seconds, or a duration such as "48h"."""
    start_from: str | None = None
    """Another run's folder, or a checkpoint, whose weights this run begins with. A folder gives its best. If its spaces
    have other sizes, only the layers that fit are taken."""
    warm_start_updates: Whole = 1000
    """With start_from, the updates for which actors keep those weights, while the values adapt to the new task."""
    tensorboard: Annotated[bool, Tag.OPERATING] = False
    """Also write TensorBoard events into the run's folder."""
    track: Annotated[Literal["wandb", "mlflow"] | None, Tag.OPERATING] = None
    """Also send the settings, the curves and the delivered policy to Weights & Biases, or to MLflow."""

    @property
    def warm_start(self) -> int:
        return self.warm_start_updates if self.start_from else 0


@dataclass(frozen=True)
class EnvSettings:
    id: Annotated[str, Tag.SCORING | Tag.SHAPES_SPACES | Tag.FOR_ROLLOUT] = "CartPole-v1"
    """An id of Gymnasium or PettingZoo, one of EnvPool after "envpool/", or "remote" for simulators as clients."""
    fingerprint: Annotated[str | None, Tag.SCORING | Tag.ADVANCED] = None
    """Set by apex.train: a digest of the class or function that it was given. A resume with another is refused."""
    spaces_from_actor: Annotated[bool, Tag.OPERATING] = False
    """Let the first actor describe the environment, so that the learner's host need not have it."""
    kwargs: Annotated[
        dict[str, Any],
        Tag.SCORING | Tag.SHAPES_SPACES | Tag.SECRET | Tag.NOT_FOR_ATARI | Tag.NOT_FOR_CLIENTS | Tag.FOR_ROLLOUT,
    ] = field(default_factory=dict)
    """For its constructor. A value of "$actor" becomes the actor's id, and "$env" the environment's index in it."""
    wrappers: Annotated[
        list[dict[str, Any]],
        Tag.SCORING | Tag.SHAPES_SPACES | Tag.SECRET | Tag.NOT_FOR_ATARI | Tag.NOT_FOR_CLIENTS | Tag.FOR_ROLLOUT,
    ] = field(default_factory=list)
    """From the innermost, each a registered name and its arguments, as in {name = "ActionRepeat", times = 4}."""
    native: Annotated[bool, Tag.SCORING | Tag.SHAPES_SPACES | Tag.NOT_FOR_ATARI | Tag.NOT_FOR_CLIENTS] = False
    """Whether one simulator steps all of an actor's environments. apex sets it for a VectorEnv. Set it yourself to use
    the vector_entry_point of an id that also has an ordinary one."""
    frame_stack: Annotated[int, Interval(ge=1, le=64), Tag.SCORING | Tag.SHAPES_SPACES | Tag.NOT_FOR_ATARI] = 1
    """The frames in a stack. Images are stacked, or if there are none, the other Boxes."""
    action_masks: Annotated[bool, Tag.SCORING | Tag.SHAPES_SPACES | Tag.FOR_ROLLOUT] = True
    """Obey an action_mask in the observation or in info."""
    info_last: Annotated[list[str], Tag.OPERATING | Tag.SCORING | Tag.NOT_FOR_ATARI] = field(default_factory=list)
    """Keys of info whose value at an episode's end becomes a column of episodes.csv."""
    info_sum: Annotated[list[str], Tag.OPERATING | Tag.SCORING | Tag.NOT_FOR_ATARI | Tag.FOR_ROLLOUT] = field(
        default_factory=list
    )
    """Keys of info whose sum over an episode does."""
    workers: Annotated[
        Annotated[int, Interval(ge=0, le=1024)] | None, Tag.OPERATING | Tag.NOT_FOR_ATARI | Tag.NOT_FOR_CLIENTS
    ] = None
    """Processes in which an actor's environments step in parallel. With 0 they take turns in its own. Unset, each actor
    times the simulator, and chooses."""
    max_episode_steps: Annotated[Count | None, Tag.SCORING | Tag.NOT_FOR_CLIENTS | Tag.FOR_ROLLOUT] = None
    """Cut an episode after this many steps. Unset, the environment's own limit holds."""
    seed_limit: Annotated[
        Whole | None, Tag.SCORING | Tag.NOT_FOR_ATARI | Tag.NOT_FOR_CLIENTS | Tag.FOR_ROLLOUT | Tag.ADVANCED
    ] = None
    """The seeds that reset gets lie below this, and with 0 it gets none. Unset, they have 31 bits."""
    step_timeout: Annotated[Positive | None, Tag.OPERATING | Tag.NOT_FOR_CLIENTS | Tag.FOR_ROLLOUT] = None
    """Seconds after which a step or a reset counts as hung. Unset, a step has 90 s, or 10 times the longest so far."""

    def __post_init__(self) -> None:
        if both := set(self.info_last) & set(self.info_sum):
            raise ValueError(f"{both.pop()!r} is in both env.info_last and env.info_sum, but it has one column")
        if self.id == REMOTE and self.given(Tag.NOT_FOR_CLIENTS):
            option = self.given(Tag.NOT_FOR_CLIENTS)[0]
            raise ValueError(f"env.{option} does not apply to clients: give it to `apex rollout`, or to your own")

    def given(self, tag: Tag) -> list[str]:
        """The options with this tag that are not at their defaults. Asking for 0 workers asks for nothing."""
        values = vars(self) | {"workers": self.workers or None}
        defaults = vars(EnvSettings())
        return [option for option in tagged(EnvSettings, tag) if values[option] != defaults[option]]


@dataclass(frozen=True)
class AtariSettings:
    protocol: Annotated[Literal["saber", "classic"], Tag.SCORING] = "saber"
    """saber: sticky actions, 18 actions, a game ends after 5 minutes without reward. classic: 30 no-ops,
    minimal actions, a game ends after 30 minutes."""
    sticky_actions: Annotated[Share | None, Tag.SCORING] = None
    """The chance that a frame repeats the last action. Unset, 0.25 under saber and 0 under classic."""
    actions: Annotated[Literal["full", "minimal"] | None, Tag.SCORING] = None
    """All 18 actions, or those that the game uses. Unset, the protocol decides."""
    life_loss: Annotated[bool, Tag.SCORING] = False
    """Learn as if losing a life ended the game. Scores are still those of whole games."""
    fire_reset: Annotated[bool, Tag.SCORING] = False
    """Press FIRE at the start of a game."""


@dataclass(frozen=True)
class ReplaySettings:
    capacity: Annotated[Count, Tag.STRUCTURAL] = 100_000
    """The most items that are stored. An item is a transition, or for a recurrent agent a sequence."""
    min_size: Count = 1_000
    """The items that it takes before the learner starts."""
    warm_up_seconds: Annotated[Positive | None, Tag.OPERATING | Tag.ADVANCED] = None
    """If min_size takes longer than this to fill, the learner starts as soon as it has a fifth. Unset, it waits."""
    samples_per_insert: NonNegative | None = None
    """The ratio: items sampled per item inserted. Whichever side is ahead waits. 0 turns that off. Unset, the ratio
    floats between the next two settings."""
    min_samples_per_insert: Annotated[float, Interval(ge=1e-9, le=1e9)] = 8.0
    """The floor of a ratio that floats. Actors wait at it."""
    max_samples_per_insert: Annotated[float, Interval(ge=1e-9, le=1e9)] = 32.0
    """Its ceiling, at which the learner waits."""
    slack: Annotated[Count | None, Tag.OPERATING | Tag.ADVANCED] = None
    """How many items either side may get ahead. Unset, a few batches and flushes, and at least 256."""
    alpha: Annotated[float, Interval(ge=0, le=4), Tag.STRUCTURAL] = 0.6
    """An item is drawn in proportion to its priority to this power. 0 samples uniformly."""
    priority_floor: NonNegative = 0.0
    """The least priority that the learner writes back, in the unit that values are learnt in. Items with smaller errors
    are all equally likely."""
    beta: Share = 0.4
    """The exponent of the importance weights at the first update."""
    final_beta: Share = 1.0
    """That exponent after beta_updates, reached in a straight line."""
    beta_updates: Count = 100_000
    """The horizon of that schedule."""
    shards: Annotated[Count | None, Tag.STRUCTURAL | Tag.ADVANCED] = None
    """The parts that the replay is split into. Unset, one per primary of the server."""
    demo_share: Share = 0.5
    """The share of each batch that is drawn from demonstrations and interventions, once there are any."""
    intervention_capacity: Annotated[int, Interval(ge=256, le=10_000_000), Tag.STRUCTURAL] = 20_000
    """The most items of interventions that are kept beside the demonstrations. The oldest go first."""
    hindsight: bool = False
    """Also store each step under goals that its episode went on to achieve. It is on by default for a goal
    environment, and the preset's capacity and min_size then grow by the copies."""
    hindsight_goals: Annotated[int, Interval(ge=1, le=15)] = 4
    """The copies of each step."""

    def __post_init__(self) -> None:
        if 0 < self.least_ratio < 1e-9:
            raise ValueError("replay.samples_per_insert must be at least 1e-9, or 0 to turn the throttle off")
        if self.min_samples_per_insert > self.max_samples_per_insert:
            raise ValueError(
                f"replay.min_samples_per_insert = {self.min_samples_per_insert:g} is above "
                f"replay.max_samples_per_insert = {self.max_samples_per_insert:g}"
            )

    @property
    def least_ratio(self) -> float:
        return self.min_samples_per_insert if self.samples_per_insert is None else self.samples_per_insert

    @property
    def goals_per_step(self) -> int:
        return self.hindsight_goals if self.hindsight else 0

    def beta_at(self, step: int) -> float:
        return self.beta + (self.final_beta - self.beta) * min(1, step / self.beta_updates)


@dataclass(frozen=True)
class LearnerSettings:
    batch_size: Annotated[int, Interval(ge=1, le=65_536)] = 128
    """Items per update, over all learner processes."""
    device: Annotated[str, Tag.OPERATING] = "auto"
    """A torch device. auto takes CUDA if it works, and else the CPU."""
    threads: Annotated[Threads | None, Tag.OPERATING] = None
    """Threads for torch. Unset, half of the cores, and at most 8."""
    precision: Annotated[Literal["auto", "float32", "bfloat16"], Tag.OPERATING] = "auto"
    """What the learner's encoder computes in. auto takes bfloat16 for images, if the device has it built in."""
    compile: Annotated[bool | None, Tag.OPERATING] = None
    """Compile the update. With true, training waits for that. Unset, it is compiled in the background where that pays,
    but never in a serial run."""
    resident: Annotated[bool | None, Tag.OPERATING | Tag.ADVANCED] = None
    """Keep sampled items in the learner's memory, to fetch each only once. Unset, if they fit."""
    priority_lag: Annotated[Annotated[int, Interval(ge=0, le=2**20)] | None, Tag.OPERATING | Tag.ADVANCED] = None
    """The most items that may be drawn before an update's new priorities take effect. More is faster. With 0, each
    batch is drawn only after the last one's priorities are stored. Unset, 4,096, or two batches if that is more."""
    updates_per_call: Annotated[Annotated[int, Interval(ge=1, le=1024)] | None, Tag.OPERATING | Tag.ADVANCED] = None
    """The most updates that are taken in one go, with one write of priorities. Unset, 32, or 1 in a serial run."""
    publish_every: Annotated[Count, Tag.OPERATING] = 20
    """Updates between publishing the weights. Those that fall due within a call of several go out at its end."""
    publish_half: Annotated[bool, Tag.OPERATING | Tag.ADVANCED] = False
    """Publish the weights as float16, which halves what actors download."""
    report_every: Annotated[Positive, Tag.OPERATING] = 2.0
    """Seconds between rows of metrics.csv."""

    def most_per_call(self, *, is_serial: bool) -> int:
        return self.updates_per_call or (1 if is_serial else 32)

    @property
    def lag_in_items(self) -> int:
        return max(4096, 2 * self.batch_size) if self.priority_lag is None else self.priority_lag


@dataclass(frozen=True)
class ActorSettings:
    envs: Annotated[Annotated[int, Interval(ge=1, le=65_536)] | None, Tag.OPERATING] = None
    """Environments per actor, served by one batched forward pass. Unset, it times the simulator, and chooses."""
    quick_envs: Annotated[int, Interval(ge=1, le=4096), Tag.OPERATING | Tag.ADVANCED] = 16
    """The number that it chooses for a simulator that is quick enough to step in the actor's own process."""
    max_envs: Annotated[int, Interval(ge=1, le=1024), Tag.OPERATING] = 64
    """The most that the actors of one host choose for a slow simulator."""
    device: Annotated[str, Tag.OPERATING] = "cpu"
    """Where the policy runs: a torch device, or auto for CUDA if it works. Under `apex train`, auto is the learner's
    device. `apex actor --device` overrides it."""
    threads: Annotated[Threads, Tag.OPERATING] = 1
    """Threads for torch and for Atari emulators, per actor."""
    overlap: Annotated[bool | None, Tag.OPERATING | Tag.ADVANCED] = None
    """Step one half of the environments while the other half's actions are computed. Unset, it is on for CUDA."""
    compile: Annotated[bool | None, Tag.OPERATING] = None
    """As learner.compile, for the policy of an actor on a CPU."""
    pull_every: Annotated[Count | None, Tag.OPERATING] = None
    """An actor's environment steps between looks for new weights. Unset, 256, or half a second if that is sooner."""
    noise_every: Annotated[Count, Tag.NOISY_LAYERS | Tag.ADVANCED] = 1
    """Forward passes between draws of new noise."""
    flush: Annotated[Count, Tag.OPERATING | Tag.ADVANCED] = 64
    """An actor's environment steps between handing full blocks to its writer, and checking the throttle."""
    throttle_between_episodes: Annotated[bool, Tag.OPERATING] = False
    """For a simulator that runs in real time: never wait within an episode. It needs actor.envs = 1, or clients."""
    max_open_episodes: Annotated[int, Interval(ge=1, le=65_536), Tag.OPERATING | Tag.ADVANCED] = 4096
    """With clients, the most episodes that one actor has open. Further ones wait, or go to another actor."""
    episode_timeout: Annotated[Positive, Tag.OPERATING] = 60.0
    """With clients, the seconds of silence after which an episode counts as abandoned."""
    max_block_age: Annotated[Positive, Tag.OPERATING | Tag.ADVANCED] = 30.0
    """Seconds after which a slow environment's block is sent, though it is not full."""


@dataclass(frozen=True)
class CheckpointSettings:
    every: Annotated[Count, Tag.OPERATING] = 10_000
    """Updates between periodic checkpoints."""
    keep: Annotated[Count, Tag.OPERATING] = 3
    """How many periodic checkpoints are kept."""
    last_every: Annotated[Positive, Tag.OPERATING] = 30.0
    """Seconds between saves of the last checkpoint. It is also saved when the learner stops."""


@dataclass(frozen=True)
class EvalSettings:
    share: Annotated[float, Interval(ge=0, le=0.5), Tag.OPERATING] = 0.2
    """The share of the run's steps that evaluations take. They are stored like any others. 0 turns evaluations off."""
    every: Annotated[Count | None, Tag.OPERATING] = None
    """Environment steps between evaluations, in place of that share. They never take more than half of the steps."""
    episodes: Annotated[Count, Tag.OPERATING] = 10
    """Episodes per evaluation."""
    metric: Annotated[str, Tag.OPERATING | Tag.SCORING] = "return"
    """What the score is the mean of: return, or a column of episodes.csv that comes from info, such as info_is_success.
    Higher is better."""
    horizon: Annotated[Count | None, Tag.OPERATING | Tag.SCORING] = None
    """The steps after which an evaluation's episode is scored as it stands. Unset, only an environment without a time
    limit has one: 1,000, doubled until it is twice what nine in ten training episodes take. Where each step
    costs and only a failure ends an episode, it stays."""
    epsilon: Annotated[Share, Tag.OPERATING | Tag.SCORING] = 0.0
    """The chance of a random action in evaluations. Noisy layers use their mean weights."""

    def __post_init__(self) -> None:
        if self.metric != "return" and not self.metric.startswith("info_"):
            raise ValueError(f"eval.metric must be return, or begin with info_, as in info_{self.metric}")
