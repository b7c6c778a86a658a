import sys

import numpy as np
import pytest

from apex.report.history import Curve


def test_bins_stay_few_and_agree_with_the_episodes_in_them():
    rng = np.random.default_rng(0)
    steps, scores = np.sort(rng.integers(10**7, size=20_000)), 1e6 + rng.normal(size=20_000)
    curve, start = Curve(), 0
    for page in np.array_split(np.arange(20_000), 300):
        curve.add(steps[page], scores[page])
    for part in curve.bins():
        own = slice(start, start := start + part.count)
        expected = steps[own].mean(), scores[own].mean(), scores[own].std(), scores[own].min(), scores[own].max()
        assert (part.steps, part.mean, part.deviation, part.low, part.high) == pytest.approx(expected)
    assert (start, len(curve.bins()) <= 256) == (20_000, True)


def test_the_largest_floats_have_their_true_mean_and_deviation():
    largest, curve = sys.float_info.max, Curve()
    for scores in ([largest], [largest, -largest, np.inf, np.nan], [-largest]):
        curve.add([0] * len(scores), scores)
    (part,) = curve.bins()
    assert (part.count, part.mean / largest, part.deviation / largest) == pytest.approx((4, 0, 1))
