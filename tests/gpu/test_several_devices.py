"""Each case has a new process, which has touched no device yet."""

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import DeviceMesh, DTensor
from torch.utils._python_dispatch import TorchDispatchMode

import torchkeep as tk
from tests.gpu.devices import devices_touched, imitation_only, on_gpu, record, train, two_devices
from tests.processes import in_new_process
from tests.ranks import on_ranks
from tests.runs import collected_warnings

pytestmark = two_devices


def _run(run, model_devices, current=None, **options):
    """Resume, train, save and train on. Returns the losses after step 1, the devices touched and the warnings."""
    if current is not None:
        torch.cuda.set_device(current)
    parts = [on_gpu(device) for device in model_devices]
    with collected_warnings() as warnings, tk.Checkpointer(run, {"parts": parts}, **options) as ckpt:
        if ckpt.resume().step == 0:
            for part in parts:
                train(part)
            ckpt.save(1)
        losses = [train(part) for part in parts]
    return losses, devices_touched(), warnings


@pytest.mark.parametrize("options", [{}, {"background": False}, {"overlap": True}])
@pytest.mark.parametrize("current", [None, 1])
def test_a_model_on_the_second_device_resumes_exactly_and_leaves_the_first_alone(run, current, options):
    unbroken = in_new_process(_run, run, ["cuda:1"], current, **options)
    assert in_new_process(_run, run, ["cuda:1"], current, **options) == unbroken
    assert unbroken[1:] == ([1], [])


def test_a_model_across_two_devices_resumes_exactly(run):
    assert in_new_process(_run, run, ["cuda:0", "cuda:1"]) == in_new_process(_run, run, ["cuda:0", "cuda:1"])


@pytest.mark.parametrize("current", [None, 1])
def test_a_run_that_moves_to_another_device_takes_its_random_numbers_along(run, current):
    losses, _, _ = in_new_process(_run, run, ["cuda:1"], current)
    assert in_new_process(_run, run, ["cuda:0"]) == (losses, [0], [])


def _move_after_resuming(run):
    state = on_gpu("cpu")
    with tk.Checkpointer(run, state) as ckpt:
        is_first = ckpt.resume().step == 0
        state["model"].to("cuda:1")
        if is_first:
            torch.rand(1, device="cuda:1")
            ckpt.save(1)
    return train(state)


def test_a_model_that_goes_to_its_device_only_after_the_resume_continues_exactly(run):
    assert in_new_process(_move_after_resuming, run) == in_new_process(_move_after_resuming, run)


def test_a_run_that_moves_to_fewer_devices_is_warned(run):
    in_new_process(_run, run, ["cuda:0", "cuda:1"])
    _, _, (warning,) = in_new_process(_run, run, ["cuda:1", "cuda:1"], 1)
    assert "generators of 2 CUDA devices, and this process uses 1" in warning


def _keep_a_memory(run, model_device, memory_devices):
    state = on_gpu(model_device) | {"memory": []}
    with tk.Checkpointer(run, state) as ckpt:
        if ckpt.resume().step == 0:
            state["memory"] += [torch.ones(2, device=device) for device in memory_devices]
            ckpt.save(1)
    return [str(tensor.device) for tensor in state["memory"]]


@pytest.mark.parametrize(("model", "memory"), [("cuda:0", ["cuda:1", "cpu", "cuda:0"]), ("cuda:1", ["cuda:1"])])
def test_a_tensor_that_the_script_has_not_made_yet_comes_back_to_its_own_device(run, model, memory):
    in_new_process(_keep_a_memory, run, model, memory)
    assert in_new_process(_keep_a_memory, run, model, []) == memory


def _save_an_average(run, difference):
    rank = torch.distributed.get_rank()
    torch.cuda.set_device(rank)
    average = nn.Linear(1024, 1024, bias=False, device="cuda").requires_grad_(False)
    average.weight.fill_(1.0)
    average.weight[700, 701] += difference * rank
    with collected_warnings() as warnings, tk.Checkpointer(run, {"average": average}) as ckpt:
        record.bytes_copied_to_host = 0
        ckpt.save(1)
    return record.bytes_copied_to_host >> 20, len(warnings), devices_touched()


@imitation_only
def test_an_average_outside_ddp_comes_to_the_host_only_on_the_rank_that_writes_it(run):
    assert on_ranks(2, _save_an_average, run, 0.0) == [(4, 0, [0]), (0, 0, [1])]


@imitation_only
def test_one_bit_that_differs_between_the_ranks_is_noticed_on_the_gpu(run):
    assert on_ranks(2, _save_an_average, run, 2.0**-23) == [(4, 1, [0]), (4, 1, [1])]


class GathersAsNccl(TorchDispatchMode):
    """The imitation has no NCCL. This gathers over gloo, and refuses a tensor on the CPU as NCCL does."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        if "all_gather_into_tensor" in function.name():
            shard, count, _ = args
            assert shard.is_cuda, "No backend type associated with device type cpu"
            gathered = [torch.empty_like(shard, device="cpu") for _ in range(count)]
            torch.distributed.all_gather(gathered, shard.cpu())
            return torch.cat(gathered).to(shard.device)
        return function(*args, **(kwargs or {}))


def _resume_a_subset_that_is_offloaded(run, base):
    torch.cuda.set_device(torch.distributed.get_rank())
    model = nn.Linear(4, 4)
    nn.init.constant_(model.weight, base).requires_grad_(False)
    fully_shard(
        model, mesh=DeviceMesh.from_group(torch.distributed.group.WORLD, "cuda"), offload_policy=CPUOffloadPolicy()
    )
    assert model.weight.to_local().is_cpu
    with GathersAsNccl(), tk.Checkpointer(run, {"model": tk.subset(model)}) as ckpt:
        step = ckpt.resume().step
        ckpt.save(step + 1)
    return step


@imitation_only
def test_a_subset_under_fsdp2_with_cpu_offload_resumes_onto_its_own_base_alone(run):
    assert [on_ranks(2, _resume_a_subset_that_is_offloaded, run, 1.0) for _ in range(2)] == [[0, 0], [1, 1]]
    with pytest.raises(tk.TorchkeepError, match="another base model"):
        on_ranks(2, _resume_a_subset_that_is_offloaded, run, 2.0)
