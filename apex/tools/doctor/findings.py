"""A line of the doctor's report."""

from typing import Literal, NamedTuple

from apex.report.text import printable


class Finding(NamedTuple):
    verdict: Literal["ok", "slow", "FAILED"]
    """With "slow", apex works, but not as fast as it could."""
    topic: str
    text: str
    remedy: str = ""

    def __str__(self) -> str:
        lines = [f"{self.verdict:<7}{self.topic:<14}{self.text}"] + [f"{'':<21}-> {self.remedy}"] * bool(self.remedy)
        return "\n".join(map(printable, lines))
