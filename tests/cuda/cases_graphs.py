"""What is captured as a CUDA graph, what is not, and how that goes together with compiling."""

from contextlib import closing

import pytest
import torch

from apex.jit import Compiler, tracing
from tests.support.simulated_cuda.streams import watching

DEVICE = torch.device("cuda:1")
ON_CPU = torch.tensor(2.0)


def run_eight_times(function, compiler):
    """Checks each output against the function's own."""
    inputs = [torch.eye(2, device=DEVICE) + step for step in range(8)]
    with closing(compiler), watching() as activity:
        compiled = compiler.jit(lambda x: [function(x)], [])
        for seed, x in enumerate(inputs):
            torch.manual_seed(seed)
            found = compiled(x)[0].cpu()
            torch.manual_seed(seed)
            torch.testing.assert_close(found, function(x).cpu())
    return compiled, activity


def warnings_in(caplog):
    return [record.message for record in caplog.records if record.levelname == "WARNING"]


@pytest.mark.parametrize("function", [torch.linalg.vector_norm, lambda x: x + torch.randn_like(x)])
def test_norms_and_random_draws_are_replayed(function, caplog):
    compiled, activity = run_eight_times(function, Compiler("it", DEVICE))
    assert compiled.is_replayed and activity.replays == 4 and not warnings_in(caplog)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x * ON_CPU, "it uses a tensor that is on the CPU"),
        (lambda x: x * torch.rand(()), "it runs aten.rand.default on the CPU"),
        (lambda x: x + x.new_tensor([1, 2]), "it makes a tensor from Python's or NumPy's numbers"),
        (torch.linalg.inv, "aten._linalg_check_errors.default waits for the GPU"),
        (lambda x: x * x.sum().item(), "it reads a tensor's value"),
        (lambda x: torch.cuda.current_stream(DEVICE).synchronize() or x + 1, "the capture failed (CUDA error: waiting"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_replayed_says_why_once_and_still_runs(function, reason, caplog):
    compiled, activity = run_eight_times(function, Compiler("it", DEVICE))
    (warning,) = warnings_in(caplog)
    assert warning.startswith(f"it is not replayed as a CUDA graph, which is much slower: {reason}")
    assert not compiled.is_replayed and not activity.replays
    assert torch.cuda.current_stream(DEVICE) == torch.cuda.default_stream(DEVICE)


def test_replays_go_on_after_an_audit(monkeypatch):
    monkeypatch.setattr("apex.jit.function.AUDIT_EVERY", 6)
    compiled, activity = run_eight_times(lambda x: x + torch.randn_like(x), Compiler("it", DEVICE))
    assert compiled.is_replayed and (activity.captures, activity.replays) == (1, 3)


def test_a_graph_that_is_too_long_to_compile_is_replayed(monkeypatch, caplog):
    monkeypatch.setattr(tracing, "MOST_CALLS", 2)
    compiled, _ = run_eight_times(lambda x: x.sin().cos().exp(), Compiler("it", DEVICE))
    assert compiled.is_replayed and "it is not compiled, which is slower: it has more than 2 operators" in caplog.text


class WithCode(Compiler):
    """Its cache has this code, in the place of what Triton would have made."""

    def __init__(self, code):
        super().__init__("it", DEVICE)
        self.backend.find = lambda graph: code


def test_compiled_code_is_replayed_too():
    compiled, activity = run_eight_times(lambda x: 2 * x, WithCode(lambda inputs: [inputs[0] + inputs[0]]))
    assert compiled.is_compiled and compiled.is_replayed and activity.replays == 4


def test_when_compiled_code_fails_the_eager_function_is_replayed(caplog):
    compiled, _ = run_eight_times(lambda x: 2 * x, WithCode(lambda inputs: [inputs[0].view(3)]))
    assert not compiled.is_compiled and compiled.is_replayed and "it is not compiled" in caplog.text


def test_ranks_on_devices_of_one_model_share_their_compiled_code(monkeypatch):
    def package_for(name):
        device = torch.device(name)
        _, recorded = tracing.trace(lambda x: [x + torch.randn(2, device=device)], [torch.ones(2, device=device)])
        with closing(Compiler("it", device)) as compiler:
            return compiler.backend._path(compiler.backend._job(recorded.graph))

    first = package_for("cuda:0")
    assert package_for("cuda:1") == first != package_for("cpu")
    torch.set_deterministic_debug_mode("warn")
    assert package_for("cuda:0") != first
    torch.set_deterministic_debug_mode("default")
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "another model")
    assert package_for("cuda:0") != first
