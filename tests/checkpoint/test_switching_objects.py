"""An object that another tool pickled inside some state is made again or named, and never left as a record."""

import enum
import fractions
from collections import UserDict, namedtuple
from dataclasses import dataclass

import pytest
import torch
from omegaconf import OmegaConf
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR

import torchkeep as tk
from tests.checkpoint.test_switching import advance, dicts, write
from tests.checkpoint.test_switching_choices import switch
from tests.cli.commands import torchkeep
from tests.runs import network, training


class ConfigDict(dict):
    def __reduce__(self):
        return type(self), (dict(self),)


class Frozen(dict):
    def __init__(self, *args, **items):
        super().__init__(*args, **items)
        self.is_frozen = True


class Options(UserDict):
    pass


@dataclass
class Window:
    size: int
    inner: object = None


class Phase(enum.Enum):
    WARM = 1
    MAIN = 2


class Opaque:
    def __init__(self, value):
        self.value = value

    def __getstate__(self):
        return [self.value]

    def __setstate__(self, state):
        raise AssertionError("code that the file names was run")


Pair = namedtuple("Pair", "low high")


class Schedule:
    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


class WithExtra(nn.Linear):
    def get_extra_state(self):
        return self.value

    def set_extra_state(self, state):
        self.value = state


def write_schedule(folder, value):
    return write(folder / "step_5.pt", {"model": network().state_dict(), "scheduler": Schedule(value).state_dict()})


@pytest.mark.parametrize(
    "build",
    [
        lambda n: ConfigDict(runner=ConfigDict(max_iters=n)),
        lambda n: Frozen(a=n),
        lambda n: Options(a=n),
        lambda n: Window(n, Window(n)),
        lambda n: [Pair(n, Phase(n))],
        lambda n: OmegaConf.create({"betas": [n, {"a": None}]}),
        lambda n: torch.cos,
    ],
)
def test_an_object_comes_back_with_its_class_and_the_file_s_data(run, tmp_path, build):
    schedule = Schedule(build(1))
    _, said = switch(run, {"model": network(), "scheduler": schedule}, write_schedule(tmp_path, build(2)))
    assert (type(schedule.value), schedule.value) == (type(build(2)), build(2))
    assert "pickled" not in said


@pytest.mark.parametrize(
    ("saved", "own"),
    [(Opaque(2), Opaque(1)), (fractions.Fraction(1, 3), None), (advance, write), (OmegaConf.create(["${a}"]), [1])],
    ids=["own format", "no live value", "another function", "interpolation"],
)
def test_one_that_cannot_be_made_again_is_named_and_the_script_s_stays(run, tmp_path, saved, own):
    schedule = Schedule(own)
    _, said = switch(run, {"model": network(), "scheduler": schedule}, write_schedule(tmp_path, saved))
    assert schedule.value is own and "scheduler.value is a pickled" in said


def test_load_weights_gives_a_module_no_record_either(tmp_path):
    old, new = WithExtra(2, 2), WithExtra(2, 2)
    old.value, new.value = {"window": Window(2), "other": Opaque(2)}, {"window": Window(1), "other": (own := Opaque(1))}
    with pytest.warns(tk.InexactWarning, match="_extra_state.other is a pickled"):
        tk.load_weights(new, write(tmp_path / "a.pt", old.state_dict()))
    assert new.value == {"window": Window(2), "other": own}


class WarmUp(Schedule):
    def __init__(self, optimizer):
        self.after = CosineAnnealingLR(optimizer, 10)

    def step(self):
        self.after.step()


def test_a_scheduler_inside_another_goes_on_driving_the_live_optimizer(run, tmp_path):
    def build():
        state = training()
        state["optimizer"].param_groups[0]["betas"] = OmegaConf.create([0.8, 0.9])
        return state | {"scheduler": WarmUp(state["optimizer"])}

    old, new = build(), build()
    advance(old)
    switch(run, new, write(tmp_path / "a.pt", dicts(old, model="model", optimizer="optimizer", scheduler="scheduler")))
    assert new["scheduler"].after.optimizer is new["optimizer"]
    assert advance(new) == advance(old)


def test_import_keeps_a_mapping_and_names_an_object_that_it_cannot(run, tmp_path):
    write_schedule(tmp_path / "old", {"config": ConfigDict(a=2), "other": Opaque(2)})
    [imported] = torchkeep("import", tmp_path / "old", run, "--json").json["imported"]
    assert imported["left_out"] == ["scheduler.value.other"]
    schedule = Schedule({"config": ConfigDict(a=1), "other": (own := Opaque(1))})
    _, said = switch(run, {"model": network(), "scheduler": schedule}, None)
    assert schedule.value == {"config": {"a": 2}, "other": own} and type(schedule.value["config"]) is ConfigDict
    assert "scheduler.value.other held a pickled" in said
