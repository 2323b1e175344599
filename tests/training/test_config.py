import argparse
import dataclasses
import json
import math
import os
import platform
import shutil
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch

import torchkeep as tk
from tests.processes import in_new_process
from tests.runs import collected_warnings, files_in, marked, save_once, save_steps, training

PLAIN = {"lr": 0.1, "model": {"width": 8, "layers": [1, 2]}}


@dataclasses.dataclass
class Shape:
    width: int = 8
    layers: tuple = (1, 2)


@dataclasses.dataclass
class Settings:
    lr: float = 0.1
    model: Shape = dataclasses.field(default_factory=Shape)


def from_omegaconf():
    values = {"lr": 0.1, "model": {"width": 8, "layers": [1, 2]}}
    return pytest.importorskip("omegaconf").OmegaConf.create(values)


class Section:
    width = 4

    def __init__(self):
        self.width, self.layers = 8, [1, 2]

    @property
    def area(self):
        raise AssertionError("no property is run")


class Attributes:
    def __init__(self):
        self.lr, self.model = 0.1, Section()


class NestedClasses:
    lr = 0.1

    class model:
        width, layers = 8, (1, 2)


class Slots:
    __slots__ = ("lr", "model")

    def __init__(self):
        self.lr, self.model = 0.1, Shape()


class WithToDict:
    cache = "no setting"

    def to_dict(self):
        return PLAIN


def from_module():
    module = types.ModuleType("settings")
    vars(module).update(PLAIN, os=os)
    return module


def from_pydantic():
    pydantic = pytest.importorskip("pydantic")
    shape = pydantic.create_model("Shape", width=(int, 8), layers=(list, [1, 2]))
    return pydantic.create_model("Job", lr=(float, 0.1), model=(shape, shape()))()


def warnings_of_resume(run, config):
    with collected_warnings() as messages:
        save_steps(run, [], config=config)
    return messages


@pytest.mark.parametrize(
    "make",
    [
        *(PLAIN.copy, Settings, lambda: argparse.Namespace(lr=0.1, model=Shape()), from_omegaconf),
        *(Attributes, NestedClasses, Slots, WithToDict, from_module, from_pydantic),
    ],
)
def test_every_kind_of_config_is_stored_plain_and_resumes_without_a_warning(run, make):
    save_steps(run, [1], config=make())
    assert tk.find(run).config == PLAIN
    assert warnings_of_resume(run, make()) == warnings_of_resume(run, PLAIN) == []


def test_interpolations_are_stored_as_their_values_and_a_missing_value_is_no_error(run):
    config = pytest.importorskip("omegaconf").OmegaConf.create({"a": 3, "b": "${a}", "later": "???"})
    save_steps(run, [1], config=config)
    assert tk.find(run).config["b"] == 3


def test_an_interpolation_that_cannot_be_resolved_leaves_the_others_resolved(run):
    values = {"a": 3, "bad": "${nowhere}", "in": {"b": "${a}", "list": ["${a}", "${no:resolver}"], "later": "???"}}
    save_steps(run, [1], config=pytest.importorskip("omegaconf").OmegaConf.create(values))
    assert tk.find(run).config == {**values, "in": {"b": 3, "list": [3, "${no:resolver}"], "later": "???"}}


def test_objects_that_are_no_settings_stay_text(run):
    class Rows:
        def __len__(self):
            return 1

        def to_dict(self):
            raise AssertionError("a dataset is not read")

    looped, large = Section(), Section()
    looped.parent, large.table = looped, torch.zeros(100_000)
    save_steps(run, [1], config={"rows": Rows(), "looped": looped, "large": large, "net": torch.nn.Linear(1, 1)})
    assert {type(value) for value in tk.find(run).config.values()} == {str}


@pytest.mark.slow
def test_a_transformers_config_is_exported_as_it_was_given(tmp_path, run):
    transformers = pytest.importorskip("transformers")
    labels = dict(enumerate(["O", "B-PASSWORD", "password", "API_KEY", "***"]))
    sizes = {"hidden_size": 4, "num_attention_heads": 1, "num_hidden_layers": 1, "intermediate_size": 4}
    config = transformers.BertConfig(**sizes, vocab_size=8, id2label=labels, own_setting=3)
    config.label2id = {label: number for number, label in labels.items()}
    save_once(run, {"model": transformers.BertForTokenClassification(config)}, config=config)
    tk.convert(run, tmp_path / "hf", to="hf")
    loaded = transformers.AutoConfig.from_pretrained(tmp_path / "hf")
    assert (loaded.id2label, loaded.label2id, loaded.own_setting) == (labels, config.label2id, 3)


def test_an_export_warns_of_what_was_masked_in_its_config(tmp_path, run):
    save_once(run, {"model": torch.nn.Linear(1, 1)}, config={"model_type": "toy", "judge": {"api_key": "hunter2"}})
    with pytest.warns(tk.TorchkeepWarning, match=r"judge\.api_key masked"):
        tk.convert(run, tmp_path / "hf", to="hf")
    assert json.loads((tmp_path / "hf/config.json").read_text())["judge"] == {"api_key": "***"}


@pytest.mark.parametrize(
    ("stored", "config"),
    [
        ({"api_keys": {"openai": "hunter2"}}, {"api_keys": {"openai": "hunter2"}}),
        ({"label2id": {"B-PASSWORD": "***"}}, {"label2id": {"B-PASSWORD": 1}}),
        ({"added": [{"token": "***"}], "api_keys": "***"}, {"added": [{"token": "<a>"}], "api_keys": ["hunter2"]}),
        ({"model": "<train.Section object>"}, {"model": Section()}),
        ({"a": 3, "b": "${a}"}, {"a": 3, "b": 3}),
        ({"transformers_version": None, "n": 1}, {"transformers_version": "5.0", "n": 1, "model_type": "toy"}),
    ],
)
def test_a_config_that_an_earlier_release_stored_differently_does_not_look_changed(run, monkeypatch, stored, config):
    with monkeypatch.context() as patch:
        patch.setattr("torchkeep.training.provenance.masked_config", lambda plain: plain)
        save_steps(run, [1], config=stored)
    assert warnings_of_resume(run, config) == []
    (message,) = warnings_of_resume(run, {})
    assert "hunter2" not in message


def odd_config():
    numbers = {"by_class": {1: 0.5}, "clip": math.inf, "fill": math.nan, "scale": np.float32(0.5)}
    return {**numbers, "data": Path("/data"), "dtype": torch.float16, "act": lambda x: x, "thing": object()}


def resume_with_odd_config(run):
    return warnings_of_resume(run, odd_config())


def test_odd_values_are_stored_and_do_not_look_changed_in_a_new_process(run):
    save_steps(run, [1], config=odd_config())
    stored = tk.find(run).config
    assert math.isnan(stored["fill"])
    expected = {"by_class": {1: 0.5}, "clip": math.inf, "scale": 0.5, "data": "/data", "dtype": "torch.float16"}
    assert {key: stored[key] for key in expected} == expected
    assert in_new_process(resume_with_odd_config, run) == []


def test_one_warning_lists_what_changed_and_says_that_saved_values_win(run):
    old = {"optim": {"lr": 0.01}, "epochs": 10, "untouched": 1, "dropped": 1}
    new = {"optim": {"lr": 0.5}, "epochs": 20, "untouched": 1, "gained": 1}
    save_once(run, training(), config=old)
    state = training()
    state["optimizer"].param_groups[0]["lr"] = 0.5
    with collected_warnings() as messages, tk.Checkpointer(run, state, config=new) as ckpt:
        ckpt.resume()
        ckpt.save(2)
    (message,) = messages
    for word in ("optim.lr", "0.01", "0.5", "epochs", "10", "20", "dropped", "gained", "saved", "win"):
        assert word in message.lower()
    assert "untouched" not in message
    assert state["optimizer"].param_groups[0]["lr"] == 0.01
    assert [info.config for info in tk.checkpoints(run)] == [old, new]


def test_without_keeps_the_new_learning_rate(run):
    save_once(run, training(), config={"lr": 0.01})
    state = training()
    state["optimizer"].param_groups[0]["lr"] = 0.5
    with collected_warnings(), tk.Checkpointer(run, state, config={"lr": 0.5}) as ckpt:
        assert ckpt.resume(without=["optimizer"]).step == 1
    assert state["optimizer"].param_groups[0]["lr"] == 0.5


def test_a_restart_with_no_config_carries_the_stored_one_on(run):
    save_steps(run, [1], config=PLAIN)
    save_steps(run, [2], keep=[tk.Last(1)])
    assert tk.find(run).config == PLAIN


def test_a_thinned_checkpoint_keeps_its_config(run):
    save_steps(run, [1, 2], config=PLAIN, keep=[tk.Every(1, entries=["weights"])])
    assert (tk.find(run, 1).complete, tk.find(run, 1).config) == (False, PLAIN)


@pytest.mark.parametrize("config", [3, "config.yaml", Path("config.yaml"), [1], Settings], ids=str)
def test_what_is_no_config_is_refused(run, config):
    with pytest.raises(tk.UsageError, match="config"):
        tk.Checkpointer(run, marked(), config=config)


def holds_secret(run):
    return [name for name, data in files_in(run).items() if b"hunter2" in data]


@pytest.mark.parametrize(
    "config",
    [
        {"password": "hunter2"},
        {"wandb": {"api_key": "hunter2"}},
        {"HF_TOKEN": "hunter2"},
        {"apiKey": "hunter2"},
        {"stores": [{"aws_secret_access_key": "hunter2"}]},
        {"database": "postgres://me:hunter2@db.invalid/runs"},
        {"hub": "hf_" + "hunter2" * 5},
        {"secrets": {"services": [{"tracker": "hunter2"}]}},
        {"login": {"user": "me", "pass": "hunter2"}},
        {"variables": [{"name": "HF_TOKEN", "value": "hunter2"}]},
        {"headers": [("Authorization", "Basic hunter2")]},
        {"header": "X-Api-Key: hunter2"},
        {"launch": "bash -c 'python a.py --db-password \"my hunter2\" --lr 1'"},
        {"setup": "pip install wandb && wandb login hunter2"},
        {"cmd": "python a.py SOLVER.LR 1 HF_TOKEN hunter2"},
        {"opts": ["SOLVER.LR", 0.1, "WANDB.API_KEY", "hunter2"]},
        {"notify": "https://discord.com/api/webhooks/1/hunter2"},
        {"modules": {"judge": {"wandb": {"key": "hunter2"}}}},
        {"vocab": {"source": "org/name", "hf_token": "hunter2"}},
        {"shares": {"s3://me:hunter2@bucket/data": 0.5}},
        {"labels": ["https://me:a/hunter2@host.invalid/labels.txt"]},
    ],
    ids=lambda config: next(iter(config)),
)
def test_a_secret_in_the_config_reaches_no_file_and_does_not_look_changed(run, config):
    save_steps(run, [1], config=config)
    assert "***" in str(tk.find(run).config)
    assert holds_secret(run) == []
    assert warnings_of_resume(run, config) == []


def test_what_only_sounds_like_a_secret_is_kept(run):
    config = {"tokenizer": "gpt2", "max_tokens": 512, "pad_token_id": 0, "eos_token": "</s>", "image_key": "jpg"}
    save_steps(run, [1], config=config)
    assert tk.find(run).config == config


@pytest.mark.parametrize(
    "config",
    [
        {"label_map": {"PASSWORD": "pii"}, "vocab": {"secret": 3595}, "added_tokens": [{"token": "word"}]},
        {"label2id": {"password": 5151, "API_KEY": 2}, "id2label": {0: "--password", 1: "token=x"}},
        {"kinds": ["O", "B-PASSWORD", "I-PASSWORD", "password", "email"], "short": {"B-API_KEY": "key"}},
        {"weights": {"token": 2, "secret": 3}, "image": {"token": 50256}, "token": {"kind": "bpe"}},
        {"added": [{"token": "<img>"}, {"token": "▁a"}], "bot_token": "[BOT]"},
        {"ids": {word: 2000 + number for number, word in enumerate([*"abcdefghi", "password"])}},
        {"chat_template": "{% set ns = namespace(token='a') %} --password b", "note": "The password is secret. Ask."},
        {"target_modules": ["embed.token", "q"], "source": "hf://org/name@main", "cmd": "a --use-auth-token --lr 1"},
    ],
    ids=lambda config: next(iter(config)),
)
def test_labels_tokens_and_templates_are_kept(run, config):
    save_steps(run, [1], config=config)
    assert tk.find(run).config == config


def test_long_texts_are_masked_in_linear_time(run):
    """Were any pattern quadratic, this would take hours."""
    texts = ["://" + ":" * 200_000, "a://b:" * 30_000, "a=" * 20_000, "x://" + "a" * 200_000, "a" + " " * 200_000]
    config = {"texts": texts, "k" * 200_000: dict.fromkeys(map(str, range(1000)), "v")}
    save_steps(run, [1], config=config)
    assert tk.find(run).config == config


@pytest.mark.parametrize(
    "words",
    [
        *(["--api-key", "hunter2"], ["--token=hunter2"], ["db.password=hunter2"], ["s3://me:hunter2@bucket/a"]),
        ["--opts", "db.password", "hunter2", "HF_TOKEN", "hunter2", "--api-keys", "hunter2", "hunter2"],
    ],
)
def test_the_command_line_is_recorded_with_secrets_masked(run, words):
    command = in_new_process(environment_of_a_job, run, ["train.py", *words, "--lr", "0.25"])["command"]
    assert all(word in str(command) for word in ("train.py", "***", "--lr", "0.25"))
    assert holds_secret(run) == []


def environment_of_a_job(run, argv):
    os.chdir(run.parent)
    sys.modules["__main__"].__file__ = str(run.parent / argv[0])
    sys.argv = argv
    sys.orig_argv = [sys.executable, *argv]
    save_steps(run, [1])
    return tk.find(run).environment


def test_versions_are_recorded_and_no_commit_outside_a_repository(run):
    environment = in_new_process(environment_of_a_job, run, ["train.py"])
    versions = {"python": platform.python_version(), "torch": torch.__version__, "numpy": np.__version__}
    assert {name: environment[name] for name in versions} == versions
    assert environment["torchkeep"]
    assert not environment.get("git")


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_the_git_commit_is_recorded(tmp_path, run):
    def git(*words):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
        return subprocess.check_output(["git", *identity, *words], cwd=tmp_path, text=True).strip()

    git("init", "--quiet")
    git("commit", "--quiet", "--allow-empty", "--message", "Start")
    assert git("rev-parse", "HEAD") in str(in_new_process(environment_of_a_job, run, ["train.py"])["git"])


def test_secrets_are_masked_in_any_shape(run):
    config = {
        "wandb": {"key": "SEC"},
        "password": 515151,
        "api_keys": ["SEC"],
        "flags": ["--password", "SEC", "--set=api_key=a&SEC", '{"auth_token": "SEC"}', "Bearer SEC"],
        "data": {"key": "image", "pad_token": "<pad>", "use_auth_token": True},
    }
    with tk.Checkpointer(run, {"n": {}}, config=config) as ckpt:
        ckpt.save(1)
    stored = tk.find(run).config
    assert "SEC" not in str(stored) and "515151" not in str(stored)
    assert stored["data"] == config["data"]
