"""A Hugging Face folder that torchkeep writes is the one that transformers would have, and can be served."""

import json
import sys

import pytest
import torch

import torchkeep as tk
from tests.cli.commands import torchkeep
from tests.runs import save_once
from tests.tools.families import FAMILIES, assert_same_tensors, build, logits, tensors_in

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def with_tokenizer(folder, text="base"):
    (folder / "additional_chat_templates").mkdir()
    for name in ("tokenizer.json", "chat_template.jinja", "additional_chat_templates/tools.jinja"):
        (folder / name).write_text(text)
    return folder


def other_files(folder):
    files = [path for path in folder.rglob("*.*") if "safetensors" not in path.name and path.name != "config.json"]
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


@pytest.fixture
def base(tmp_path):
    model = build("llama")
    model.generation_config.eos_token_id = [2, 7]
    model.save_pretrained(tmp_path / "base")
    return with_tokenizer(tmp_path / "base")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_comes_back_from_a_run_as_save_pretrained_wrote_it(tmp_path, run, family):
    original, model = build(family), build(family, seed=1)
    original.save_pretrained(tmp_path / "theirs")
    config = model.config.to_dict()
    tk.load_weights(model, tmp_path / "theirs")
    assert torch.equal(logits(model, family), logits(original, family))

    with tk.Checkpointer(run, {"model": model, "count": {"tokens": 5}}, config=config) as ckpt:
        ckpt.save(1)
    ours = tk.convert(run, tmp_path / "ours", to="hf")
    assert_same_tensors(ours, tmp_path / "theirs")
    assert config_in(ours) == config_in(tmp_path / "theirs")
    assert torch.equal(logits(type(model).from_pretrained(ours), family), logits(original, family))

    outcome = torchkeep("diff", run, ours, "--json")
    assert (outcome.status, outcome.json["differences"]) == (0, [])
    assert "count" in outcome.json["not_compared"]
    assert_same_tensors(tk.average([run, ours], tmp_path / "mean", to="hf"), ours)


def test_a_run_is_compared_and_averaged_with_its_base(tmp_path, run):
    model = build("mixtral", tie_word_embeddings=True)
    model.save_pretrained(tmp_path / "base")
    model.model.layers[1].mlp.experts.down_proj.data[11] += 2
    save_once(run, {"model": model})
    found = torchkeep("diff", tmp_path / "base", run, "--json").json["differences"]
    assert [(one["name"], one["kind"]) for one in found] == [("model.layers.1.mlp.experts.down_proj", "values")]

    expected = tensors_in(tmp_path / "base")
    expected["model.layers.1.block_sparse_moe.experts.11.w2.weight"] += 1
    torch.testing.assert_close(tensors_in(tk.average([tmp_path / "base", run], tmp_path / "mean", to="hf")), expected)


def test_a_file_that_lacks_an_expert_changes_nothing(tmp_path):
    build("mixtral").save_pretrained(tmp_path)
    weights, model = tensors_in(tmp_path), build("mixtral", seed=1)
    del weights["model.layers.0.block_sparse_moe.experts.3.w1.weight"]
    with pytest.raises(tk.MismatchError, match=r"layers\.0\.mlp\.experts\.gate_up_proj"):
        tk.load_weights(model, weights)
    assert torch.equal(logits(model), logits(build("mixtral", seed=1)))


def test_a_cast_folder_keeps_its_files_and_can_be_written_again(tmp_path, base):
    for force in (False, True):
        out = tk.convert(base, tmp_path / "out", to="hf", dtype="bfloat16", force=force)
    assert other_files(out) == other_files(base)
    assert config_in(out) == config_in(base) | {"dtype": "bfloat16"}
    (out / "additional_chat_templates/mine.jinja").touch()
    with pytest.raises(tk.UsageError, match=r"mine\.jinja"):
        tk.convert(base, out, to="hf", force=True)


def test_what_is_not_copied_is_named(tmp_path, base):
    (base / "samples").mkdir()
    (base / "head.pt").touch()
    (base / "tf_model.h5").touch()
    with pytest.warns(tk.TorchkeepWarning, match=r"does not get samples/, head\.pt from"):
        tk.convert(base, tmp_path / "out", to="hf")


def test_like_supplies_the_files_and_the_weights_decide_the_dtype(tmp_path, run, base):
    model = build("llama", seed=1).bfloat16()
    save_once(run, {"model": model})
    assert torchkeep("convert", run, tmp_path / "out", "--like", base).status == 0
    assert other_files(tmp_path / "out") == other_files(base)
    assert config_in(tmp_path / "out") == config_in(base) | {"dtype": "bfloat16"}
    assert "would delete the source" in torchkeep("convert", run, base, "--like", base, "--force").err
    assert "no config.json" in torchkeep("convert", run, tmp_path / "no", "--like", tmp_path / "typo").err


@pytest.mark.parametrize("how", ["run", "torch.save"])
def test_the_config_follows_a_new_head(tmp_path, base, how):
    model = build("llama", class_name="LlamaForSequenceClassification", num_labels=5)
    if how == "run":
        tk.save(tmp_path / "in", model)
    else:
        torch.save(model.state_dict(), tmp_path / "in")
    out = tk.convert(tmp_path / "in", tmp_path / "out", like=base)
    assert config_in(out)["architectures"] == ["LlamaForSequenceClassification"]
    assert torch.equal(logits(transformers.AutoModelForSequenceClassification.from_pretrained(out)), logits(model))


def test_the_config_follows_new_tokens_and_a_tie_that_was_undone(tmp_path):
    build("qwen2-tied").save_pretrained(tmp_path / "base")
    model = build("qwen2-tied", vocab_size=44, tie_word_embeddings=False)
    tk.save(tmp_path / "in", model)
    with pytest.warns(tk.TorchkeepWarning, match="more tokens"):
        out = tk.convert(tmp_path / "in", tmp_path / "out", like=with_tokenizer(tmp_path / "base"))
    assert torch.equal(logits(transformers.AutoModelForCausalLM.from_pretrained(out)), logits(model))


def test_a_subset_is_completed_from_like(tmp_path, base):
    model = build("llama").requires_grad_(False)
    model.model.norm.weight.data += 1
    tk.save(tmp_path / "in", {"model": tk.subset(model, "model.norm")})
    model.save_pretrained(tmp_path / "theirs")
    assert_same_tensors(tk.convert(tmp_path / "in", tmp_path / "out", like=base), tmp_path / "theirs")


@pytest.mark.parametrize(
    ("settings", "said"),
    [({"num_hidden_layers": 1}, r"lack model\.layers\.1"), ({"intermediate_size": 8}, r"\(8, 16\)")],
)
def test_weights_of_another_model_are_refused(tmp_path, base, settings, said):
    tk.save(tmp_path / "in", build("llama", **settings))
    with pytest.raises(tk.MismatchError, match=said):
        tk.convert(tmp_path / "in", tmp_path / "out", like=base)
    assert not (tmp_path / "out").exists()


def test_a_config_gets_no_code_fetched_and_no_endless_model_built(tmp_path, base):
    tk.save(tmp_path / "in", build("llama"))
    config = config_in(base) | {"attn_implementation": "no such kernel"}
    assert_same_tensors(tk.convert(tmp_path / "in", tmp_path / "a", config=config), base)
    with pytest.warns(tk.TorchkeepWarning, match="over the limit"):
        tk.convert(tmp_path / "in", tmp_path / "b", config=config | {"num_hidden_layers": 10**9})


def test_the_entry_pretrained_becomes_files_unless_like_has_them(tmp_path, run, base):
    files = {"config.json": (base / "config.json").read_bytes(), "vocab.txt": b"word\n" * 50_000, "sub/a.txt": b"a"}
    save_once(run, {"net": build("llama"), "pretrained": files})
    out = tk.convert(run, tmp_path / "out", to="hf")
    assert_same_tensors(out, base)
    assert other_files(out) == {"vocab.txt": files["vocab.txt"], "sub/a.txt": b"a"}
    assert other_files(tk.convert(run, tmp_path / "like", like=base)) == other_files(base) | {"sub/a.txt": b"a"}
    assert not any("pretrained" in note for note in tk.load_weights(build("llama"), run).notes)


@pytest.mark.parametrize("name", ["../escaped", "/escaped", "model.safetensors", "a.txt/b"])
def test_a_stored_file_stays_inside_the_export(tmp_path, run, name):
    save_once(run, {"model": torch.nn.Linear(2, 2), "pretrained": {"a.txt": b"a", name: b"x"}})
    with pytest.raises(tk.DamagedError):
        tk.convert(run, tmp_path / "out", to="hf")
    assert [path.name for path in tmp_path.iterdir()] == [run.name]


def test_smollm2_chats_from_its_export_alone(tmp_path, run):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        config = transformers.AutoConfig.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"the hub does not supply {name}: {error}")
    with pytest.importorskip("transformers.initialization").no_init_weights():
        model = transformers.AutoModelForCausalLM.from_config(config)
    model.tie_weights()
    tk.load_weights(model, f"hf://{name}")
    save_once(run, {"model": model})
    out = tk.convert(run, tmp_path / "out", like=f"hf://{name}")
    assert torchkeep("diff", out, f"hf://{name}").status == 0

    chat = transformers.pipeline("text-generation", model=str(out), dtype="float32")
    question = [{"role": "user", "content": "What is the capital of France?"}]
    answer = chat(question, max_new_tokens=10, do_sample=False)[0]["generated_text"][-1]
    assert answer["role"] == "assistant"
    assert "Paris" in answer["content"]


def test_without_transformers_the_folder_still_loads(tmp_path, base, monkeypatch):
    tk.save(tmp_path / "in", build("llama"))
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "transformers", None)
        with pytest.warns(tk.TorchkeepWarning, match="transformers is not installed"):
            out = tk.convert(tmp_path / "in", tmp_path / "out", like=base)
    assert_same_tensors(out, base)


def test_a_setting_that_training_changed_is_named_and_can_be_kept(tmp_path, run, base):
    model = build("llama", rms_norm_eps=0.5, use_cache=False)
    with tk.Checkpointer(run, {"model": model}, config=model.config.to_dict()) as ckpt:
        ckpt.save(1)
    said = torchkeep("convert", run, tmp_path / "lost", "--like", base).err
    assert "differs: rms_norm_eps was 0.5 and is 1e-06." in " ".join(said.split())
    out = tk.convert(run, tmp_path / "out", like=base, config=tk.find(run).path)
    assert torch.equal(logits(transformers.AutoModelForCausalLM.from_pretrained(out)), logits(model))
    assert other_files(out) == other_files(base)


def test_a_classifier_keeps_the_names_of_its_labels(tmp_path, run, base):
    model = build("llama", class_name="LlamaForSequenceClassification", id2label={0: "no", 1: "maybe", 2: "yes"})
    with tk.Checkpointer(run, {"model": model}, config=model.config.to_dict()) as ckpt:
        ckpt.save(1)
    assert config_in(tk.convert(run, tmp_path / "out", like=base))["id2label"] == {"0": "no", "1": "maybe", "2": "yes"}


@pytest.mark.parametrize("notes", [{}, {"architectures": ["LlamaForSequenceClassification"]}], ids=["typed", "saved"])
@pytest.mark.parametrize("has_like", [False, True])
def test_labels_that_are_given_only_by_name_are_kept(tmp_path, run, base, notes, has_like):
    labels = {"O": 0, "B-PASSWORD": 1, "I-PASSWORD": 2}
    model = build("llama", class_name="LlamaForSequenceClassification", num_labels=3)
    config = model.config.to_dict() | {"label2id": labels} | notes
    del config["id2label"]
    with tk.Checkpointer(run, {"model": model}, config=config) as ckpt:
        ckpt.save(1)
    out = tk.convert(run, tmp_path / "out", to="hf", like=base if has_like else None)
    loaded = transformers.AutoModelForSequenceClassification.from_pretrained(out).config
    assert (loaded.label2id, loaded.id2label) == (labels, dict(enumerate(labels)))


@pytest.mark.parametrize(
    ("name", "contents", "said"),
    [
        ("tokenizer_config.json", {"chat_template": "mine"}, "chat template"),
        ("tokenizer.json", {"added_tokens": [{"content": "<tool>"}]}, "added tokens"),
        ("generation_config.json", {"eos_token_id": 9}, "generation config"),
    ],
)
def test_a_file_that_training_changed_is_named_when_like_replaces_it(tmp_path, run, base, name, contents, said):
    save_once(run, {"model": build("llama"), "pretrained": {name: json.dumps(contents).encode()}})
    with pytest.warns(tk.TorchkeepWarning, match=f"own {said}\\."):
        tk.convert(run, tmp_path / "out", like=base)


def test_misnamed_weights_are_refused_with_the_rename_that_fits(tmp_path, base):
    tk.save(tmp_path / "in", torch.nn.ModuleDict({"lm": build("llama")}))
    with pytest.raises(tk.MismatchError, match=r"LlamaForCausalLM.*try --rename lm=\.$"):
        tk.convert(tmp_path / "in", tmp_path / "out", like=base)
    with pytest.raises(tk.MismatchError):
        tk.convert(tmp_path / "in", tmp_path / "out", like=base, rename={"lm": "other"})
    assert_same_tensors(tk.convert(tmp_path / "in", tmp_path / "out", like=base, rename={"lm": ""}), base)
