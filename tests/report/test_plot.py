import gc

from matplotlib.figure import Figure

from apex.report.history import Curve
from apex.report.plot import EvaluationPoint, draw_rewards


def test_drawing_again_and_again_keeps_no_figure(tmp_path):
    def figures():
        return sum(type(each) is Figure for each in gc.get_objects())

    gc.collect()
    before = figures()
    gc.disable()
    try:
        for _ in range(2):
            draw_rewards(tmp_path / "reward.png", "title", Curve(), [EvaluationPoint(1, 2, 1, 3)], 4)
        assert figures() == before
    finally:
        gc.enable()
