"""An EMA that is a list of tensors loads and converts as a model."""

from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import torchkeep as tk
from tests.runs import save_once


def network(frozen=None):
    """Its layers have one shape, so shapes alone do not say which of them is frozen."""
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4))
    model[4].weight = model[0].weight
    model(torch.randn(8, 4))
    if frozen is not None:
        model[frozen].requires_grad_(False)
    return model


def average_of(model):
    """Return a list for the trainable parameters, and the state dict that it stands for."""
    shadow = [parameter.detach() + 1 for parameter in model.parameters() if parameter.requires_grad]
    state = model.state_dict(keep_vars=True)
    return shadow, {name: value.detach() + int(value.requires_grad) for name, value in state.items()}


def assert_gives(source, expected, tmp_path):
    model = network()
    tk.load_weights(model, source, part="ema")
    torch.testing.assert_close(dict(model.state_dict()), expected, rtol=0, atol=0)
    written = load_file(tk.convert(source, tmp_path / "out.safetensors", part="ema"))
    torch.testing.assert_close(written, expected, rtol=0, atol=0)


@pytest.mark.parametrize("wrap", [list, lambda shadow: {"shadow_params": shadow, "decay": torch.tensor(0.9)}])
def test_buffers_and_ties_come_from_the_model_beside_it(tmp_path, wrap):
    model = network()
    shadow, expected = average_of(model)
    weights = {f"module.{name}": value for name, value in model.state_dict().items()}
    torch.save({"state_dict": weights, "ema": wrap(shadow)}, tmp_path / "in.pt")
    assert_gives(tmp_path / "in.pt", expected, tmp_path)


@pytest.mark.parametrize("frozen", [2, 3])
def test_a_runs_optimizer_says_which_parameters_were_trained(tmp_path, run, frozen):
    model = network(frozen)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(8, 4)).sum().backward()
    optimizer.step()
    shadow, expected = average_of(model)
    ema = tk.attributes(SimpleNamespace(shadow=shadow, updates=3), "shadow", "updates")
    save_once(run, {"model": model, "optimizer": optimizer, "ema": ema})
    assert_gives(run, expected, tmp_path)


def test_shapes_that_fit_in_several_ways_need_a_model_that_is_frozen_alike(tmp_path):
    model = network(frozen=2)
    shadow, expected = average_of(model)
    torch.save({"model": model.state_dict(), "ema": shadow}, tmp_path / "in.pt")
    with pytest.raises(tk.MismatchError, match="several ways"):
        tk.convert(tmp_path / "in.pt", tmp_path / "out.pt", part="ema")
    with pytest.raises(tk.MismatchError, match="several ways"):
        tk.load_weights(network(), tmp_path / "in.pt", part="ema")
    alike = network(frozen=2)
    tk.load_weights(alike, tmp_path / "in.pt", part="ema")
    torch.testing.assert_close(dict(alike.state_dict()), expected)


def test_sorted_names_are_not_taken_for_the_order_of_the_parameters(tmp_path):
    model = nn.Sequential(*(nn.Linear(2, 2, bias=False) for _ in range(12)))
    shadow, expected = average_of(model)
    (tmp_path / "in").mkdir()
    save_file(model.state_dict(), tmp_path / "in/model.safetensors")
    torch.save(shadow, tmp_path / "in/ema.pt")
    torch.save({}, tmp_path / "in/optimizer.pt")
    with pytest.raises(tk.MismatchError, match="order"):
        tk.convert(tmp_path / "in", tmp_path / "out.pt", part="ema")
    tk.load_weights(model, tmp_path / "in", part="ema")
    torch.testing.assert_close(dict(model.state_dict()), expected)


def test_a_list_of_other_shapes_does_not_point_to_the_unaveraged_model():
    with pytest.raises(tk.MismatchError, match="shapes are not those"):
        tk.load_weights(network(), {"model": network().state_dict(), "ema": [torch.ones(9)]}, part="ema")


@pytest.mark.slow
def test_diffusers_ema_becomes_a_folder_that_diffusers_loads(tmp_path, run):
    diffusers = pytest.importorskip("diffusers")
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    model = diffusers.UNet2DModel(layers_per_block=1, norm_num_groups=4, **blocks)
    model.save_pretrained(tmp_path / "base")
    ema = diffusers.EMAModel(average_of(model)[0])
    save_once(run, {"model": model, "ema": ema})
    out = tk.convert(run, tmp_path / "out", part="ema", like=tmp_path / "base")
    ema.copy_to(model.parameters())
    torch.testing.assert_close(diffusers.UNet2DModel.from_pretrained(out).state_dict(), model.state_dict())


def test_ema_pytorchs_wrapper_gives_its_average(tmp_path):
    ema_pytorch = pytest.importorskip("ema_pytorch")
    ema, model = ema_pytorch.EMA(network(), ema_model=network()), network()
    source = {"model": ema.online_model.state_dict(), "ema": ema.state_dict()}
    tk.load_weights(model, source, part="ema")
    torch.testing.assert_close(model.state_dict(), ema.ema_model.state_dict())
    with pytest.raises(tk.MismatchError) as raised:
        tk.load_weights(nn.ModuleDict({"net": model}), source, part="ema")
    assert "online_model" not in str(raised.value).partition("try rename")[2]


def test_a_list_wins_over_the_model_that_its_holder_follows(tmp_path):
    model = network()
    shadow, expected = average_of(model)
    torch.save({"model": model.state_dict(), "ema": {"net": model.state_dict(), "shadow": shadow}}, tmp_path / "in.pt")
    assert_gives(tmp_path / "in.pt", expected, tmp_path)


def test_a_model_that_declares_its_layers_in_another_order_is_refused():
    saved, model = (nn.ModuleDict({name: nn.Linear(2, 2) for name in order}) for order in ("ab", "ba"))
    with pytest.raises(tk.MismatchError, match="another order"):
        tk.load_weights(model, {"model": saved.state_dict(), "ema": average_of(saved)[0]}, part="ema")


@pytest.mark.parametrize("copy", ["model", "backup", "online_model", None])
def test_an_average_under_names_wins_over_the_copy_beside_it(tmp_path, copy):
    model = network(frozen=2)
    shadow, expected = average_of(model)
    names = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    ema = {copy: model.state_dict()} if copy else {}
    ema |= {"decay": 0.9, "step": torch.tensor(3), "shadow": dict(zip(names, shadow, strict=True))}
    torch.save({"model": model.state_dict(), "ema": ema}, tmp_path / "in.pt")
    assert_gives(tmp_path / "in.pt", expected, tmp_path)


def test_a_layer_that_is_called_average_is_only_a_layer(tmp_path):
    weights = nn.ModuleDict({"average": nn.Linear(2, 2), "head": nn.Linear(2, 2)}).state_dict()
    torch.save({"model": weights, "ema": weights}, tmp_path / "in.pt")
    assert load_file(tk.convert(tmp_path / "in.pt", tmp_path / "out.safetensors", part="ema")).keys() == weights.keys()


def test_the_hint_for_a_file_of_ema_pytorchs_wrapper_alone_leads_to_the_average():
    wrapper = pytest.importorskip("ema_pytorch").EMA(network())
    with pytest.raises(tk.MismatchError, match=r"rename=\{'ema_model': ''\}"):
        tk.load_weights(network(), wrapper.state_dict())
