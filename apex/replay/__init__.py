"""A prioritized replay on Redis, usable without the rest of apex and without torch."""

from apex.replay.fields import Field
from apex.replay.replay import Replay
from apex.replay.sampler import Batch
from apex.store.errors import ApexError

__all__ = ["ApexError", "Batch", "Field", "Replay"]
