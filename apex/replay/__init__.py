"""A prioritized replay on Redis, usable without the rest of apex and without torch."""

from apex.errors import ApexError
from apex.replay.blocks import Field
from apex.replay.replay import Replay
from apex.replay.sampler import Batch

__all__ = ["ApexError", "Batch", "Field", "Replay"]
