"""The Python calls: the commands of the same names, for a script or a notebook."""

from apex.api.results import Results
from apex.api.training import train

__all__ = ["Results", "train"]
