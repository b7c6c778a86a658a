"""Under the real Inductor."""

import logging
import os
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from apex.config.agents import NetworkSettings, OptimizerSettings
from apex.jit import Compiler, cache, is_compiled, scan
from tests.agents.test_own_agents import Sac, own_registry, trainer_of  # noqa: F401
from tests.support.agents import LEVERS, VECTORS, make_agent, random_batch, update
from tests.support.processes import is_gone, wait_for

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def all_messages(caplog):
    caplog.set_level(logging.INFO, "apex")


def waiting():
    return closing(Compiler("it", CPU, wait=lambda: True))


def train(trainer, spaces, steps):
    priorities = []
    for step in steps:
        torch.manual_seed(step)
        priorities.append(update(trainer, random_batch(spaces, 16, step), step).priorities)
    return priorities


def assert_follows_eager(make, spaces, steps):
    """A compiled trainer takes over from an eager one's checkpoint, then another from its own, then an eager one."""
    eager, state, found = make(), make().state(), []
    eager.restore(state)
    wanted = train(eager, spaces, range(4 * steps))
    for part, compiles in enumerate((False, True, True, False)):
        trainer = make()
        with waiting() as compiler:
            if compiles:
                trainer.compile(compiler)
                train(trainer, spaces, range(1, 9))  # So the restored tensors are those that the code already uses.
            trainer.restore(state)
            found += train(trainer, spaces, range(part * steps, (part + 1) * steps))
        assert trainer.is_compiled == compiles
        state = trainer.state()
    torch.testing.assert_close((found, state), (wanted, eager.state()), rtol=1e-3, atol=1e-4)


def test_q_learning_with_noise_clipping_a_schedule_and_target_copies_follows_the_eager_update(compiler):
    agent = make_agent(target_every=7)
    optimizer = OptimizerSettings(clip_norm=0.5, final_learning_rate=1e-4, decay_updates=150, epsilon=1e-4)
    assert_follows_eager(lambda: agent.make_trainer(optimizer), VECTORS, 50)


@pytest.mark.full
def test_so_does_a_users_agent_whose_optimizers_step_at_different_updates(compiler):
    assert_follows_eager(lambda: trainer_of(Sac, LEVERS), LEVERS, 25)


def accumulator(compiler):
    total = torch.zeros(3)
    return compiler.jit(lambda x: [total.add_(x) * 2], [])


def assert_accumulates(run, calls=6):
    assert [run(torch.ones(3))[0].tolist() for _ in range(calls)] == [[2.0 * (n + 1)] * 3 for n in range(calls)]


def test_a_scan_takes_the_rows_in_order_also_across_an_audit(compiler, monkeypatch):
    monkeypatch.setattr("apex.jit.function.AUDIT_EVERY", 23)
    total = torch.zeros(3)
    rows = torch.arange(120.0).reshape(3, 40).T  # Not contiguous.
    with waiting() as waits:
        run = waits.jit(lambda x: [total.add_(x[0]) * 2, x + 1], [])
        found = [outputs for part in rows[:30].split(5) for outputs in scan(run, [part])]
        found += run.scan_at_once([rows[30:]])
        assert run.scan_at_once([rows[:2, :2]]) == []
    torch.testing.assert_close(torch.stack([doubled for doubled, _ in found]), 2 * rows.cumsum(0))
    torch.testing.assert_close(torch.cat([raised for _, raised in found]), rows + 1)


def test_a_scan_stops_at_the_row_that_fails_with_the_eager_error(compiler):
    table = torch.arange(3.0)
    found = []
    with waiting() as waits:
        run = waits.jit(lambda index: [table[index] + 1], [])
        list(scan(run, [torch.zeros(5, dtype=torch.int64)]))
        assert run.is_compiled
        with pytest.raises(IndexError, match="index 7"):
            for (value,) in scan(run, [torch.tensor([2, 1, 7, 0])]):
                found += value.tolist()
    assert found == [3, 2]


def test_compiled_calls_of_many_updates_and_their_statistics_follow_eager_single_ones(compiler, caplog):
    network = NetworkSettings(width=8, layers=1, normalize_observations=True)
    agent = make_agent(VECTORS, network, normalize_rewards=True, noisy=False, head="scalar", target_every=7)
    optimizer = OptimizerSettings(final_learning_rate=1e-4, decay_updates=150, epsilon=1e-4)
    batches = [random_batch(VECTORS, 16, step) for step in range(120)]
    eager, compiled = agent.make_trainer(optimizer), agent.make_trainer(optimizer)
    compiled.restore(eager.state())
    wanted = [update(eager, batch, step).priorities for step, batch in enumerate(batches)]
    found = []
    with waiting() as waits:
        compiled.compile(waits)
        for step in range(0, 120, 20):
            data = {path: np.stack([batch[path] for batch in batches[step : step + 20]]) for path in batches[0]}
            found += list(compiled.update(data, np.ones((20, 16), np.float32), step).priorities)
    assert {"it runs as compiled code", "the refresh of the statistics runs as compiled code"} <= set(caplog.messages)
    torch.testing.assert_close((found, compiled.state()), (wanted, eager.state()), rtol=1e-3, atol=1e-4)


def test_it_compiles_aside_over_a_damaged_file_and_then_needs_no_compiler(compiler, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("apex.jit.backend.SECONDS_BEFORE_COMPILING", 0)
    monkeypatch.setattr("apex.jit.backend._NICENESS", 0)  # Or the other tests would starve it.
    monkeypatch.setattr("apex.jit.backend.package_path", lambda *_: path)
    (path := cache.packages_folder() / "it.pt2").parent.mkdir(parents=True)
    path.write_bytes(b"half a file")
    with closing(Compiler("it", CPU)) as background:
        assert_accumulates(run := accumulator(background))
        assert not run.is_compiled
        wait_for(lambda: run(torch.zeros(3)) and run.is_compiled, "the switch", timeout=500)
        assert run(torch.ones(3))[0].tolist() == [14] * 3
    assert "cannot be loaded" in caplog.text and "training goes on meanwhile" in caplog.text
    assert list(path.parent.iterdir()) == [path]

    monkeypatch.setenv("CXX", "no-compiler")
    whole = path.read_bytes()
    flipped = bytes(byte ^ 1 for byte in whole[len(whole) // 2 :][:4]).join(
        [whole[: len(whole) // 2], whole[len(whole) // 2 + 4 :]]
    )
    for content in (whole, flipped, whole[:-100], b""):
        path.write_bytes(content)
        with waiting() as another:
            assert_accumulates(run := accumulator(another))
        assert run.is_compiled == (content is whole)


def test_without_a_compiler_it_says_so_once(caplog):
    with waiting() as compiler:
        for _ in range(2):
            assert_accumulates(accumulator(compiler))
    assert caplog.messages == [
        "it is not compiled, which is slower: there is no C++ compiler. Install g++, or name one in CXX"
    ]


def test_a_cache_that_cannot_be_written_costs_only_speed(tmp_path, monkeypatch, caplog):
    (tmp_path / "apex").write_text("a file in the folder's place")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CXX", "true")
    with waiting() as compiler:
        assert_accumulates(accumulator(compiler))
    assert len(caplog.messages) == 1 and "cannot be made (Not a directory). Set XDG_CACHE_HOME" in caplog.text


@pytest.mark.full
def test_a_compiler_that_fails_costs_only_speed(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CXX", "false")
    with waiting() as compiler:
        assert_accumulates(accumulator(compiler))
    assert "the compiler failed (" in caplog.text and not list(cache.packages_folder().iterdir())


def test_giving_up_leaves_no_process_and_no_file(tmp_path, monkeypatch):
    for name, value in {"XDG_CACHE_HOME": tmp_path / "cache", "TMPDIR": tmp_path, "CXX": "true"}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr("tempfile.tempdir", None)
    before = set(psutil.Process().children())
    with closing(Compiler("it", CPU, wait=lambda: not set(psutil.Process().children()) - before)) as compiler:
        assert_accumulates(accumulator(compiler))
        (child,) = set(psutil.Process().children()) - before
    assert is_gone(child) and sorted(path.name for path in tmp_path.rglob("*")) == ["apex", "cache", "compiled"]


def test_code_that_fails_gives_way_to_the_function(monkeypatch, caplog):
    def broken(inputs):
        raise RuntimeError("no such instruction\nand a long trace")

    monkeypatch.setattr("apex.jit.backend.Backend.find", lambda *_: broken)
    with waiting() as compiler:
        assert_accumulates(accumulator(compiler))
    assert caplog.messages == ["it is not compiled, which is slower: no such instruction"]


def test_the_cache_keeps_what_was_used_last(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache.cache_fault() is None
    for age in np.random.default_rng(0).permutation(cache.MOST_PACKAGES + 5):
        (path := Path(cache.packages_folder(), f"{age}.pt2")).touch()
        os.utime(path, (1e9 - age,) * 2)
    cache.drop_least_used()
    assert sorted(int(path.stem) for path in cache.packages_folder().iterdir()) == list(range(cache.MOST_PACKAGES))


def test_large_products_are_right_whichever_library_takes_them_and_whatever_is_transposed(compiler):
    def products(x, y, z):
        return [
            x @ y,
            x.t() @ z,
            z @ y.t(),
            torch.addmm(z[0], x, y).relu(),
            x[:, :100] @ y[:100],
            z[:, :96] @ z[:192:2],
        ]

    with waiting() as compiling:
        compiled = compiling.jit(products, [])
        for _ in range(5):
            matrices = torch.randn(256, 192), torch.randn(192, 320), torch.randn(256, 320)
            torch.testing.assert_close(list(compiled(*matrices)), products(*matrices), rtol=1e-4, atol=1e-4)
        assert is_compiled(compiled)
