"""`--merge` gives the very tensors that PEFT's `merge_and_unload` and `save_pretrained` do."""

import json
import sys
import warnings
from collections import OrderedDict

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import torchkeep as tk
from benchmarks.groups.memory import watch_peak
from tests.cli.commands import torchkeep
from tests.tools.families import TEXT, assert_same_tensors, build, logits, tensors_in

peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning:peft")]

ATTENTION = {"target_modules": ["q_proj", "v_proj"]}
EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def adapted(model, **options):
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 2, "lora_alpha": 3, **options}))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) / 4
    return model


def load_base(folder, class_name=None, tokens=None, **settings):
    class_name = class_name or json.loads((folder / "config.json").read_text())["architectures"][0]
    model = getattr(transformers, class_name).from_pretrained(folder, **settings)
    if tokens:
        model.resize_token_embeddings(tokens, mean_resizing=False)
    return model


def train_and_merge_with_peft(folder, family, options, dtype=torch.float32, **loading):
    """Leave a base, PEFT's adapter, PEFT's merge, and checkpoints of the subset and of the whole model."""
    build(family).to(dtype).save_pretrained(folder / "base")
    model = adapted(load_base(folder / "base", **loading), **options)
    model.save_pretrained(folder / "adapter")
    for name, entry in {"subset": tk.subset(model), "whole": model}.items():
        with tk.Checkpointer(folder / name, {"model": entry}, config=model.peft_config["default"]) as ckpt:
            ckpt.save(1)
    loaded = peft.PeftModel.from_pretrained(load_base(folder / "base", **loading), folder / "adapter")
    loaded.merge_and_unload().save_pretrained(folder / "theirs")
    return model


def settings_in(folder):
    """`from_pretrained` repeats the dtype in the configs of a model's parts, so those are left out."""
    config = json.loads((folder / "config.json").read_text())
    return {key: value for key, value in config.items() if not key.endswith("_config")}


def assert_merges_as_peft(folder, sources=("adapter", "subset", "whole")):
    for source in sources:
        ours = tk.convert(folder / source, folder / f"from-{source}", like=folder / "base", merge=True)
        assert_same_tensors(ours, folder / "theirs")
        assert settings_in(ours) == settings_in(folder / "theirs")
        assert not {"adapter_config.json", "README.md"} & {path.name for path in ours.iterdir()}


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"target_modules": "all-linear", "use_rslora": True, "rank_pattern": {"k_proj": 4}}),
        ("llama", {**ATTENTION, "use_dora": True, "alpha_pattern": {"v_proj": 7}}),
        ("llama", {"target_modules": ["embed_tokens", "lm_head"], "modules_to_save": ["norm"]}),
        ("llama", {**ATTENTION, "init_lora_weights": "pissa"}),
        ("llama", {**ATTENTION, "init_lora_weights": "olora"}),
        ("qwen2-tied", {**ATTENTION, "lora_bias": True}),
        ("qwen2-tied", {**ATTENTION, "bias": "all", "modules_to_save": ["lm_head"]}),
        ("qwen2-tied", {**ATTENTION, "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("qwen2-tied", {**ATTENTION, "trainable_token_indices": [3, 9]}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj"]}),
        ("mixtral", EXPERTS),
        ("llava", {"target_modules": ["q_proj", "patch_embedding"]}),
    ],
    ids=str,
)
def test_a_merge_equals_pefts(tmp_path, family, options):
    train_and_merge_with_peft(tmp_path, family, options)
    assert_merges_as_peft(tmp_path)


@pytest.mark.parametrize("options", [ATTENTION, {**ATTENTION, "use_dora": True}], ids=["lora", "dora"])
def test_a_merge_rounds_as_pefts_in_half_precision(tmp_path, options):
    train_and_merge_with_peft(tmp_path, "llama", options, torch.bfloat16)
    assert_merges_as_peft(tmp_path)


def test_an_adapter_may_bring_another_head(tmp_path):
    loading = {"class_name": "LlamaForSequenceClassification", "num_labels": 3}
    train_and_merge_with_peft(tmp_path, "llama", {**ATTENTION, "task_type": "SEQ_CLS"}, **loading)
    with pytest.warns(tk.TorchkeepWarning, match=r"no place for lm_head\.weight"):
        assert_merges_as_peft(tmp_path)


def test_an_adapter_on_a_tied_weight_is_merged_as_by_peft_with_a_warning(tmp_path):
    train_and_merge_with_peft(tmp_path, "qwen2-tied", {"target_modules": ["embed_tokens", "lm_head"]})
    with pytest.warns(tk.TorchkeepWarning, match="are tied"):
        assert_merges_as_peft(tmp_path)


@pytest.mark.parametrize(
    ("family", "options"),
    [("llama", {}), ("qwen2-tied", {}), ("qwen2-tied", {"modules_to_save": ["embed_tokens"]})],
    ids=str,
)
def test_resized_embeddings_are_kept(tmp_path, family, options):
    model = train_and_merge_with_peft(tmp_path, family, ATTENTION | options, tokens=44)
    assert_merges_as_peft(tmp_path)
    for source in ("subset", "whole"):
        ours = tk.convert(tmp_path / source, tmp_path / f"adapter-of-{source}", to="hf")
        loaded = peft.PeftModel.from_pretrained(load_base(tmp_path / "base", tokens=44), ours)
        assert torch.equal(logits(loaded), logits(model))


@pytest.mark.parametrize("options", [{"use_dora": True}, {"trainable_token_indices": [3, 9]}], ids=str)
def test_an_adapter_has_pefts_names_and_leaves_out_an_unchanged_base(tmp_path, options):
    model = train_and_merge_with_peft(tmp_path, "qwen2-tied", ATTENTION | options)
    for source in ("subset", "whole"):
        assert_same_tensors(tk.convert(tmp_path / source, tmp_path / f"of-{source}", to="hf"), tmp_path / "adapter")
    fresh = adapted(load_base(tmp_path / "base"), **ATTENTION, **options)
    tk.load_weights(fresh, tmp_path / "adapter")
    assert torch.equal(logits(fresh), logits(model))


def test_a_trained_weight_of_the_base_is_kept_and_the_runs_tokenizer_wins_in_a_merge(tmp_path, run):
    model = train_and_merge_with_peft(tmp_path, "llama", ATTENTION)
    model.base_model.model.model.norm.weight.data += 1
    (tmp_path / "base/vocab.txt").write_text("base")
    files = {"adapter_config.json": (tmp_path / "adapter/adapter_config.json").read_bytes(), "tokenizer.json": b"{}"}
    files["config.json"] = (tmp_path / "base/config.json").read_bytes()
    with tk.Checkpointer(run, {"model": model, "pretrained": files}) as ckpt:
        ckpt.save(1)
    adapter = tk.convert(run, tmp_path / "out", to="hf")
    assert sorted(path.stem for path in adapter.iterdir()) == ["adapter_config", "adapter_model", "tokenizer"]
    assert tensors_in(adapter).keys() - tensors_in(tmp_path / "adapter").keys() == {
        "base_model.model.model.norm.weight"
    }
    assert torchkeep("diff", tmp_path / "subset", tmp_path / "adapter").status == 0

    assert torchkeep("convert", adapter, tmp_path / "merged", "--like", tmp_path / "base", "--merge").status == 0
    assert sorted(path.stem for path in (tmp_path / "merged").iterdir()) == [
        *("config", "generation_config", "model", "tokenizer")
    ]
    torch.testing.assert_close(logits(load_base(tmp_path / "merged")), logits(model))


def test_a_model_that_is_not_of_transformers_is_merged_by_its_shapes(tmp_path):
    layers = {"table": nn.Embedding(6, 4), "conv": nn.Conv2d(2, 3, 3), "fc": nn.Linear(4, 5), "out": nn.Linear(5, 2)}
    base = nn.Sequential(OrderedDict(layers))
    save_file(base.state_dict(), tmp_path / "base.safetensors")
    model = adapted(base, target_modules=["table", "conv", "fc"], modules_to_save=["out"])
    model.save_pretrained(tmp_path / "adapter")
    out = tk.convert(tmp_path / "adapter", tmp_path / "out.safetensors", like=tmp_path / "base.safetensors", merge=True)
    torch.testing.assert_close(load_file(out), dict(model.merge_and_unload().state_dict()), rtol=0, atol=0)


def test_what_cannot_be_merged_is_refused(tmp_path):
    train_and_merge_with_peft(tmp_path, "llama", ATTENTION)
    for name, settings in {"deep": {"num_hidden_layers": 3}, "wide": {"hidden_size": 32}}.items():
        build("llama", **settings).save_pretrained(tmp_path / name)
    build("llama", num_hidden_layers=1).save_pretrained(tmp_path / "shallow")
    config = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    (tmp_path / "loftq.json").write_text(json.dumps(config | {"init_lora_weights": "loftq"}))
    for source, words, said in [
        ("adapter", (), "--like"),
        ("theirs", ("--like", tmp_path / "base"), "takes a LoRA adapter"),
        ("adapter", ("--like", tmp_path / "deep"), "layers.2"),
        ("adapter", ("--like", tmp_path / "shallow"), "layers.1"),
        ("adapter", ("--like", tmp_path / "wide"), "should be (2, 32)"),
        ("adapter", ("--like", tmp_path / "base", "--config", tmp_path / "loftq.json"), "changed the base"),
    ]:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", tk.TorchkeepWarning)
            outcome = torchkeep("convert", tmp_path / source, tmp_path / "out", "--merge", *words)
        assert (outcome.status, said in outcome.err) == (2, True), outcome
    assert not (tmp_path / "out").exists()


def test_an_adapter_that_was_trained_on_a_quantised_base_leaves_that_behind(tmp_path):
    pytest.importorskip("bitsandbytes")
    build("llama", hidden_size=64, intermediate_size=64).save_pretrained(tmp_path / "base")
    four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True)
    model = adapted(load_base(tmp_path / "base", quantization_config=four_bits), **ATTENTION)
    model.save_pretrained(tmp_path / "adapter")
    with tk.Checkpointer(tmp_path / "whole", {"model": model}, config=model.peft_config["default"]) as ckpt:
        ckpt.save(1)
    assert_same_tensors(tk.convert(tmp_path / "whole", tmp_path / "ours", to="hf"), tmp_path / "adapter")
    loaded = peft.PeftModel.from_pretrained(load_base(tmp_path / "base"), tmp_path / "adapter")
    loaded.merge_and_unload().save_pretrained(tmp_path / "theirs")
    assert_merges_as_peft(tmp_path, ["whole"])


def test_an_adapter_with_a_name_for_each_expert_is_merged(tmp_path):
    """That is how PEFT wrote them before transformers 5."""
    build("mixtral", num_local_experts=3).save_pretrained(tmp_path / "base")
    peft.LoraConfig(r=2, target_modules=["w1", "w2", "w3"]).save_pretrained(tmp_path / "adapter")
    adapter = {}
    for name, weight in tensors_in(tmp_path / "base").items():
        if ".experts." in name:
            module = f"base_model.model.{name.removesuffix('.weight')}"
            adapter[f"{module}.lora_A.weight"] = torch.randn(2, weight.shape[1])
            adapter[f"{module}.lora_B.weight"] = torch.randn(weight.shape[0], 2)
    save_file(adapter, tmp_path / "adapter/adapter_model.safetensors")
    theirs = peft.PeftModel.from_pretrained(load_base(tmp_path / "base"), tmp_path / "adapter").merge_and_unload()
    ours = tk.convert(tmp_path / "adapter", tmp_path / "ours", like=tmp_path / "base", merge=True)
    torch.testing.assert_close(load_base(ours).state_dict(), theirs.state_dict())


def test_resized_embeddings_come_back_at_a_resume(tmp_path):
    model = train_and_merge_with_peft(tmp_path, "llama", ATTENTION, tokens=44)
    restarted = adapted(load_base(tmp_path / "base", tokens=44), **ATTENTION)
    with tk.Checkpointer(tmp_path / "subset", {"model": tk.subset(restarted)}) as ckpt:
        ckpt.resume()
    assert torch.equal(logits(restarted), logits(model))


@pytest.mark.skipif(sys.platform != "linux", reason="peak memory is read from Linux's /proc")
def test_a_merge_holds_one_layer_at_a_time(tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 4096, "num_hidden_layers": 16}
    with torch.device("meta"):
        base = transformers.LlamaForCausalLM(transformers.LlamaConfig(**TEXT | sizes)).bfloat16()
    for parameter in base.to_empty(device="cpu").parameters():
        nn.init.ones_(parameter)
    base.save_pretrained(tmp_path / "base")  # 224 MiB, in tensors of up to 4 MiB
    adapted(base, target_modules="all-linear").save_pretrained(tmp_path / "adapter")
    rise = watch_peak()
    tk.convert(tmp_path / "adapter", tmp_path / "out", like=tmp_path / "base", merge=True)
    assert rise() < 80 << 20


@pytest.mark.parametrize(
    ("task", "class_name"), [("SEQ_CLS", "BertForSequenceClassification"), ("TOKEN_CLS", "BertForTokenClassification")]
)
def test_the_adapters_task_says_which_of_two_like_heads_it_has(tmp_path, task, class_name):
    build("bert", class_name="BertForPreTraining").save_pretrained(tmp_path / "base")
    adapted(load_base(tmp_path / "base", class_name, num_labels=3), task_type=task).save_pretrained(tmp_path / "lora")
    with pytest.warns(tk.TorchkeepWarning, match=f"^{class_name} has no place for"):
        out = tk.convert(tmp_path / "lora", tmp_path / "out", like=tmp_path / "base", merge=True)
    assert settings_in(out)["architectures"] == [class_name]
