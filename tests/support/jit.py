"""Compilers that need no C++ compiler."""

import torch

from apex.jit import Compiler


class Interpreting(Compiler):
    """Runs a trace operator by operator, as the compiler's process does before it compiles it."""

    def __init__(self):
        super().__init__("it", torch.device("cpu"))
        self.backend.find = self._interpreter

    def _interpreter(self, graph):
        from apex.jit.inductor import Interpreter

        return torch.no_grad()(lambda inputs: list(Interpreter(graph)(*inputs)))
