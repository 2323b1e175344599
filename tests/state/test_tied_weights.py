"""Two different saved tensors never go into one tied tensor, whichever way they are loaded."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import torchkeep as tk
from tests.ranks import on_ranks
from tests.runs import contents, save_once
from tests.sameness import assert_same


def pair(tied):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    if tied:
        model[1].weight = model[0].weight
    return model


def resume(run, state, **options):
    with tk.Checkpointer(run, state) as ckpt:
        return ckpt.resume(**options)


ARRANGEMENTS = {
    "one module": lambda model: {"model": model},
    "two entries": lambda model: {"encoder": model[0], "decoder": model[1]},
    "a list of modules": lambda model: {"layers": list(model)},
    "a module and a tensor": lambda model: {"encoder": model[0], "weight": model[1].weight},
    "a module and a dict": lambda model: {"encoder": model[0], "extra": {"weight": model[1].weight}},
    "per rank": lambda model: {"encoder": model[0], "decoder": tk.per_rank(model[1])},
}


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
def test_a_resume_refuses_different_values_for_a_tied_weight(run, arrangement, strict):
    arrange = ARRANGEMENTS[arrangement]
    save_once(run, arrange(pair(tied=False)))
    model = pair(tied=True)
    before = contents(model)
    with pytest.raises(tk.MismatchError, match=r"ties \S*weight to \S*weight.*without="):
        resume(run, arrange(model), strict=strict)
    assert_same(contents(model), before)


@pytest.mark.filterwarnings("ignore:.*NaN or infinite")
@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
def test_equal_values_for_a_tied_weight_resume_even_with_a_nan(run, arrangement):
    arrange = ARRANGEMENTS[arrangement]
    saved = pair(tied=False)
    saved[0].weight.data[0, 0] = torch.nan
    saved[1].weight.data.copy_(saved[0].weight)
    save_once(run, arrange(saved))
    model = pair(tied=True)
    resume(run, arrange(model))
    torch.testing.assert_close(model[1].weight, saved[1].weight, rtol=0, atol=0, equal_nan=True)


def test_another_tool_s_file_is_refused_for_a_tie_between_two_entries(run, tmp_path):
    arrange = ARRANGEMENTS["two entries"]
    torch.save({name: layer.state_dict() for name, layer in arrange(pair(tied=False)).items()}, tmp_path / "old.pt")
    with pytest.raises(tk.MismatchError, match=r"ties encoder\.weight to decoder\.weight"):
        resume(run, arrange(pair(tied=True)), initial=tmp_path / "old.pt")


def test_the_advice_of_the_refusal_works(run):
    saved = pair(tied=False)
    path = save_once(run, {"model": saved, "progress": {"tokens": 3}})
    model, progress = pair(tied=True), {}
    resume(run, {"model": model, "progress": progress}, without=["model"])
    tk.load_weights(model, path, skip=["1.weight"])
    assert torch.equal(model[1].weight, saved[0].weight)
    assert progress == {"tokens": 3}


def resume_sharded(run):
    model = fully_shard(pair(tied=True), mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    with pytest.raises(tk.MismatchError, match="ties"):
        resume(run, {"model": model}, strict=False)


@pytest.mark.slow
def test_all_ranks_refuse_a_difference_in_one_rank_s_shard(run):
    saved = pair(tied=False)
    saved[1].weight.data[:3] = saved[0].weight.data[:3]
    save_once(run, {"model": saved})
    on_ranks(2, resume_sharded, run)


def test_a_tensor_that_two_entries_share_is_compared_by_its_hashes(run, monkeypatch):
    model = nn.Linear(4, 4)
    save_once(run, {"model": model, "again": nn.Sequential(model)})
    monkeypatch.setattr("torchkeep.state.plan._read_part", pytest.fail)
    other = nn.Linear(4, 4)
    with tk.Checkpointer(run, {"model": other, "again": nn.Sequential(other)}) as ckpt:
        ckpt.resume()
    assert torch.equal(other.weight, model.weight)
