"""The private parts of torch.distributed that gradvalve relies on, in a group of one."""

import inspect

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint import state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

from gradvalve._torch import parallel

pytestmark = pytest.mark.cpu_only


@pytest.fixture
def mesh():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


def test_groups_have_names_that_a_gather_takes(mesh):
    assert parallel.groups_of(mesh) == ()
    (group,) = parallel.groups_of(init_device_mesh("cpu", (1, 1)))
    rows = parallel.gather_rows(torch.arange(2.0), group)
    assert type(rows) is torch.Tensor and rows.tolist() == [[0, 1]]


@pytest.mark.filterwarnings("ignore")
def test_the_older_fsdp_marks_its_parameters(mesh):
    layer = torch.nn.Linear(2, 2)
    assert not parallel.has_flat_shards(list(layer.parameters()))
    wrapped = FullyShardedDataParallel(layer, device_id=torch.device("cpu"))
    assert parallel.has_flat_shards(list(wrapped.parameters()))


def test_a_hook_can_run_before_a_parallel_style_unwraps_the_output(mesh):
    class Watch(list):
        def __call__(self, module, args, output):
            self.append(type(output).__name__)

    layer = torch.nn.Linear(2, 2)
    assert not parallel.is_tensor_parallel(layer)
    assert parallel.is_tensor_parallel(parallelize_module(layer, mesh, ColwiseParallel()))
    layer.register_forward_hook(seen := Watch())
    layer(torch.ones(2))
    parallel.run_first(layer, Watch)
    layer(torch.ones(2))
    assert seen == ["Tensor", "DTensor"]


def test_the_loader_of_full_checkpoints_has_its_arguments_by_these_names():
    assert {"state_dict", "info"} <= set(inspect.signature(state_dict._load_optim_state_dict).parameters)
