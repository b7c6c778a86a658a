"""The simulated device keeps CUDA's rules. Without that, the other cases would prove nothing."""

import pytest
import torch

from tests.support.simulated_cuda.streams import watching


@pytest.mark.parametrize("other", ["cpu", "cuda:0"])
@pytest.mark.parametrize("operator", [torch.add, torch.mm, lambda *both: torch.cat(both), torch.nn.functional.linear])
def test_it_refuses_mixed_devices(operator, other):
    with pytest.raises(RuntimeError, match="same device"):
        operator(torch.ones(2, 2, device="cuda:1"), torch.ones(2, 2, device=other))


def test_it_refuses_numpy():
    with pytest.raises(TypeError, match="cuda:1"):
        torch.ones(2, device="cuda:1").numpy()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.sum().item(),
        lambda x: x.cpu(),
        lambda x: x[x > 0],
        lambda x: x[[0, 1]],
        lambda x: x.new_tensor([1, 2]),
        lambda x: torch.ones(2).to(x.device, non_blocking=True),
    ],
)
def test_it_counts_waits(function):
    x = torch.ones(2, device="cuda:1")
    with watching() as activity:
        function(x)
    assert activity.waits


def test_an_asynchronous_copy_reaches_the_host_only_with_a_wait():
    with watching() as activity:
        copy = torch.ones(2).pin_memory().to("cuda", non_blocking=True).to("cpu", non_blocking=True)
        event = torch.cuda.current_stream().record_event()
        assert not activity.waits and not event.query() and copy.tolist() != [1, 1]
        event.synchronize()
    assert activity.waits == {"event": 1} and event.query() and copy.tolist() == [1, 1]


def test_a_capture_computes_nothing_and_a_replay_keeps_to_what_was_captured():
    total, factor, graph = torch.ones(2, device="cuda"), torch.tensor(3.0), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
        result = total.add_(1) * factor
    assert total.tolist() == [1, 1]
    factor.zero_()
    graph.replay()
    graph.replay()
    assert (total.tolist(), result.tolist()) == ([3, 3], [9, 9])


def test_it_notes_what_would_not_repeat():
    images = torch.ones(1, 1, 3, 3, device="cuda", requires_grad=True)
    with watching() as activity:
        torch.nn.functional.adaptive_max_pool2d(images, 2).sum().backward()
        images.flatten().gather(0, torch.zeros(2, dtype=torch.int64, device="cuda")).sum().backward()
    assert activity.unrepeatable == {"adaptive_max_pool2d_backward", "scatter_add"}
