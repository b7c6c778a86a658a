"""A Gymnasium task behind a simulator that waits, as one in another process or on another machine does."""

import random
import time

import gymnasium


class Slow(gymnasium.Wrapper):
    """A step takes `wait` seconds, or that long on average if it is `uneven`. A reset takes `reset_wait`."""

    def __init__(self, task: str, wait: float, reset_wait: float = 0, uneven: bool = False) -> None:
        super().__init__(gymnasium.make(task))
        self._wait = wait
        self._reset_wait = reset_wait
        self._uneven = uneven
        self._rng = random.Random()

    def reset(self, *, seed=None, options=None):
        time.sleep(self._reset_wait)
        return self.env.reset(seed=seed, options=options)

    def step(self, action):
        time.sleep(self._rng.expovariate(1 / self._wait) if self._uneven else self._wait)
        return self.env.step(action)


for name in ("CartPole-v1", "Pendulum-v1", "Acrobot-v1", "LunarLander-v3"):
    limit = gymnasium.spec(name).max_episode_steps
    gymnasium.register(f"Slow{name}", lambda **kwargs: Slow(**kwargs), max_episode_steps=limit, kwargs={"task": name})
