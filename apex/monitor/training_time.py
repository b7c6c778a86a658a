"""How long a run has been trained, by all that its server and its folder know."""

import math
from contextlib import suppress
from typing import get_args

from apex.report.csv_log import last_row
from apex.run.events import Stream
from apex.run.folder import RunFolder
from apex.run.state import Run
from apex.store.keys import key


def seconds_trained(run: Run, folder: RunFolder) -> float:
    """The time from which a learner that takes the run over counts on.

    The folder is ahead of a server that has lost data. The events tell for a run whose learners did not count.
    """
    known = [float(run.store.call("HGET", key(run.name, "state"), "time") or 0)]
    for stream in get_args(Stream):
        known += [event.seconds(run.manifest.created) for event in run.latest_events(stream, 1)]
        with suppress(KeyError, ValueError):  # The file is missing, or someone has changed it.
            known.append(float((last_row(folder.csv(stream)) or {})["time"]))
    return max(filter(math.isfinite, known))
