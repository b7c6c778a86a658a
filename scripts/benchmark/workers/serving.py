"""Answers the benchmark's requests. Workers run in their peers' environments, without apex."""

import json
import os
import sys
from collections.abc import Callable

_ANSWERS = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)  # What the peer prints goes to its log.


def serve(version: str, **handlers: Callable[..., object]) -> None:
    print(json.dumps(version), file=_ANSWERS, flush=True)
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        print(json.dumps(handlers[name](*arguments)), file=_ANSWERS, flush=True)
