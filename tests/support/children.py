"""Functions for a `Subprocess` to run."""

import os
import time

from apex.core.process import Subprocess
from apex.errors import NotFoundError


def echo(parent, prefix):
    for message in parent:
        parent.send((prefix, message))
    return "done"


def fail(parent):
    raise NotFoundError("no such run")


def _fork_a_sleeper():
    pid = os.fork()
    if pid == 0:
        time.sleep(60)
        os._exit(0)
    return pid


def fork_and_sleep(parent):
    parent.send(_fork_a_sleeper())
    time.sleep(60)


def write_at_the_end(parent, path):
    parent.send(os.getpid())
    parent.poll(60)
    time.sleep(0.5)
    path.touch()


def start_another(parent, function, grace, *arguments):
    child = Subprocess(function, *arguments, grace=grace)
    _fork_a_sleeper()
    parent.send((child.pid, child.recv()))
    time.sleep(60)
