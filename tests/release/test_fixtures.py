"""What 0.1.0 stored still loads, and trains on to the weights that 0.1.0 reached.

Commit 314060d wrote the fixtures, through write.py. The pickles name private modules and attributes, so one
that moves needs an alias, and a new attribute needs a default on its class.
"""

import copy
import pickle
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from tests.release import subjects

FOLDERS = sorted(Path(__file__).with_name("fixtures").iterdir())
pytestmark = [pytest.mark.cpu_only, pytest.mark.filterwarnings("ignore::RuntimeWarning")]
each_subject = pytest.mark.parametrize("name", subjects.SUBJECTS)


@pytest.fixture(params=FOLDERS, ids=lambda folder: folder.name)
def folder(request):
    if torch.__version__ < request.param.name.partition("-torch")[2]:
        pytest.skip("PyTorch does not promise to read what a later PyTorch wrote")
    return request.param


def assert_as_released(weights, folder, name):
    assert_close(weights, torch.load(folder / "later_weights.pt")[name], rtol=1e-4, atol=1e-5)


@each_subject
@pytest.mark.parametrize("again", [lambda x: x, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_whole_pickle(folder, name, again):
    model, optimizer, _ = again(torch.load(folder / f"{name}.pickle.pt", weights_only=False))
    assert_as_released(subjects.train(model, optimizer, subjects.AFTER_LOADING), folder, name)


@each_subject
def test_state_dicts(folder, name):
    model, optimizer, _ = subjects.SUBJECTS[name]()
    weights, state = torch.load(folder / f"{name}.state.pt", weights_only=True)
    model.load_state_dict(weights)
    optimizer.load_state_dict(state)
    assert_as_released(subjects.train(model, optimizer, subjects.AFTER_LOADING), folder, name)


def test_an_exported_program(folder):
    program = torch.export.load(folder / "exported.pt2")
    assert_as_released(subjects.train_exported(program), folder, "exported")


def test_pickled_handles_still_remove_their_rules(folder):
    model, optimizer, handles = torch.load(folder / "attached.pickle.pt", weights_only=False)
    plain_model = copy.deepcopy(model)
    plain = torch.optim.AdamW(plain_model.parameters())
    for handle in handles:
        handle.remove()
    plain.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert_close(subjects.train(model, optimizer, [7]), subjects.train(plain_model, plain, [7]))

    model, _, _ = torch.load(folder / "hooked.pickle.pt", weights_only=False)
    model.handle.remove()
    (100 * model.head(torch.ones(4))).sum().backward(inputs=[bias := model.head.bias])
    assert bias.grad.min() > 99


def test_a_pickled_optimizer_undoes_a_failed_step(folder):
    model, optimizer, _ = torch.load(folder / "attached.pickle.pt", weights_only=False)
    optimizer.add_param_group({"params": [sparse := torch.zeros(1, requires_grad=True)]})
    model(subjects.batch(1)).sum().backward()
    sparse.grad, before = torch.ones(1).to_sparse(), copy.deepcopy(model.state_dict())
    with pytest.raises(RuntimeError, match="sparse"):
        optimizer.step()
    assert_close(model.state_dict(), before, rtol=0, atol=0)
