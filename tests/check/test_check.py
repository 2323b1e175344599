"""`torchkeep check` runs real scripts: it passes the exact ones, and says what is wrong with the others."""

import gc
import importlib
import multiprocessing
import multiprocessing.util
import os
import random
import runpy
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

from tests.cli.commands import torchkeep
from tests.processes import in_new_process

ROOT = Path(__file__).parents[2]

FIRST, MIDDLE, END, LATER = "the first checkpoint", "the middle of the first epoch", "an epoch's end", "a later epoch"

# It is not seeded and never ends. Its second argument is the fault to plant.
SCRIPT = """
import itertools, sys
from datetime import timedelta
import numpy as np, torch, torchkeep as tk

directory, fault, *elsewhere = sys.argv[1:]
points = torch.linspace(-1, 1, 160).view(40, 4)
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 30)
loader = torch.utils.data.DataLoader(points, 4, shuffle=True)
state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
if fault != "loader":
    loader = state["data"] = tk.resumable(loader)
state.pop(fault, None)
noise = np.random.default_rng(None if fault == "noise" else 0)
places = dict(zip(["spare", "mirror"], elsewhere))
first = tk.Checkpointer(directory + "/first", state, keep=[tk.Last(1)], every=timedelta(hours=1), **places)
second = tk.Checkpointer(directory + "/second", {"noise": noise if fault != "noise" else {}}, every=7)
with first, second:
    step = first.resume().step
    second.resume()
    if fault == "an extra step":
        scheduler.step()
    for batch in itertools.chain.from_iterable(itertools.repeat(loader)):
        optimizer.zero_grad()
        (model(batch) - noise.random()).square().mean().backward()
        optimizer.step()
        scheduler.step()
        step += 1
        first.maybe_save(step)
        second.maybe_save(step)
"""


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    multiprocessing.util.get_temp_dir()  # fixed now, since a path in the scratch folder is too long for its sockets
    (tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    yield
    assert not list((tmp_path / "scratch").glob("torchkeep-check-*"))


class ForkedPython:
    """Takes the place of `Popen` for a Python command. A check starts up to five, and each would import torch again."""

    def __init__(self, words, env, stdin, stdout, stderr):
        self._process = multiprocessing.get_context("fork").Process(target=self._run, args=(words[1:], env, stdout))
        self._process.start()
        self.terminate, self.kill = self._process.terminate, self._process.kill

    @staticmethod
    def _run(arguments, environment, log):
        os.environ.update(environment)
        sys.stdout = sys.stderr = open(log.fileno(), "w", buffering=1)  # noqa: SIM115
        subprocess.Popen = REAL_POPEN
        warnings.resetwarnings()
        for seed_afresh in (random.seed, np.random.seed, torch.seed):
            seed_afresh()
        if arguments[0] == "-c":
            sys.argv = ["-c", *arguments[2:]]
            exec(arguments[1], {"__name__": "__main__"})
        else:
            sys.argv = arguments
            sys.path.insert(0, os.path.dirname(arguments[0]))
            runpy.run_path(arguments[0], run_name="__main__")

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)

    def wait(self, timeout=None):
        self._process.join(timeout)


REAL_POPEN = subprocess.Popen


def _check_with_forks(words, imports, scratch):
    for name in ["torchkeep.check.procedure", *imports]:
        importlib.import_module(name)
    gc.freeze()  # or each fork would copy the libraries' objects as it looks through them
    tempfile.tempdir = scratch
    with mock.patch("subprocess.Popen", ForkedPython):
        return torchkeep(*words)


def check(*words, json=True, imports=()):
    """Run the check in a process that has imported the script's libraries, and that holds no objects of other tests."""
    command = ["check", *["--json"] * json, "--", sys.executable, *words]
    return in_new_process(_check_with_forks, command, imports, tempfile.tempdir)


def points_of(outcome):
    return [(point["point"], point["step"], point["verdict"]) for point in outcome.json["points"]]


@pytest.mark.slow
def test_an_endless_unseeded_script_with_two_runs_is_exact_and_its_spare_and_mirror_are_left_alone(tmp_path):
    outcome = check("-c", SCRIPT, "{dir}", "none", tmp_path / "spare", tmp_path / "mirror")
    assert outcome.status == 0, outcome
    released_fields = {name: value for name, value in outcome.json.items() if name != "points"}
    assert released_fields == {
        "verdict": "exact",
        "runs": [
            {"run": "first", "resumed_from": 7, "compared": [14, 21], "differences": []},
            {"run": "second", "resumed_from": 7, "compared": [14], "differences": []},
        ],
        "causes": [],
        "notes": [],
    }
    assert points_of(outcome) == [(FIRST, 7, "exact"), (MIDDLE, 7, "exact"), (LATER, 14, "exact"), (END, None, None)]
    assert [path.name for path in tmp_path.iterdir()] == ["scratch"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("loader", "is not wrapped"),
        ("scheduler", "(CosineAnnealingLR) is not in"),
        ("optimizer", "(SGD) is not in"),
        ("an extra step", "another number of steps"),
    ],
)
def test_an_omission_is_found_and_named(fault, cause):
    outcome = check("-c", SCRIPT, "{dir}", fault, json=False)
    assert outcome.status == 1, outcome
    assert outcome.out.startswith("Lost state")
    assert "model differs at step 14" in outcome.out
    (named,) = [line for line in outcome.out.splitlines() if line.startswith("Likely cause")]
    assert cause in named


# Its epochs have six batches. Its arguments are the fault to plant, how often to save and the number of epochs.
IN_EPOCHS = """
import sys, torch, torchkeep as tk

directory, fault, every, epochs = sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4])

class Counts(torch.nn.Module):
    calls = 0

loader, seen, layer = tk.resumable(torch.utils.data.DataLoader(range(6))), [], Counts()
with tk.Checkpointer(directory, {"data": loader, "seen": seen, "layer": layer}, every=every) as ckpt:
    ckpt.resume()
    for count, epoch in enumerate(range(loader.epoch, epochs)):
        drawn = []
        for batch in loader:
            drawn.append(int(batch))
            layer.calls += fault == "attribute"
            seen.append((count if fault == "later" else epoch, layer.calls))
            ckpt.maybe_save(len(seen))
        if fault == "end" and drawn:
            seen[-1] = "validated"
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "every", "expected"),
    [
        ("none", 4, [(FIRST, 4, "exact"), (MIDDLE, 4, "exact"), (END, 6, "exact"), (LATER, 8, "exact")]),
        ("end", 4, [(FIRST, 4, "exact"), (MIDDLE, 4, "exact"), (END, 6, "lost state"), (LATER, 8, None)]),
        ("later", 12, [(FIRST, 2, "exact"), (MIDDLE, 2, "exact"), (END, 6, "exact"), (LATER, 8, "lost state")]),
    ],
)
def test_it_resumes_from_each_point_even_if_the_script_would_not_save_there(fault, every, expected):
    outcome = check("-c", IN_EPOCHS, "{dir}", fault, str(every), "1000")
    assert points_of(outcome) == expected
    assert outcome.status == int(fault != "none")
    if fault != "none":
        (failed_at,) = [step for _, step, verdict in expected if verdict == "lost state"]
        assert (outcome.json["verdict"], outcome.json["runs"][0]["resumed_from"]) == ("lost state", failed_at)


@pytest.mark.slow
def test_it_says_which_points_it_could_not_reach():
    outcome = check("-c", IN_EPOCHS, "{dir}", "later", "2", "1", json=False)
    assert outcome.status == 0, outcome
    text = " ".join(outcome.out.split())
    assert f"Resumed from step 2 ({FIRST}, {MIDDLE})" in text
    assert "Resumed from step 4 (a later checkpoint)" in text
    assert f"Could not reach {END}, or {LATER}: " in text


@pytest.mark.slow
def test_an_attribute_that_is_not_saved_is_given_as_the_cause():
    # This one starts real interpreters, as the command does for a user.
    outcome = torchkeep("check", "--json", "--", sys.executable, "-c", IN_EPOCHS, "{dir}", "attribute", "2", "1")
    (cause,) = outcome.json["causes"]
    assert 'attributes(layer, "calls")' in cause


COLLECTING = """
import sys, gymnasium, torch, torchkeep as tk

torch.manual_seed(0)
environment = gymnasium.wrappers.RecordEpisodeStatistics(gymnasium.make("CartPole-v1", max_episode_steps=3))
environment.reset(seed=0)
model = torch.nn.Linear(4, 1)
with tk.Checkpointer(sys.argv[1], {"model": model, "environment": tk.attributes(environment)}, every=5) as ckpt:
    for step in range(ckpt.resume().step + 1, 100):
        if any(environment.step(0)[2:4]):
            environment.reset()
        if step > int(sys.argv[2]):
            model.weight.data += torch.randn(4)
        ckpt.maybe_save(step)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("learning_starts", "note_count"), [(0, 0), (50, 1)])
def test_an_environments_clock_is_not_compared_and_a_model_that_has_yet_to_learn_is_noted(learning_starts, note_count):
    pytest.importorskip("gymnasium")
    result = check("-c", COLLECTING, "{dir}", str(learning_starts), imports=["gymnasium"]).json
    assert result["verdict"] == "exact"
    assert [note.startswith("No model changed") for note in result["notes"]] == [True] * note_count


ACCELERATED = """
import sys, torch, torchkeep as tk
from accelerate import Accelerator

accelerator = Accelerator(gradient_accumulation_steps=2, cpu=True)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.AdamW(model.parameters())
loader = torch.utils.data.DataLoader(torch.linspace(-1, 1, 112).view(28, 4), 4, shuffle=True)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 30)
model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "data": tk.resumable(loader)}
if sys.argv[2] == "counted":
    state["accelerator"] = accelerator
with tk.Checkpointer(sys.argv[1], state, every=3) as ckpt:
    for step, batch in enumerate(state["data"].forever(), ckpt.resume().step + 1):
        with accelerator.accumulate(model):
            accelerator.backward(model(batch).square().mean())
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        ckpt.maybe_save(step)
"""


@pytest.mark.slow
def test_under_accelerate_the_count_of_accumulated_batches_is_named_and_the_wrapped_scheduler_is_not():
    pytest.importorskip("accelerate")
    (cause,) = check("-c", ACCELERATED, "{dir}", "forgotten", imports=["accelerate"]).json["causes"]
    assert 'attributes(accelerator, "step")' in cause
    mended = check("-c", ACCELERATED, "{dir}", "counted", imports=["accelerate"]).json
    assert (mended["verdict"], mended["notes"]) == ("exact", [])


@pytest.mark.slow
def test_training_that_varies_is_told_from_lost_state():
    outcome = check("-c", SCRIPT, "{dir}", "noise")
    assert (outcome.status, outcome.json["verdict"]) == (1, "not deterministic")
    assert "model" in {each["entry"] for each in outcome.json["runs"][0]["differences"]}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "imports"),
    [
        ("demo/train.py {dir} --batches=4 --every=3", ["matplotlib.pyplot", "sklearn.datasets"]),
        (
            "examples/autoencoder.py {dir} lightning.trainer.devices=1 lightning.trainer.max_time=00:01:00:00",
            ["lightning", "omegaconf", "sklearn.datasets"],
        ),
        ("examples/gan.py {dir}", ["sklearn.datasets"]),
        ("examples/replay_buffer.py {dir}", []),
    ],
    ids=["demo", "lightning", "gan", "replay_buffer"],
)
def test_the_demo_and_the_examples_are_exact(line, imports):
    script, *words = line.split()
    outcome = check(ROOT / script, *words, json=False, imports=imports)
    assert outcome.status == 0, outcome
    assert outcome.out.startswith("Exact")
    assert "Note" not in outcome.out


@pytest.mark.slow
def test_a_script_that_saves_outside_the_scratch_directory_is_refused(tmp_path):
    script = "import sys, torchkeep as tk; tk.Checkpointer(sys.argv[1], {'count': {'n': 1}}).save(1)"
    outcome = check("-c", script, tmp_path / "real", "{dir}")
    assert outcome.status == 2
    assert "must leave alone" in outcome.err
    assert not (tmp_path / "real").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([sys.executable, "-c", "pass"], "has no {dir}"),
        (["no-such-program; true", "{dir}"], "Cannot start no-such-program; true"),
        ([sys.executable, "-c", "pass", "{dir}"], "saved no checkpoint"),
        ([sys.executable, "-c", "exit('out of cheese')", "{dir}"], "status 1. Its output ended:\n  out of cheese"),
    ],
)
def test_a_command_that_cannot_be_checked_gets_one_message(words, message):
    outcome = torchkeep("check", "--", *words)
    assert (outcome.status, outcome.out) == (2, "")
    assert message in outcome.err
