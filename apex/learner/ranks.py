"""The processes of one learner. Rank 0 runs the learner's loop, and the others take each update with it."""

from enum import IntEnum


class Vote(IntEnum):
    """The lowest one carries."""

    STOP = 0
    WAIT = 1
    READY = 2
    """From a rank that has drawn nothing yet. It carries once rank 0 wants to go, and so the replay is filled."""
    GO = 3


class Ranks:
    """Every rank makes the same calls in the same order, and a call returns when all have. This base is just one."""

    rank, size = 0, 1

    def begin(self, message: bytes = b"") -> bytes:
        """Start a stretch of votes, and give every rank the message of rank 0. An empty one dismisses them."""
        return message

    def agree(self, vote: Vote, least_probability: float = 1.0) -> tuple[Vote, float]:
        """The lowest of each over all ranks. STOP ends the stretch, and then every call returns it at once."""
        return vote, least_probability

    def abandon(self) -> None:
        """Make no more calls, since the others may be in the middle of an update. They fail when this process ends."""
