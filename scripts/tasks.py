"""Tasks for `scripts.learning` that Gymnasium does not register. Give this file to `--import`."""

from contextlib import suppress

import gymnasium
import numpy as np
from gymnasium import spaces

with suppress(ImportError):
    import minigrid  # noqa: F401


class OtherUnits(gymnasium.Wrapper):
    """A task as another simulator might report it: each reading with a scale and an offset of its own."""

    def __init__(self, task: str, reward_scale: float) -> None:
        super().__init__(gymnasium.make(task))
        size = self.observation_space.shape[0]
        self._scales, self._offsets = np.array([[1e3, 1e-3, 57.3, 3e4], [5e4, 0.1, -180, 1e6]])[:, :size]
        self._reward_scale = reward_scale
        self.observation_space = spaces.Box(-np.inf, np.inf, (size,))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        observation, info = self.env.reset(seed=seed, options=options)
        return self._converted(observation), info

    def step(self, action: np.ndarray) -> tuple:
        observation, reward, *rest = self.env.step(action)
        return self._converted(observation), float(reward) * self._reward_scale, *rest

    def _converted(self, observation: np.ndarray) -> np.ndarray:
        return (observation * self._scales + self._offsets).astype(np.float32)


class Panel(gymnasium.Env):
    """Six dials with 9 settings each, which makes 531,441 combinations. A setting moves its needle by -4 to 4.

    A step pays the share of needles that are at 0, and each of those then jumps up to 4 places away. The needles start
    in the same way, so a perfect policy scores 1 at each of the 20 steps.
    """

    observation_space = spaces.Box(-12, 12, (6,))
    action_space = spaces.MultiDiscrete([9] * 6, start=[-4] * 6)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        self._needles = self.np_random.integers(-4, 5, 6)
        return self._needles.astype(np.float32), {}

    def step(self, action: np.ndarray) -> tuple:
        moved = (self._needles + action).clip(-12, 12)
        self._needles = np.where(moved == 0, self.np_random.integers(-4, 5, 6), moved)
        return self._needles.astype(np.float32), float((moved == 0).mean()), False, False, {}


class Dials(gymnasium.Env):
    """Set six dials, of 9 settings each, to the numbers that are shown. A step pays the share that is right."""

    observation_space = action_space = spaces.MultiDiscrete([9] * 6, start=[1] * 6)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        self._shown = self.np_random.integers(1, 10, 6)
        return self._shown, {}

    def step(self, action: np.ndarray) -> tuple:
        reward = float((action == self._shown).mean())
        return self.reset()[0], reward, False, False, {}


class Signal(gymnasium.Env):
    """Say on which side of a camera's picture a lamp is, or the other side if a number is negative. 20 is perfect."""

    observation_space = spaces.Dict(camera=spaces.Box(0, 255, (48, 48, 3), np.uint8), number=spaces.Box(-1, 1, (1,)))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        side, row, column = self.np_random.integers([2, 42, 18])
        camera, number = np.full((48, 48, 3), 40, np.uint8), self.np_random.uniform(-1, 1, 1).astype(np.float32)
        camera[row : row + 6, 24 * side + column : 24 * side + column + 6] = 255, 200, 0
        self._answer = side ^ (number[0] < 0)
        return {"camera": camera, "number": number}, {}

    def step(self, action: int) -> tuple:
        reward = float(action == self._answer)
        return self.reset()[0], reward, False, False, {}


class Gantry(gymnasium.Env):
    """Bring a load to the origin in three moves, each along one axis of three. A move pays the distance that it saves.

    An action is the axis and how far to go. The load starts 1.5 away on average, which is what perfect play scores.
    """

    observation_space = spaces.Box(-4, 4, (3,))
    action_space = spaces.Dict(axis=spaces.Discrete(3), distance=spaces.Box(-1, 1, ()))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        self._position = self.np_random.uniform(-1, 1, 3)
        return self._position.astype(np.float32), {}

    def step(self, action: dict) -> tuple:
        before = abs(self._position).sum()
        self._position[action["axis"]] += action["distance"]
        return self._position.astype(np.float32), before - abs(self._position).sum(), False, False, {}


class WithNoise(gymnasium.ObservationWrapper):
    """A task whose observation has 50 further inputs, which are drawn anew at each step and mean nothing."""

    def __init__(self, task: str) -> None:
        super().__init__(gymnasium.make(task))
        self.observation_space = spaces.Box(-np.inf, np.inf, (self.observation_space.shape[0] + 50,))
        self._noise = np.random.default_rng()

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        if seed is not None:
            self._noise = np.random.default_rng([seed, 1])
        return super().reset(seed=seed, options=options)

    def observation(self, observation: np.ndarray) -> np.ndarray:
        return np.concatenate([observation, self._noise.normal(size=50)], dtype=np.float32)


class PendulumPixels(gymnasium.ObservationWrapper):
    """Pendulum as a camera sees it: a grey picture of the rod and its pivot. Its speed shows only over frames."""

    def __init__(self) -> None:
        super().__init__(gymnasium.make("Pendulum-v1"))
        self.observation_space = spaces.Box(0, 255, (48, 48), np.uint8)
        self._up, self._right = np.meshgrid(23.5 - np.arange(48), np.arange(48) - 23.5, indexing="ij")

    def observation(self, observation: np.ndarray) -> np.ndarray:
        cosine, sine, _ = observation
        along = (self._up * cosine - self._right * sine).clip(0, 17)
        distance = np.hypot(self._up - along * cosine, self._right + along * sine)
        rod, pivot = (2.5 - distance).clip(0, 1), (2 - np.hypot(self._up, self._right)).clip(0, 1)
        return (255 - 150 * rod - 100 * pivot).astype(np.uint8)


for name, task in {"CartPole": "CartPole-v1", "Pendulum": "Pendulum-v1"}.items():
    gymnasium.register(f"{name}WithNoise-v0", WithNoise, kwargs={"task": task})
    for size, scale in {"Large": 1e3, "Small": 1e-3}.items():
        gymnasium.register(f"{name}In{size}Units-v0", OtherUnits, kwargs={"task": task, "reward_scale": scale})
gymnasium.register("PendulumPixels-v0", lambda: gymnasium.wrappers.FrameStackObservation(PendulumPixels(), 3))
gymnasium.register("Gantry-v0", Gantry, max_episode_steps=3)
gymnasium.register("Panel-v0", Panel, max_episode_steps=20)
gymnasium.register("Dials-v0", Dials, max_episode_steps=20)
gymnasium.register("Signal-v0", Signal, max_episode_steps=20)
