"""torch's private API is used in apex/jit alone, and training and acting go on when it breaks."""

import ast
import re
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch

import apex.jit
from apex.config.agents import OptimizerSettings
from apex.jit import Compiler, foreach, is_compiled
from tests.support.agents import LEVERS, make_agent, random_batch, update

CPU = torch.device("cpu")


def private_torch_names(source):
    """Dotted names with an underscored part that are imported from torch, or reached through such an import."""
    nodes = list(ast.walk(ast.parse(source)))
    imported = {}
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            imported |= {alias.asname or alias.name: prefix + alias.name for alias in node.names}
    names = set(imported.values())
    for node in nodes:
        if isinstance(node, ast.Attribute) and re.fullmatch(r"[\w.]+", ast.unparse(node)):
            first, _, rest = ast.unparse(node).partition(".")
            names.add(f"{imported.get(first, first)}.{rest}")
    paths = [name.split(".") for name in names if name.startswith("torch.")]
    return {".".join(path) for path in paths if any(part[0] == "_" and not part.endswith("__") for part in path)}


@pytest.mark.parametrize(
    "source",
    [
        "import torch._dynamo",
        "from torch import _C",
        "from torch.utils._pytree import tree_map",
        "def f():\n import torch\n torch._foreach_add_(a, 1)",
        "from torch import nn as layers\nlayers.modules._functions",
    ],
)
def test_the_search_finds_private_names(source):
    assert private_torch_names(source)


def test_no_private_name_of_torch_appears_outside_jit():
    jit = Path(apex.jit.__file__).parent
    found = {path: private_torch_names(path.read_text()) for path in jit.parent.rglob("*.py") if path.parent != jit}
    assert len(found) > 50
    assert not {path: names for path, names in found.items() if names}


def move_a_module(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch.utils._python_dispatch", None)
    for name in ("backend", "function", "tracing"):
        monkeypatch.delitem(sys.modules, f"apex.jit.{name}", raising=False)
        monkeypatch.delattr(apex.jit, name, raising=False)


def remove_a_function(monkeypatch):
    monkeypatch.delattr(torch._C, "_set_mkldnn_enabled")


def change_an_operator_of_the_update(monkeypatch):
    def reason(operator, *_):
        if "addmm" in str(operator) or "fused_adam" in str(operator):
            raise AttributeError("it has no tags")

    monkeypatch.setattr("apex.jit.tracing._graph_break_reason", reason)


def change_what_names_the_code(monkeypatch):
    monkeypatch.delattr(torch.cpu, "get_capabilities")


def train_and_act(*, compiles):
    agent = make_agent(LEVERS, sac={})
    trainer = agent.make_trainer(OptimizerSettings())
    policy = agent.make_exploring_policy(positions=np.zeros(4), noise_every=1, seed=0)
    actions = []
    with closing(Compiler("it", CPU, wait=lambda: True)) as compiler:
        if compiles:
            trainer.compile(compiler)
            policy.compile(compiler)
        for step in range(8):
            batch = random_batch(LEVERS, 4, step)
            update(trainer, batch, step)
            policy.load(trainer.weights())
            actions.append(policy.act(batch["obs"]).actions)
    return trainer.state(), actions


@pytest.mark.parametrize(
    "damage", [move_a_module, remove_a_function, change_an_operator_of_the_update, change_what_names_the_code]
)
def test_on_a_torch_that_has_changed_training_and_acting_go_on_eagerly_with_one_warning(damage, monkeypatch, caplog):
    wanted = train_and_act(compiles=False)
    damage(monkeypatch)
    np.testing.assert_equal(train_and_act(compiles=False), wanted)
    assert not caplog.records
    np.testing.assert_equal(train_and_act(compiles=True), wanted)
    (warning,) = caplog.records
    assert warning.levelname == "WARNING" and warning.message.startswith("it is not compiled, which is slower: ")


def test_code_that_is_called_in_a_new_way_gives_way_to_the_function(monkeypatch):
    monkeypatch.setattr("apex.jit.backend.Backend.find", lambda *_: lambda: None)
    with closing(Compiler("it", CPU)) as compiler:
        double = compiler.jit(lambda x: [2 * x], [])
        assert [double(torch.tensor(step))[0].item() for step in range(6)] == [0, 2, 4, 6, 8, 10]
    assert not is_compiled(double)


@pytest.mark.parametrize("has_kernels", [True, False])
def test_foreach_loops_where_torch_has_no_kernel(has_kernels, monkeypatch):
    if not has_kernels:
        monkeypatch.delattr(torch, "_foreach_lerp_")
        monkeypatch.delattr(torch, "_foreach_addcmul")
    tensors = [torch.tensor(0.0), torch.tensor(4.0)]
    foreach("lerp_", tensors, [torch.tensor(8.0), torch.tensor(0.0)], 0.25)
    assert tensors == [2, 3]
    assert foreach("addcmul", tensors, tensors, tensors, value=-1) == [-2, -6]
