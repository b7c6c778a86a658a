import numpy as np
import pytest

from apex.replay.sumtree import SumTree


@pytest.mark.parametrize("size", [1, 3, 1000, 8193, 140_000])
def test_find_agrees_with_a_running_sum(size):
    rng = np.random.default_rng(size)
    tree = SumTree(size)
    for _ in range(5):
        slots = rng.integers(size, size=500)
        tree.leaves[slots] = rng.integers(0, 5, 500) + (size < 1000)  # Whole numbers add up exactly.
        tree.refresh(slots)
        ends = tree.leaves.cumsum()
        targets = rng.integers(ends[-1], size=1000).astype(float)
        assert tree.total == ends[-1]
        assert (tree.find(targets) == ends.searchsorted(targets, side="right")).all()


@pytest.mark.parametrize("size", [1, 3, 1000, 140_000])
def test_no_draw_lands_on_an_empty_slot_and_no_error_builds_up(size):
    rng = np.random.default_rng(size)
    tree, slots = SumTree(size), rng.integers(size, size=50)
    for _ in range(100):
        tree.leaves[slots] = 10 ** rng.uniform(-6, 6, 50)
        tree.refresh(slots)
        edges = tree.leaves[np.unique(slots)].cumsum().clip(max=tree.total)
        assert (tree.leaves[tree.find(np.array([0, *edges, tree.total]))] > 0).all()
    tree.leaves[slots] = 0
    tree.refresh(slots)
    assert tree.total == 0
