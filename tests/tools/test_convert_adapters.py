"""A LoRA model's checkpoint becomes a folder that PEFT loads."""

import pytest
import torch
from torch import nn

import torchkeep as tk
from tests.cli.commands import torchkeep
from tests.tools.families import assert_same_tensors, build, logits

peft = pytest.importorskip("peft")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning:peft")]

TOKENS = torch.arange(6)


def base():
    torch.manual_seed(0)
    model = nn.Sequential()
    for name, layer in {"table": nn.Embedding(6, 4), "stem": nn.Linear(4, 4), "head": nn.Linear(4, 3)}.items():
        model.add_module(name, layer)
    return model


def trained(name="default", **options):
    config = peft.LoraConfig(**{"r": 2, "target_modules": ["stem"], **options})
    model = peft.get_peft_model(base(), config, name)
    for parameter in model.parameters():
        if parameter.requires_grad:
            nn.init.normal_(parameter)
    return model, config


def assert_loads_as(folder, model):
    assert sorted(path.name for path in folder.iterdir()) == ["adapter_config.json", "adapter_model.safetensors"]
    assert torch.equal(peft.PeftModel.from_pretrained(base(), folder)(TOKENS), model(TOKENS))


@pytest.mark.parametrize("selection", [tk.subset, lambda model: model], ids=["subset", "whole"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"name": "french"},
        {"modules_to_save": ["head"]},
        {"use_dora": True},
        {"bias": "all"},
        {"target_modules": ["table", "stem"]},
    ],
    ids=str,
)
def test_a_run_that_has_the_adapters_config_needs_no_other(run, tmp_path, selection, options):
    model, config = trained(**options)
    with tk.Checkpointer(run, {"model": selection(model)}, config=config) as ckpt:
        ckpt.save(1)
    assert torchkeep("convert", run, tmp_path / "out", "--to", "hf").status == 0
    assert_loads_as(tmp_path / "out", model)


def test_the_config_may_be_a_mapping_or_a_folder_or_lie_beside_the_source(tmp_path):
    model, config = trained()
    tk.save(tmp_path / "saved", {"model": tk.subset(model)})
    config.save_pretrained(tmp_path / "config")
    for given in (config.to_dict(), tmp_path / "config"):
        assert_loads_as(tk.convert(tmp_path / "saved", tmp_path / "out", config=given, force=True), model)
    assert_loads_as(tk.average([tmp_path / "out"] * 2, tmp_path / "mean", to="hf"), model)


def test_one_of_two_adapters_must_be_chosen(tmp_path):
    model, config = trained()
    model.add_adapter("other", peft.LoraConfig(target_modules=["stem"]))
    tk.save(tmp_path / "saved", model)
    with pytest.raises(tk.UsageError, match="one adapter"):
        tk.convert(tmp_path / "saved", tmp_path / "out", config=config.to_dict())
    assert_loads_as(tk.convert(tmp_path / "saved", tmp_path / "out", config=config.to_dict(), only="*.default*"), model)


@pytest.mark.parametrize(
    ("adapted", "config", "message"),
    [
        (True, None, "needs its adapter_config.json"),
        (True, {"model_type": "gpt2"}, "needs its adapter_config.json"),
        (True, {"peft_type": "IA3"}, "the weights are not"),
        (True, {"peft_type": "ADALORA"}, "call its save_pretrained"),
        (False, {"peft_type": "LORA"}, "the weights are not"),
    ],
)
def test_a_folder_that_would_load_with_fresh_weights_is_refused(tmp_path, adapted, config, message):
    tk.save(tmp_path / "saved", trained()[0] if adapted else base())
    with pytest.raises(tk.UsageError, match=message):
        tk.convert(tmp_path / "saved", tmp_path / "out", to="hf", config=config)
    assert not (tmp_path / "out").exists()


LAYERS = {"target_modules": ["q_proj", "down_proj"]}
PROMPT = {"num_virtual_tokens": 3, "task_type": "CAUSAL_LM"}


def tuned(method, options):
    model = peft.get_peft_model(build("llama"), getattr(peft, f"{method}Config")(**options))
    for parameter in model.parameters():
        if parameter.requires_grad:
            nn.init.normal_(parameter, std=0.2)
    return model


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("IA3", {**LAYERS, "feedforward_modules": ["down_proj"], "modules_to_save": ["lm_head"]}),
        ("LoHa", LAYERS),
        ("LoKr", LAYERS),
        ("OFT", {**LAYERS, "oft_block_size": 4}),
        ("FourierFT", {**LAYERS, "n_frequency": 5}),
        ("Vera", {**LAYERS, "r": 2}),
        ("PromptTuning", PROMPT),
        ("PrefixTuning", PROMPT),
    ],
)
def test_another_method_of_peft_is_written_as_peft_writes_it(run, tmp_path, method, options):
    model = tuned(method, options)
    with tk.Checkpointer(run, {"model": model}, config=model.peft_config["default"]) as ckpt:
        ckpt.save(1)
    with pytest.raises(tk.UsageError, match=r"add --only '\*\.default'"):
        tk.convert(run, tmp_path / "ours", to="hf")
    ours = tk.convert(run, tmp_path / "ours", to="hf", only="*.default")
    model.save_pretrained(tmp_path / "theirs")
    assert_same_tensors(ours, tmp_path / "theirs")
    assert torch.equal(logits(peft.PeftModel.from_pretrained(build("llama"), ours)), logits(model))


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("PromptEncoder", {**PROMPT, "encoder_hidden_size": 4}),
        ("PrefixTuning", {**PROMPT, "prefix_projection": True, "encoder_hidden_size": 4}),
        ("AdaLora", {**LAYERS, "total_step": 9}),
    ],
)
def test_a_method_that_needs_the_model_is_refused_with_a_way_that_works(run, tmp_path, method, options):
    model = tuned(method, options)
    with tk.Checkpointer(run, {"model": tk.subset(model)}, config=model.peft_config["default"]) as ckpt:
        ckpt.save(1)
    with pytest.raises(tk.UsageError, match="load_weights"):
        tk.convert(run, tmp_path / "out", to="hf")
    fresh = tuned(method, options).apply(
        lambda module: [one.data.mul_(1 - one.requires_grad) for one in module.parameters()]
    )
    tk.load_weights(fresh, run)
    assert torch.equal(logits(fresh), logits(model))
