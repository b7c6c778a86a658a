import math

import numpy as np
import pytest

from apex.actor.writer import Flush, Writer
from apex.errors import ApexError
from tests.support.runs import claim, create_run


def test_a_nan_priority_is_refused_with_the_actors_name_and_nothing_is_counted(store, name):
    run = create_run(store, name)
    layout = run.storage.layout
    columns = {name: np.zeros(2) for name in layout.fields}
    pools = {name: np.zeros((1, *field.row_shape)) for name, field in layout.pools.items()}
    block = layout.join(columns, pools, np.array([2]), dict.fromkeys(pools, np.array([1])))
    flush = Flush([block], [np.array([1, math.nan])], 2)
    with pytest.raises(ApexError, match=r"actor 7 .* priority 1 is nan"):
        Writer(claim(run, "actor 7")).submit(flush)
    assert (run.progress().replay.size, run.progress().env_steps) == (0, 0)
