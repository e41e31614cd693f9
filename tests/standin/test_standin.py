"""The stand-in behaves as a GPU does. With `--device cuda`, those that a real one can answer are put to it."""

import threading

import pytest
import torch

from tests import standin
from tests.standin import lacks
from tests.standin.graphs import captured
from tests.waiting import no_waiting

pytestmark = pytest.mark.accelerator
only_the_stand_in = pytest.mark.skipif("standin.state.mode is None", reason="it asks the stand-in itself")


@pytest.mark.parametrize(
    "work",
    [
        lambda x: x + torch.ones(2, device="cpu"),
        lambda x: torch.cat([x, torch.ones(2, device="cpu")]),
        lambda x: torch.ones((), device="cpu").add_(x[0]),
        lambda x: x.normal_(generator=torch.Generator("cpu")),
        lambda x: x.cpu().normal_(generator=torch.Generator(x.device)),
        lambda x: x.long()[None] @ x.long()[:, None],
        lambda x: x.numpy(),
    ],
)
def test_what_a_gpu_refuses(work):
    with pytest.raises((RuntimeError, TypeError), match="device|not implemented"):
        work(torch.ones(2))


WAITS = [
    lambda x: x[0].item(),
    lambda x: bool(x.any()),
    lambda x: x.cpu(),
    lambda x: x.copy_(torch.ones(2, device="cpu")),
    lambda x: x.nonzero(),
    lambda x: x[x > 0],
    lambda x: x.index_put_((x > 0,), x + 1),
]


@pytest.mark.parametrize("work", WAITS)
def test_a_wait_can_be_forbidden(work, device):
    x = torch.ones(2)
    with pytest.raises(RuntimeError, match="synchronizing"), no_waiting(device):
        work(x)


@only_the_stand_in
@pytest.mark.parametrize("work", WAITS)
def test_a_wait_is_counted_once(work):
    x, before = torch.ones(2), standin.waits()
    work(x)
    assert standin.waits() == before + 1


def test_a_number_from_the_host_is_no_wait(device):
    x, two = torch.ones(2), torch.tensor(2.0, device="cpu")
    with no_waiting(device):
        y = (x * two).masked_fill(x < 0, 5)[torch.arange(1)]
    assert y.tolist() == [2]


def test_a_quotient_by_a_number_is_a_product():
    x = torch.arange(1000.0)
    assert torch.equal(x / 3, x * (1 / 3)) and not torch.equal(x / 3, x / torch.tensor(3.0))
    assert torch.equal(x.clone().div_(3), x / 3)


def test_lazy_conjugates_and_negations_are_resolved():
    z = torch.tensor([1 + 2j]).conj()
    assert (z * 2).tolist() == [2 - 4j] and (z.imag * 2).tolist() == [-4]


def test_backward_runs_on_another_thread():
    x, threads = torch.ones(2, requires_grad=True), []
    x.register_hook(lambda _: threads.append(threading.get_ident()))
    x.sum().backward()
    assert len(threads) == 1 and threads != [threading.get_ident()]


def test_the_device_has_random_numbers_of_its_own(device):
    on_the_host, first = torch.get_rng_state(), torch.rand(4)
    assert torch.equal(torch.get_rng_state(), on_the_host) and not torch.equal(torch.rand(4), first)
    assert not torch.equal(torch.rand(4, device="cpu"), first.cpu())
    assert torch.equal(torch.rand(4, generator=torch.Generator(device).manual_seed(0)), first)


def test_a_replay_repeats_the_kernels_and_no_python(device):
    x, total, calls = torch.ones(2), torch.zeros(2), []

    def work():
        calls.append(None)
        total.add_(x * len(calls))

    replay = captured(work, device)
    assert total.tolist() == [0, 0]
    replay()
    x.fill_(5)
    replay()
    assert total.tolist() == [6, 6] and len(calls) == 1


@only_the_stand_in
def test_a_read_cannot_be_captured(device):
    with pytest.raises(RuntimeError, match="synchronizing"):
        captured(torch.ones(()).item, device)
    assert not torch.sim.is_current_stream_capturing()


@only_the_stand_in
def test_temporaries_are_measured():
    x = torch.ones(1000)
    assert standin.peak_bytes(lambda: x.mul_(x)) == 0
    assert standin.peak_bytes(lambda: x.sin().cos()) == 8000


@only_the_stand_in
def test_only_the_mode_like_mps_lacks_float64():
    if standin.state.mode == "sim-mps":
        with pytest.raises(TypeError, match="does not support float64"):
            torch.ones(1).double()
    else:
        assert torch.ones(1).double().add(1e-12).item() > 1


def test_a_mismatch_is_not_taken_for_a_lack():
    with pytest.raises(AssertionError, match="not close"):
        torch.testing.assert_close(torch.ones(2), torch.zeros(2))
    assert repr(torch.tensor(0.5)).startswith("tensor(0.5000, device=")
    assert lacks.shown_by(AssertionError("'Sparsesim' backend")) is None
