"""The learner's side of the throttle: sends its counter and weights, and brings back the run's progress."""

from collections import deque
from dataclasses import replace

from apex.run.lease import Lease
from apex.run.progress import Progress
from apex.run.tensors import Tensors, encode
from apex.run.throttle import Throttle


class Publisher:
    """The learner only sets and reads attributes here. `exchange` does the talking, on another thread."""

    def __init__(self, lease: Lease, throttle: Throttle, *, learner_steps: int) -> None:
        self.learner_steps = learner_steps
        self._lease = lease
        self._throttle = throttle
        self._weights: deque[tuple[Tensors, int]] = deque(maxlen=1)  # Newer weights push unsent ones out.
        self._seen = self._look(None)

    @property
    def progress(self) -> Progress:
        """As last seen, but with the learner's own count of its steps."""
        return replace(self._seen, learner_steps=self.learner_steps)

    def offer_weights(self, weights: Tensors) -> None:
        self._weights.append((weights, self.learner_steps))

    def exchange(self) -> None:
        self._send({})
        self._seen = self._look(self._seen)

    def finish(self, reason: str) -> None:
        """End the run, which makes the actors leave."""
        self._send({"finished": reason})

    def _send(self, state: dict[str, str]) -> None:
        anchor = " ".join(map(str, self._seen.anchor or ()))
        weights, steps = self._weights.pop() if self._weights else (None, 0)
        fields: dict[str, int | str] = {"learner_steps": self.learner_steps, "anchor": anchor, **state}
        self._lease.publish(fields, weights=encode(weights) if weights else b"", weights_steps=steps)

    def _look(self, previous: Progress | None) -> Progress:
        progress = replace(self._lease.run.progress(), learner_steps=self.learner_steps)
        return replace(progress, anchor=self._throttle.next_anchor(previous, progress))
