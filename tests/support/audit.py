"""Checks exported transitions of the Counting environment against arithmetic."""

import numpy as np

from tests.support.toy_envs import EPISODE_IDS, episode_length, is_terminal


def audit_counting(path, *, n=3, gamma=0.99, may_be_cut=False):
    """Every step is there once, with no gap inside an episode. Returns the steps stored of each episode.

    A client's episode `may_be_cut`: it outlives an actor, and so the steps that died with that.
    """
    data = dict(np.load(path))
    episodes = np.round(data["obs"][:, 0] * EPISODE_IDS).astype(np.int64)
    t, end = data["obs"][:, 1].astype(int), data["next_obs"][:, 1].astype(int)
    steps = {}
    for episode, step in zip(episodes.tolist(), t.tolist(), strict=True):
        steps.setdefault(episode, []).append(step)
    for episode, stored in steps.items():
        assert len(set(stored)) == len(stored), f"episode {episode} has a repeat"
        assert may_be_cut or max(stored) == len(stored) - 1, f"episode {episode} has a gap"

    stored = np.array([len(steps[episode]) for episode in episodes.tolist()])
    assert (data["next_obs"][:, 0] == data["obs"][:, 0]).all()
    # A window is short only at the episode's end, or where the episode was cut.
    assert ((end == t + n) | (((end == stored) | may_be_cut) & (t < end) & (end < t + n))).all()
    returns = sum(np.where(t + k < end, gamma**k * (t + k + 1), 0) for k in range(n))
    np.testing.assert_allclose(data["n_step_return"], returns, rtol=1e-6)
    terminal = is_terminal(episodes) & (end == episode_length(episodes))
    np.testing.assert_allclose(data["discount"], np.where(terminal, 0, gamma ** (end - t)), rtol=1e-6)
    # Each observation shows the action that led to it.
    actions = dict(zip(zip(episodes.tolist(), t.tolist(), strict=True), data["action"].tolist(), strict=True))
    for episode, step, shown in zip(episodes.tolist(), t.tolist(), data["obs"][:, 2].tolist(), strict=True):
        assert actions.get((episode, step - 1), shown) == shown
    assert (data["priority"] > 0).all()
    return {episode: len(stored) for episode, stored in steps.items()}
