"""What the simulated streams are doing, and the counters that tests read."""

import ctypes
from collections import Counter, defaultdict
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch


@dataclass
class Activity:
    launches: int = 0
    """Kernels that were launched one by one, copies included."""
    captures: int = 0
    replays: int = 0
    waits: Counter = field(default_factory=Counter)
    """How often the host has waited, by what for."""
    unrepeatable: set = field(default_factory=set)
    """The kernels whose result on a GPU could differ from run to run."""
    tuned: set = field(default_factory=set)
    """The shapes of input for which cuDNN would have timed its convolutions."""


activity = Activity()
capturing = {}
"""The graph that each stream is being captured into."""
undelivered = defaultdict(list)
"""Each stream's asynchronous copies to the host, as pairs of a destination and its values."""


@contextmanager
def watching():
    """Yields what happens on the devices within the block."""
    global activity
    activity = Activity()
    try:
        yield activity
    finally:
        activity = Activity()


def current(device):
    """The key of this thread's stream on that device."""
    stream = torch.accelerator.current_stream(device)
    return stream.device_index, stream.stream_id


def wait(what, stream):
    if stream in capturing:
        capturing[stream].is_invalid = True
        raise RuntimeError(f"CUDA error: waiting for {what} is not permitted in a capture")
    activity.waits[what] += 1
    for destination, values in undelivered.pop(stream, ()):
        with torch.inference_mode():
            destination.copy_(values)


@ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_char_p, ctypes.c_int, ctypes.c_int64)
def on_wait(what, device, stream):
    """`wait` for backend.cpp, which an exception cannot reach."""
    try:
        wait(what.decode(), (device, stream))
    except RuntimeError:
        return False
    return True
