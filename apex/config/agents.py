"""The settings of agents, and what is known of each agent without importing it, and so without torch."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import numpy as np
from annotated_types import Interval
from gymnasium.spaces import Box, Discrete, MultiDiscrete

from apex.adders.sequences import SequenceSpec
from apex.config.schema import (
    AGENT_GROUPS,
    MAX_FLOAT,
    MAX_LAYERS,
    MAX_QUANTILES,
    MAX_WIDTH,
    Count,
    NonNegative,
    Positive,
    Quantiles,
    Real,
    Share,
    Tag,
    Whole,
    Width,
    Widths,
)
from apex.core.arrays import Array
from apex.core.spaces import EnvironmentSpec
from apex.errors import unknown


@dataclass(frozen=True)
class AgentSettings:
    kind: Annotated[str, Tag.SHAPES_NETWORK] = "dqn"
    """The agent: a built-in one, or one that you register. Its own settings are in the section of that name."""
    head: Annotated[Literal["scalar", "c51", "qr", "iqn"], Tag.SHAPES_NETWORK | Tag.VALUE_HEAD] = "qr"
    """How an action's return is predicted: its mean, probabilities on fixed atoms, fixed quantiles, or any quantile."""
    n_step: Annotated[int, Interval(ge=1, le=1000), Tag.IN_RETURNS | Tag.IN_SEQUENCES] = 3
    """Rewards summed before a target bootstraps."""
    gamma: Annotated[Share, Tag.IN_RETURNS] = 0.99
    """The discount per step."""
    reward_clip: Annotated[Positive | None, Tag.IN_RETURNS] = None
    """Clip each reward to plus or minus this, before scaling. Reported returns stay raw."""
    reward_scale: Annotated[Positive, Tag.IN_RETURNS | Tag.REWARD_UNITS] = 1.0
    """Multiplies each reward."""
    normalize_rewards: Annotated[bool, Tag.SHAPES_NETWORK] = False
    """Learn from returns in a unit that follows their size. A preset that has this on leaves it off if you give a
    setting that is in the rewards' own units, such as reward_scale or v_max."""
    return_size: Annotated[Positive, Tag.SHAPES_NETWORK] = 5.0
    """What normalising makes of the largest return. With c51, the outermost atom takes its place."""
    double: Annotated[bool, Tag.Q_LEARNING] = True
    """Choose the target's action with the online network."""
    dueling: Annotated[bool, Tag.SHAPES_NETWORK | Tag.Q_LEARNING] = True
    """Predict a state's value and the actions' advantages apart."""
    noisy: Annotated[bool, Tag.SHAPES_NETWORK | Tag.Q_LEARNING] = True
    """Explore with noisy layers."""
    noise_sigma: Annotated[Positive, Tag.Q_LEARNING] = 0.5
    """The noise that those layers start with."""
    epsilon: Share = 0.0
    """The chance of a random action."""
    epsilon_ladder: bool = False
    """In place of epsilon, give each environment its own: 0.4^(1 + 7x), with x spread over [0, 1]."""
    munchausen: Annotated[bool, Tag.Q_LEARNING] = False
    """Add the scaled log-policy to the reward, and bootstrap softly. It takes the place of double."""
    munchausen_alpha: Annotated[Share, Tag.Q_LEARNING] = 0.9
    """The scale of that log-policy."""
    munchausen_tau: Annotated[Positive, Tag.Q_LEARNING | Tag.REWARD_UNITS] = 0.03
    """The temperature of that policy."""
    munchausen_clip: Annotated[float, Interval(ge=-MAX_FLOAT, le=0), Tag.Q_LEARNING | Tag.REWARD_UNITS] = -1.0
    """The lowest value of tau times the log-policy."""
    imitate: Annotated[Literal["nothing", "interventions", "all"], Tag.IMITATION] = "interventions"
    """Where the loss also pushes the stored action above all others: at interventions, or at demonstrations too."""
    imitation_margin: Annotated[Positive, Tag.IMITATION] = 0.25
    """By how much, in the unit that values are learnt in."""
    rescale_values: Annotated[bool, Tag.VALUE_HEAD] = False
    """Predict a square root of the return, so that rewards need no clipping."""
    target_every: Count = 50
    """Updates between refreshes of the target network."""
    target_rate: Annotated[float, Interval(gt=0, le=1)] = 1.0
    """How far a refresh moves the target network: 1 copies, less is Polyak averaging."""
    priority: Annotated[Literal["td", "loss"], Tag.VALUE_HEAD] = "td"
    """What the learner writes back: the absolute TD error of the mean, or the loss."""
    first_priority: Literal["actor", "max"] = "actor"
    """What a new item gets: the actor's own TD error, or the highest priority seen."""
    quantiles: Annotated[Quantiles, Tag.SHAPES_NETWORK | Tag.VALUE_HEAD] = 16
    """qr: the number of quantiles. iqn: the samples per prediction and per target."""
    acting_quantiles: Annotated[Quantiles, Tag.Q_LEARNING] = 32
    """iqn: the samples behind the choice of an action."""
    cosines: Annotated[Quantiles, Tag.SHAPES_NETWORK | Tag.Q_LEARNING] = 64
    """iqn: the size of a quantile's embedding."""
    kappa: Annotated[NonNegative, Tag.VALUE_HEAD | Tag.REWARD_UNITS] = 1.0
    """qr and iqn: the error up to which the loss is quadratic."""
    atoms: Annotated[int, Interval(ge=2, le=MAX_QUANTILES), Tag.SHAPES_NETWORK | Tag.VALUE_HEAD] = 51
    """c51: the number of atoms."""
    v_min: Annotated[Real, Tag.INHERITED | Tag.VALUE_HEAD | Tag.REWARD_UNITS] = -10.0
    """c51: the lowest atom."""
    v_max: Annotated[Real, Tag.INHERITED | Tag.VALUE_HEAD | Tag.REWARD_UNITS] = 10.0
    """c51: the highest atom."""

    def __post_init__(self) -> None:
        if self.v_min >= self.v_max:
            raise ValueError("agent.v_min must be below agent.v_max")

    @property
    def outputs(self) -> int:
        """The numbers in one prediction of a return."""
        return {"scalar": 1, "c51": self.atoms, "qr": self.quantiles, "iqn": 1}[self.head]

    @property
    def normalized_size(self) -> float:
        return max(-self.v_min, self.v_max) if self.head == "c51" else self.return_size

    def shape_rewards(self, rewards: Any) -> Any:
        """Clip and scale an array or a tensor of rewards."""
        if self.reward_clip:
            rewards = rewards.clip(-self.reward_clip, self.reward_clip)
        return self.reward_scale * rewards


@dataclass(frozen=True)
class NetworkSettings:
    encoder: Annotated[str, Tag.SHAPES_NETWORK] = "mlp"
    """What turns an observation into features: mlp, minatar, small, nature, impala, or one that you register."""
    options: Annotated[dict[str, Any], Tag.SHAPES_NETWORK] = field(default_factory=dict)
    """Keyword arguments for an encoder that you register."""
    width: Annotated[Width, Tag.SHAPES_NETWORK] = 128
    """mlp, minatar and small: the number of features."""
    layers: Annotated[int, Interval(ge=0, le=MAX_LAYERS), Tag.SHAPES_NETWORK] = 2
    """mlp: the number of layers. With 0, the features are the observation itself."""
    impala_scale: Annotated[int, Interval(ge=1, le=64), Tag.SHAPES_NETWORK] = 2
    """impala: multiplies the channels."""
    merge_width: Annotated[int, Interval(ge=0, le=MAX_WIDTH), Tag.SHAPES_NETWORK] = 0
    """The width of a layer in which the features of images and of other parts meet, or 0 for none."""
    hidden: Annotated[int, Interval(ge=0, le=MAX_WIDTH), Tag.SHAPES_NETWORK | Tag.Q_LEARNING | Tag.SIZE] = 0
    """The width of a hidden layer in each stream of the head, or 0 for none."""
    channels: Annotated[Literal["auto", "first", "last"], Tag.SHAPES_NETWORK | Tag.ADVANCED] = "auto"
    """Which axis of an image holds its channels. With auto, the shape decides."""
    subtract_background: Annotated[bool, Tag.SHAPES_NETWORK] = False
    """Subtract the median of the first batch from every observation, so that what moves stands out."""
    random_shift: Annotated[int, Interval(ge=0, le=64)] = 0
    """In the learner, move each image by up to this many pixels along each axis, at random. The steps of a
    sequence move separately."""
    normalize_observations: Annotated[bool, Tag.SHAPES_NETWORK] = False
    """Standardise vectors per element, and images per channel. A preset that has this on leaves it off for an encoder
    that you register."""


@dataclass(frozen=True)
class OptimizerSettings:
    name: Annotated[Literal["adam", "rmsprop"], Tag.STRUCTURAL] = "adam"
    """rmsprop is centered."""
    learning_rate: Positive = 1e-3
    """The rate at the first update."""
    final_learning_rate: NonNegative | None = None
    """The rate after decay_updates, reached in a straight line. Unset, the rate is constant."""
    decay_updates: Count = 100_000
    """The horizon of that schedule."""
    epsilon: Positive = 1e-8
    """Added to the root of the second moment."""
    rmsprop_decay: Annotated[Share, Tag.ADVANCED] = 0.95
    """rmsprop: the decay of its averages."""
    clip_norm: Positive | None = None
    """Clip the gradient to this norm."""
    weight_decay: NonNegative = 0.0
    """Shrink all weights at each update by this share, times the learning rate, as AdamW does."""
    input_decay: Share = 0.0
    """Shrink the weights that each element of a vector observation has in the first layer, by this share of the
    learning rate at each update. An input whose gradients are only noise then fades out."""
    average_over: Whole = 0
    """The policy that is scored and delivered is a moving average of the weights over about this many updates, and at
    most a tenth of all so far. Below 16, it is the newest weights."""


@dataclass(frozen=True)
class DpgSettings:
    policy_layers: Annotated[Widths, Tag.SHAPES_NETWORK | Tag.SIZE] = field(default_factory=lambda: [256, 256])
    """The widths of the policy's hidden layers, after the encoder."""
    critic_layers: Annotated[Widths, Tag.SHAPES_NETWORK | Tag.SIZE] = field(default_factory=lambda: [256, 256])
    """The widths of a critic's hidden layers, which see the encoder's features and the action."""
    sigma: NonNegative = 0.3
    """The Gaussian noise on an actor's actions, where 1 is from the middle of the range to a bound."""
    sigma_ladder: Annotated[bool, Tag.ADVANCED] = False
    """Give each environment its own noise, from twice sigma down to an eighth of it."""
    twin_critics: Annotated[bool, Tag.STRUCTURAL] = False
    """Train two critics, and bootstrap from the one that expects less."""
    smoothing: NonNegative = 0.0
    """The Gaussian noise on a target's action, in the units of sigma."""
    smoothing_clip: Positive = 0.5
    """The most that this noise moves an action."""

    def sigmas(self, positions: Array) -> Array:
        """The noise of the environments at these positions on the ladder of exploration."""
        return self.sigma * 2.0 ** (1 - 4 * positions) if self.sigma_ladder else np.full(len(positions), self.sigma)


@dataclass(frozen=True)
class R2d2Settings:
    core: Annotated[Literal["lstm", "gru"] | None, Tag.SHAPES_NETWORK] = "lstm"
    """What remembers. Unset, a plain layer takes its place, which sees no last action or reward either."""
    size: Annotated[Width, Tag.SHAPES_NETWORK | Tag.SIZE] = 512
    """The core's width."""
    sees_reward: Annotated[bool, Tag.SHAPES_NETWORK] = True
    """Show the core the last reward. Turn it off for a policy that will run where there are no rewards."""
    length: Annotated[int, Interval(ge=1, le=10_000), Tag.STRUCTURAL] = 80
    """The steps of a sequence that are learnt from."""
    period: Annotated[Count, Tag.STRUCTURAL] = 40
    """The steps from the start of one sequence to that of the next."""
    burn_in: Annotated[int, Interval(ge=0, le=10_000), Tag.STRUCTURAL] = 40
    """The steps before a sequence that only bring its stored state up to date."""
    max_share: Share = 0.9
    """A sequence's priority is this share of its highest error, and the rest of its mean error."""

    def __post_init__(self) -> None:
        if self.period > self.length:
            raise ValueError(
                f"r2d2.period = {self.period} would skip steps: it may be at most r2d2.length, which is {self.length}"
            )

    @property
    def state_size(self) -> int:
        return self.size * {"lstm": 2, "gru": 1, None: 0}[self.core]

    def windows(self, n_step: int) -> SequenceSpec:
        return SequenceSpec(
            burn_in=self.burn_in, length=self.length, n=n_step, period=self.period, state_size=self.state_size
        )


@dataclass(frozen=True)
class SacSettings:
    policy_layers: Annotated[Widths, Tag.SHAPES_NETWORK | Tag.SIZE] = field(default_factory=lambda: [128, 128])
    """The widths of the policy's hidden layers, after the encoder."""
    critic_layers: Annotated[Widths, Tag.SHAPES_NETWORK | Tag.SIZE] = field(default_factory=lambda: [256, 256])
    """The widths of each critic's hidden layers, which see the encoder's features and the action."""
    temperature: Positive = 0.1
    """The weight of the policy's entropy at the first update. From there it is learnt."""
    target_entropy: Real = -0.5
    """The entropy that the temperature steers to, in nats per element of an action whose range is from -1 to 1."""


@dataclass(frozen=True)
class NoSettings:
    """The section of an agent that has no settings of its own."""


@dataclass(frozen=True)
class AgentSpec:
    """Enough of an agent to check a run's settings, and to supervise the run."""

    agent_class: str | type[Any]
    """A built-in agent's import path, as "module:Class", or a user's class itself.

    Settings may come from Redis, so no name in them ever leads to an import of the user's code.
    """
    settings_class: type[Any]
    """The dataclass of the section that has the agent's name."""
    action_spaces: tuple[type, ...]
    reads: Tag = Tag.NOISY_LAYERS
    """Which of the `AGENT_GROUPS` of shared settings it reads."""
    learns_from_sequences: bool = False
    """If so, its settings have a method `windows`."""
    takes_mixed_actions: bool = False
    """Whether it takes actions that are part discrete and part continuous."""

    @property
    def is_built_in(self) -> bool:
        return isinstance(self.agent_class, str)

    def takes_actions(self, spaces: EnvironmentSpec) -> bool:
        if spaces.mixed_choices:
            return self.takes_mixed_actions
        return isinstance(spaces.action_space(), self.action_spaces)


BUILT_IN_AGENTS = {
    "dpg": AgentSpec("apex.agents.dpg:DpgAgent", DpgSettings, (Box,), reads=Tag.VALUE_HEAD),
    "dqn": AgentSpec("apex.agents.dqn:QAgent", NoSettings, (Discrete, MultiDiscrete), reads=AGENT_GROUPS),
    "r2d2": AgentSpec(
        "apex.agents.r2d2:R2d2Agent",
        R2d2Settings,
        (Discrete, MultiDiscrete),
        reads=AGENT_GROUPS & ~Tag.IMITATION,
        learns_from_sequences=True,
    ),
    "sac": AgentSpec("apex.agents.sac:SacAgent", SacSettings, (Box,), reads=Tag.VALUE_HEAD, takes_mixed_actions=True),
}
AGENTS = dict(BUILT_IN_AGENTS)
"""Every agent that this process knows. `apex.register_agent` adds the user's."""
UNKNOWN_AGENT = AgentSpec(object, NoSettings, ())
"""Stands in for a user's agent whose code this process has not imported."""


def find_agent_spec(name: str) -> AgentSpec:
    if name not in AGENTS:
        raise unknown("agent.kind", name, AGENTS)
    return AGENTS[name]
