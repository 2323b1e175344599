import os
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import torchkeep as tk
from tests.processes import Child


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.norm, self.unused = nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Linear(3, 1)

    def forward(self, batch):
        return self.norm(self.used(batch))


def on_two_ranks(directory, function):
    children = [Child(_in_group, directory, rank, function) for rank in range(2)]
    return [child.result() for child in children]


def _in_group(directory, rank, function):
    os.environ.update(GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo", LOCAL_RANK=str(rank))
    dist.init_process_group("gloo", init_method=(directory / "group").as_uri(), rank=rank, world_size=2)
    result = function()
    dist.barrier()
    dist.destroy_process_group()
    return result


def test_frozen_parameters_are_in_the_total_alone_and_buffers_in_neither():
    model = Branches()
    model.used.requires_grad_(False)
    count = tk.count_parameters(model)
    assert (count.total, count.trainable) == (25, 10)
    assert str(count) == "25 parameters, 10 trainable (40%)"


def test_tied_weights_and_a_layer_used_twice_count_once():
    embedding, head = nn.Embedding(10, 4), nn.Linear(4, 10, bias=False)
    head.weight = embedding.weight
    assert tk.count_parameters(nn.Sequential(embedding, head, head)).total == 40


def test_a_model_is_counted_without_its_values_or_without_parameters():
    huge = nn.Linear(100_000, 100_000, bias=False, device="meta")
    assert str(tk.count_parameters(huge)) == "10,000,000,000 parameters, 10,000,000,000 trainable (100%)"
    assert str(tk.count_parameters(nn.ReLU())) == "0 parameters, 0 trainable"


def test_lazy_parameters_are_left_out_with_a_warning_until_they_have_a_shape():
    model = nn.Sequential(nn.Linear(4, 3), nn.LazyLinear(2))
    with pytest.warns(tk.TorchkeepWarning, match=r"1\.weight"):
        assert tk.count_parameters(model).total == 15
    model(torch.ones(1, 4))
    assert tk.count_parameters(model).total == 23


def count_sharded():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(nn.Linear(4, 3), mesh=init_device_mesh("cpu", (2,)))
    with pytest.raises(tk.UsageError, match="sharded"):
        tk.prepare_model(model, "cpu")
    return tk.count_parameters(model).total, model.weight.to_local().numel()


def test_unevenly_sharded_parameters_count_whole_on_every_rank(tmp_path):
    assert on_two_ranks(tmp_path, count_sharded) == [(15, 8), (15, 4)]


def test_without_a_group_the_model_is_only_moved():
    model = Branches()
    assert tk.prepare_model(model, find_unused_parameters=True) is model
    assert type(model.norm) is nn.BatchNorm1d
    expected = torch.accelerator.current_accelerator().type if torch.accelerator.is_available() else "cpu"
    assert model.used.weight.device.type == expected


def train_prepared():
    plain = Branches()
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.1)
    model = tk.prepare_model(plain, "cpu", find_unused_parameters=True)
    assert isinstance(model, DistributedDataParallel)
    assert tk.prepare_model(model, "cpu") is model
    assert tk.count_parameters(model).total == 25
    frozen = Branches().requires_grad_(False)
    assert tk.prepare_model(frozen, "cpu") is frozen
    with pytest.raises(tk.UsageError, match="Run a batch"):
        tk.prepare_model(nn.LazyLinear(2), "cpu")
    before = plain.used.weight.tolist()
    for _ in range(3):
        optimizer.zero_grad()
        (model(torch.randn(8, 4)) - torch.randn(8, 3)).square().mean().backward()
        optimizer.step()
    return before, plain.used.weight.tolist()


def test_ranks_with_different_data_and_an_unused_layer_train_one_model(tmp_path):
    first, second = on_two_ranks(tmp_path, train_prepared)
    assert first == second
    assert first[0] != first[1]


def prepare_on_accelerator(directory, sync_batchnorm):
    dist.init_process_group(init_method=(directory / "group").as_uri(), rank=0, world_size=1)
    model = tk.prepare_model(Branches(), sync_batchnorm=sync_batchnorm, find_unused_parameters=True)
    model(torch.randn(8, 4)).sum().backward()
    dist.destroy_process_group()
    return type(model.module.norm), model.module.used.weight.grad.device.type


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(("sync", "norm"), [(True, nn.SyncBatchNorm), (False, nn.BatchNorm1d)])
def test_on_a_gpu_batchnorm_is_synchronised_unless_declined(tmp_path, sync, norm):
    assert Child(prepare_on_accelerator, tmp_path, sync).result() == (norm, "cuda")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tk.count_parameters(Branches().state_dict()), "Module"),
        (lambda: tk.prepare_model(Branches), "Module"),
        (lambda: tk.prepare_model(Branches(), find_unused=True), "no option find_unused.*find_unused_parameters"),
        (lambda: tk.prepare_model(Branches(), "gpu"), "'gpu' is not a device"),
        (lambda: tk.prepare_model(Branches(), "cuda:99"), "cuda"),
        (lambda: tk.prepare_model(Branches().to("meta")), "to_empty"),
    ],
)
def test_a_wrong_argument_is_named(call, message):
    with pytest.raises(tk.UsageError, match=message):
        call()
