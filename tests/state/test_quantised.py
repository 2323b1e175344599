"""Tensor subclasses, and bitsandbytes' layers."""

import subprocess
import sys

import pytest
import torch
from torch import nn

import torchkeep as tk
from tests.ranks import on_ranks
from tests.runs import collected_warnings, save_once
from tests.state.restarts import assert_exact, run_until, update
from torchkeep.tools.comparing import differences

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")]
INPUTS = torch.linspace(-1, 1, 128).view(2, 64)


def quantised(config="Int8WeightOnlyConfig"):
    quantization = pytest.importorskip("torchao.quantization")
    model = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64))
    if config is not None:
        quantization.quantize_(model, getattr(quantization, config)())
    return model.eval()


@pytest.mark.parametrize(
    "config",
    ["Int8WeightOnlyConfig", "Int8DynamicActivationInt8WeightConfig", "Float8WeightOnlyConfig", "IntxWeightOnlyConfig"],
)
def test_quantised_weights_are_filled_in_place_and_read_as_themselves(run, config):
    saved, resumed, loaded = quantised(config), quantised(config), quantised(config)
    weight = resumed[0].weight
    save_once(run, {"model": saved})
    with tk.Checkpointer(run, {"model": resumed}) as ckpt:
        ckpt.resume()
    tk.load_weights(loaded, run)
    assert resumed[0].weight is weight
    assert torch.equal(resumed(INPUTS), saved(INPUTS))
    assert torch.equal(loaded(INPUTS), saved(INPUTS))
    assert torch.equal(tk.read(run)["model"]["0.weight"].dequantize(), weight.dequantize())


@pytest.mark.parametrize("config", [None, "Float8WeightOnlyConfig", "Int8DynamicActivationInt8WeightConfig"])
def test_a_model_that_is_quantised_otherwise_is_refused_unchanged(run, config):
    save_once(run, {"model": quantised()})
    model = quantised(config)
    before = model(INPUTS)
    with pytest.raises(tk.MismatchError, match=r"0\.weight.*quantise"):
        tk.load_weights(model, run)
    assert torch.equal(model(INPUTS), before)


def test_plain_weights_go_only_into_a_subclass_that_quantises_them():
    training = pytest.importorskip("torchao.prototype.quantized_training")
    plain, model = quantised(None), quantised()
    before = model(INPUTS)
    with pytest.raises(tk.MismatchError, match="and then quantise it"):
        tk.load_weights(model, plain.state_dict())
    assert torch.equal(model(INPUTS), before)

    model[0].weight = nn.Parameter(training.Int8QuantizedTrainingLinearWeight.from_float(torch.ones(64, 64)))
    tk.load_weights(model, plain.state_dict())
    assert torch.allclose(model[0].weight.dequantize(), plain[0].weight, atol=0.01)


def test_the_tools_keep_and_compare_a_subclass(tmp_path):
    model = quantised()
    tk.save(tmp_path / "saved", {"model": model})
    copy = tk.convert(tmp_path / "saved", tmp_path / "copy", to="torchkeep")
    assert '"tensor-subclasses"' in (copy / "manifest.json").read_text()
    assert differences(tmp_path / "saved", copy) == []
    model[0].weight.scale.mul_(2)
    tk.save(tmp_path / "changed", {"model": model})
    assert [each.name for each in differences(copy, tmp_path / "changed")] == ["model.0.weight.scale"]
    with pytest.raises(tk.UnsupportedError, match=r"0\.weight"):
        tk.convert(copy, tmp_path / "model.safetensors")


def test_a_subclass_is_read_and_converted_without_importing_its_package(tmp_path):
    tk.save(tmp_path / "saved", {"model": (model := quantised())})
    script = (
        "import sys, torchkeep as tk\n"
        "tk.convert('saved', 'part', part='model', to='torchkeep')\n"
        "print(tk.read('saved')['model']['0.weight'].qdata.shape, 'torchao' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout.strip() == "torch.Size([64, 64]) False"
    tk.load_weights(other := quantised(), tmp_path / "part")
    assert torch.equal(other(INPUTS), model(INPUTS))


def low_bit_training(name, rows, sharded=True, quantise_weights=False):
    import torchao.optim
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torchao.prototype.quantized_training import int8_weight_only_quantized_training
    from torchao.quantization import quantize_

    model = nn.Sequential(nn.Linear(128, rows))
    if quantise_weights:
        quantize_(model, int8_weight_only_quantized_training())
    if sharded:
        fully_shard(model, mesh=init_device_mesh("cpu", (torch.distributed.get_world_size(),)))
    optimizer = getattr(torchao.optim, name)(model.parameters(), 0.01)

    def take_step(_):
        outputs = update(model, optimizer, 128)
        if sharded:
            model.reshard()
        return outputs

    return {"model": model, "optimizer": optimizer}, take_step


# With 65 rows, only one of two ranks quantises its shard's state.
SHARDED = [("AdamW8bit", 64, False), ("AdamW4bit", 64, False), ("AdamW8bit", 65, False), ("AdamWFp8", 64, True)]


def sharded_runs(folder):
    torch.compile = lambda function, **_: function
    for index, (name, rows, weights) in enumerate(SHARDED):
        assert_exact(folder / str(index), lambda: low_bit_training(name, rows, True, weights), (2,), 4)  # noqa: B023
    state, _ = low_bit_training("AdamW4bit", 64)
    with collected_warnings(), tk.Checkpointer(folder / "whole", state) as ckpt:
        ckpt.resume()
    return state["optimizer"].state[state["model"][0].weight]["exp_avg"].to_local().dequantize()


def test_low_bit_state_resumes_when_sharded_and_is_cut_anew(tmp_path, monkeypatch):
    pytest.importorskip("torchao")
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    run_until(tmp_path / "whole", lambda: low_bit_training("AdamW4bit", 64, sharded=False), 2)
    halves = on_ranks(2, sharded_runs, tmp_path, limit=400)
    whole = tk.read(tmp_path / "whole")["optimizer"]["state"]["model.0.weight"]["exp_avg"]
    assert torch.equal(torch.cat(halves), whole.dequantize())

    for index, (name, rows, weights) in enumerate(SHARDED):
        state, take_step = low_bit_training(name, rows, False, weights)
        with collected_warnings(), tk.Checkpointer(tmp_path / str(index) / "broken", state) as ckpt:
            if rows == 65:
                with pytest.raises(tk.MismatchError, match="cannot be cut anew"):
                    ckpt.resume()
            else:
                ckpt.resume()
                moment = state["optimizer"].state[state["model"][0].weight]["exp_avg"]
                assert moment.dequantize().shape == (rows, 128)
                assert take_step(0).isfinite().all()


def four_bit(**options):
    bnb = pytest.importorskip("bitsandbytes")
    return nn.Sequential(bnb.nn.Linear4bit(64, 64, **options)).to("cpu")


@pytest.mark.parametrize("nested", [True, False])
@pytest.mark.parametrize("source", ["torchkeep", "torch.save"])
def test_a_4_bit_layer_loads_with_its_statistics(tmp_path, nested, source):
    saved, model = four_bit(quant_type="nf4", compress_statistics=nested), four_bit(quant_type="fp4")
    if source == "torchkeep":
        tk.save(tmp_path / "saved", saved)
    else:
        torch.save(saved.state_dict(), tmp_path / "saved")
    tk.load_weights(model, tmp_path / "saved")
    assert torch.equal(model(INPUTS), saved(INPUTS))


def test_a_4_bit_weight_without_its_statistics_is_refused():
    model = four_bit()
    before = model(INPUTS)
    partial = {name: value for name, value in four_bit().state_dict().items() if not name.endswith("weight.absmax")}
    with pytest.raises(tk.MismatchError, match="statistics"):
        tk.load_weights(model, partial)
    assert torch.equal(model(INPUTS), before)


@pytest.mark.parametrize(("bits", "patterns"), [(4, None), (4, ()), (4, ("*lora_*",)), (8, ())])
def test_qlora_resumes_and_its_subset_holds_nothing_of_the_base(tmp_path, bits, patterns):
    transformers, peft, _ = map(pytest.importorskip, ("transformers", "peft", "bitsandbytes"))
    sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes)).save_pretrained(tmp_path)

    def build():
        config = transformers.BitsAndBytesConfig(**{f"load_in_{bits}bit": True}, bnb_4bit_use_double_quant=True)
        base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config, device_map="cpu")
        model = peft.get_peft_model(base, peft.LoraConfig(r=2)).train()
        optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 0.1)

        def take_step(_):
            tokens = torch.randint(64, (2, 4))
            loss = model(tokens, labels=tokens).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.item()

        return {"model": model if patterns is None else tk.subset(model, *patterns), "optimizer": optimizer}, take_step

    assert_exact(tmp_path, build, (2,), 4)
    if patterns is not None:
        assert all("lora_" in name for name in tk.read(tmp_path / "broken")["model"])
