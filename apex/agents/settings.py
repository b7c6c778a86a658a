"""The settings that agents share. This module does not import torch, so settings can be checked without it."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from annotated_types import Interval, MaxLen

MAX_WIDTH = 65_536
MAX_LAYERS = 1_024
MAX_QUANTILES = 4_096
IMITATED = "is_imitated"
"""A column that a batch has while some of its items are to be imitated."""
MAX_FLOAT = 1e30
"""Tensors are float32, which ends near 3e38."""

Count = Annotated[int, Interval(ge=1, le=2**63 - 1)]
Width = Annotated[int, Interval(ge=1, le=MAX_WIDTH)]
Widths = Annotated[list[Width], MaxLen(MAX_LAYERS)]
Quantiles = Annotated[int, Interval(ge=1, le=MAX_QUANTILES)]
Real = Annotated[float, Interval(ge=-MAX_FLOAT, le=MAX_FLOAT)]
NonNegative = Annotated[float, Interval(ge=0, le=MAX_FLOAT)]
Positive = Annotated[float, Interval(gt=0, le=MAX_FLOAT)]
Share = Annotated[float, Interval(ge=0, le=1)]


@dataclass(frozen=True)
class AgentSettings:
    kind: str = "dqn"
    """The agent: a built-in one, or one that you register. Its own settings are in the section of that name."""
    head: Literal["scalar", "c51", "qr", "iqn"] = "qr"
    """How an action's return is predicted: its mean, probabilities on fixed atoms, fixed quantiles, or any quantile."""
    n_step: Annotated[int, Interval(ge=1, le=1000)] = 3
    """Rewards summed before a target bootstraps."""
    gamma: Share = 0.99
    """The discount per step."""
    reward_clip: Positive | None = None
    """Clip each reward to plus or minus this, before scaling. Reported returns stay raw."""
    reward_scale: Positive = 1.0
    """Multiplies each reward."""
    normalize_rewards: bool = False
    """Learn from returns in a unit that follows their size. A preset that has this on leaves it off if you give a
    setting that is in the rewards' own units, such as reward_scale or v_max."""
    return_size: Positive = 5.0
    """What normalising makes of the largest return. With c51, the outermost atom takes its place."""
    double: bool = True
    """Choose the target's action with the online network."""
    dueling: bool = True
    """Predict a state's value and the actions' advantages apart."""
    noisy: bool = True
    """Explore with noisy layers."""
    noise_sigma: Positive = 0.5
    """The noise that those layers start with."""
    epsilon: Share = 0.0
    """The chance of a random action."""
    epsilon_ladder: bool = False
    """In place of epsilon, give each environment its own: 0.4^(1 + 7x), with x spread over [0, 1]."""
    munchausen: bool = False
    """Add the scaled log-policy to the reward, and bootstrap softly. It takes the place of double."""
    munchausen_alpha: Share = 0.9
    """The scale of that log-policy."""
    munchausen_tau: Positive = 0.03
    """The temperature of that policy."""
    munchausen_clip: Annotated[float, Interval(ge=-MAX_FLOAT, le=0)] = -1.0
    """The lowest value of tau times the log-policy."""
    imitate: Literal["nothing", "interventions", "all"] = "interventions"
    """Where the loss also pushes the stored action above all others: at interventions, or at demonstrations too."""
    imitation_margin: Positive = 0.25
    """By how much, in the unit that values are learnt in."""
    rescale_values: bool = False
    """Predict a square root of the return, so that rewards need no clipping."""
    target_every: Count = 50
    """Updates between refreshes of the target network."""
    target_rate: Annotated[float, Interval(gt=0, le=1)] = 1.0
    """How far a refresh moves the target network: 1 copies, less is Polyak averaging."""
    priority: Literal["td", "loss"] = "td"
    """What the learner writes back: the absolute TD error of the mean, or the loss."""
    first_priority: Literal["actor", "max"] = "actor"
    """What a new item gets: the actor's own TD error, or the highest priority seen."""
    quantiles: Quantiles = 16
    """qr: the number of quantiles. iqn: the samples per prediction and per target."""
    acting_quantiles: Quantiles = 32
    """iqn: the samples behind the choice of an action."""
    cosines: Quantiles = 64
    """iqn: the size of a quantile's embedding."""
    kappa: NonNegative = 1.0
    """qr and iqn: the error up to which the loss is quadratic."""
    atoms: Annotated[int, Interval(ge=2, le=MAX_QUANTILES)] = 51
    """c51: the number of atoms."""
    v_min: Real = -10.0
    """c51: the lowest atom."""
    v_max: Real = 10.0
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
        """Of an array or a tensor."""
        return self.reward_scale * (rewards.clip(-self.reward_clip, self.reward_clip) if self.reward_clip else rewards)


@dataclass(frozen=True)
class NetworkSettings:
    encoder: str = "mlp"
    """What turns an observation into features: mlp, minatar, small, nature, impala, or one that you register."""
    options: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments for an encoder that you register."""
    width: Width = 128
    """mlp, minatar and small: the number of features."""
    layers: Annotated[int, Interval(ge=0, le=MAX_LAYERS)] = 2
    """mlp: the number of layers. With 0, the features are the observation itself."""
    impala_scale: Annotated[int, Interval(ge=1, le=64)] = 2
    """impala: multiplies the channels."""
    merge_width: Annotated[int, Interval(ge=0, le=MAX_WIDTH)] = 0
    """The width of a layer in which the features of images and of other parts meet, or 0 for none."""
    hidden: Annotated[int, Interval(ge=0, le=MAX_WIDTH)] = 0
    """The width of a hidden layer in each stream of the head, or 0 for none."""
    channels: Literal["auto", "first", "last"] = "auto"
    """Which axis of an image holds its channels. With auto, the shape decides."""
    subtract_background: bool = False
    """Subtract the median of the first batch from every observation, so that what moves stands out."""
    normalize_observations: bool = False
    """Standardise vectors per element, and images per channel. A preset that has this on leaves it off for an encoder
    that you register."""


@dataclass(frozen=True)
class OptimizerSettings:
    name: Literal["adam", "rmsprop"] = "adam"
    """rmsprop is centered."""
    learning_rate: Positive = 1e-3
    """The rate at the first update."""
    final_learning_rate: NonNegative | None = None
    """The rate after decay_updates, reached in a straight line. Unset, the rate is constant."""
    decay_updates: Count = 100_000
    """The horizon of that schedule."""
    epsilon: Positive = 1e-8
    """Added to the root of the second moment."""
    rmsprop_decay: Share = 0.95
    """rmsprop: the decay of its averages."""
    clip_norm: Positive | None = None
    """Clip the gradient to this norm."""
