"""The two replays beside a run's own, which play does not evict from. Each is made when it gets its first item."""

from contextlib import suppress
from typing import Literal

from apex.errors import NotFoundError
from apex.replay.manifest import Manifest
from apex.replay.storage import Storage
from apex.run.state import Run
from apex.store.keys import key

Kind = Literal["demos", "interventions"]
KINDS: tuple[Kind, ...] = ("demos", "interventions")
MAX_DEMOS = 2_000_000
"""In items. The learner's sum tree for them is this large from the start."""
_USUAL_INTERVENTIONS = 20_000


def create_kept(run: Run, kind: Kind) -> Storage:
    bound = run.manifest.settings["replay"].get("intervention_capacity", _USUAL_INTERVENTIONS)
    main = run.storage.manifest
    wanted = Manifest(main.fields, MAX_DEMOS if kind == "demos" else bound, main.alpha, (f"{run.name}.{kind}",))
    storage = Storage.create(run.store, run.name, wanted, home=kind)
    storage.fence = run.storage.fence
    return storage


def open_kept(run: Run, kind: Kind) -> Storage | None:
    if not run.store.call("HGET", key(run.name, kind), "ready"):
        return None
    (storage := Storage.open(run.store, run.name, home=kind)).fence = run.storage.fence
    return storage


def kept_sizes(run: Run) -> dict[str, int]:
    sizes = dict.fromkeys(map(str, KINDS), 0)
    for kind in KINDS:
        with suppress(NotFoundError):
            sizes[kind] = storage.stats().size if (storage := open_kept(run, kind)) else 0
    return sizes
