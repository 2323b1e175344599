"""DTensors and quantised weights in a `torch.save` file are read where that can be done right, and refused if not."""

import pytest
import torch
from torch import nn

import torchkeep as tk
from tests.checkpoint.test_switching_choices import switch
from tests.cli.commands import torchkeep
from tests.processes import in_new_process
from tests.ranks import on_ranks
from tests.runs import contents
from tests.sameness import assert_same

pytestmark = pytest.mark.slow


def layers(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(128, 128), nn.Tanh(), nn.Linear(128, 128))


def _save_dtensors(folder):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

    mesh, weights = init_device_mesh("cpu", (2, 1), mesh_dim_names=("both", "alone")), layers(0).state_dict()
    layouts = {
        "whole": lambda value: distribute_tensor(value, mesh, [Replicate(), Shard(0)]),
        "shard": lambda value: distribute_tensor(value, mesh["both"], [Shard(0)]),
        "summand": lambda value: DTensor.from_local(value, mesh["both"], [Partial()]),
    }
    for name, distribute in layouts.items():
        state = {key: distribute(value) if "weight" in key else value for key, value in weights.items()}
        if torch.distributed.get_rank() == 0:
            (folder / name).mkdir()
            torch.save(state, folder / name / "step_1.pt")


def test_a_dtensor_is_read_if_it_is_whole_and_a_part_of_one_is_refused_by_name(tmp_path):
    on_ranks(2, _save_dtensors, tmp_path)
    model, expected = layers(1), contents(layers(0))
    before = contents(model)
    for name in ("shard", "summand"):
        with pytest.raises(tk.MismatchError, match=r"0\.weight.*only one rank's part"):
            tk.load_weights(model, tmp_path / name / "step_1.pt")
        assert_same(contents(model), before)
        outcome = torchkeep("import", tmp_path / name, tmp_path / "run", "--json")
        assert outcome.status != 0 and "0.weight" in str(outcome)
    tk.load_weights(model, tmp_path / "whole" / "step_1.pt")
    tk.convert(tmp_path / "whole" / "step_1.pt", tmp_path / "out.safetensors")
    assert_same(contents(model), expected)
    assert_same(dict(sorted(tk.read(tmp_path / "out.safetensors").items())), expected)


def _quantised_round_trips(folder):
    import torchao.quantization as ao
    from torchao.optim import AdamW8bit

    def quantised(config, seed):
        model = layers(seed)
        if config == "nf4":
            model[0].weight = nn.Parameter(ao.to_nf4(model[0].weight.detach()), requires_grad=False)
        else:
            ao.quantize_(model, getattr(ao, config)())
        return model

    batch = torch.randn(2, 128)
    configs = "Int8WeightOnlyConfig", "Int8DynamicActivationInt8WeightConfig", "Float8WeightOnlyConfig", "nf4"
    for config in configs:
        old, (new, whole, imported) = quantised(config, 0), (quantised(config, 1) for _ in range(3))
        (folder / config).mkdir()
        torch.save(old.state_dict(), path := folder / config / "step_1.pt")
        tk.load_weights(new, path)
        assert type(tk.read(path)["0.weight"]) is type(old[0].weight)
        whole.load_state_dict(tk.read(path), assign=True)
        assert torchkeep("import", folder / config, folder / f"run-{config}").status == 0
        tk.load_weights(imported, folder / f"run-{config}")
        assert all(torch.equal(model(batch), old(batch)) for model in (new, whole, imported)), config
    with pytest.raises(tk.MismatchError, match="other settings"):
        tk.load_weights(quantised(configs[0], 1), folder / configs[1] / "step_1.pt")

    def low_bit(seed):
        model = layers(seed)
        return {"model": model, "optimizer": AdamW8bit(model.parameters())}

    def step(state):
        state["model"](batch).square().mean().backward()
        with torch.compiler.set_stance("force_eager"):
            state["optimizer"].step()
        state["optimizer"].zero_grad()
        return contents(state["model"])

    old, new = low_bit(0), low_bit(1)
    step(old)
    torch.save({name: value.state_dict() for name, value in old.items()}, folder / "low_bit.pt")
    switch(folder / "run", new, folder / "low_bit.pt")
    assert_same(step(new), step(old))


def test_torchao_s_tensors_load_import_and_resume_once_their_class_is_imported(tmp_path):
    pytest.importorskip("torchao")
    in_new_process(_quantised_round_trips, tmp_path)


@pytest.mark.filterwarnings("ignore")
def test_torch_s_packed_weights_load_and_import(tmp_path):
    old, new, imported = (torch.ao.quantization.quantize_dynamic(layers(seed)) for seed in range(3))
    (tmp_path / "old").mkdir()
    torch.save(old.state_dict(), tmp_path / "old" / "step_1.pt")
    tk.load_weights(new, tmp_path / "old" / "step_1.pt")
    assert torchkeep("import", tmp_path / "old", tmp_path / "run").status == 0
    tk.load_weights(imported, tmp_path / "run")
    batch = torch.randn(2, 128)
    assert torch.equal(new(batch), old(batch)) and torch.equal(imported(batch), old(batch))


def _bitsandbytes_parameters(folder):
    import os

    os.environ["HF_HUB_OFFLINE"] = "1"
    from bitsandbytes.nn import Linear4bit, Linear8bitLt

    for layer in (Linear4bit(64, 64), Linear8bitLt(64, 64, has_fp16_weights=False)):
        torch.save(nn.Sequential(layer).to("cpu"), folder / "whole.pt")
        with pytest.raises(tk.UnsupportedError, match=r"0\.weight"):
            tk.convert(folder / "whole.pt", folder / "out.safetensors")


def test_the_bytes_of_a_pickled_bitsandbytes_parameter_are_not_taken_for_its_values(tmp_path):
    in_new_process(_bitsandbytes_parameters, tmp_path)
