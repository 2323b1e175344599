"""An attribute that training changes and that nothing saves gets one warning, whose advice makes the resume exact."""

import gc
import itertools
import random
import weakref
from collections import UserDict, deque
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import torchkeep as tk
from tests.runs import collected_warnings, steps_in
from tests.state.trials import assert_exact_and_silent, small, trainer, trial


class Keeps(nn.Module):
    """A layer whose output depends on an attribute. `advance` gives the attribute's next value, and a number."""

    def __init__(self, start, advance):
        super().__init__()
        self.kept, self.advance = start, advance

    def forward(self, inputs):
        self.kept, number = self.advance(self.kept)
        return inputs * (1 + number)


def in_place(change, number):
    return lambda kept: (change(kept), kept, number(kept))[1:]


def same(number):
    return lambda kept: (kept, number(kept))


KINDS = {
    "a count": (lambda: 0, lambda kept: (kept + 1, kept)),
    "a flag": (lambda: False, lambda kept: (True, kept)),
    "a value that was None": (lambda: None, lambda kept: (kept or random.Random(0).random(), kept or 0)),
    "a new tensor": (lambda: torch.zeros(1), lambda kept: (kept + 1, kept)),
    "a tensor changed through data": (lambda: torch.zeros(3), in_place(lambda kept: kept.data.add_(1), torch.sum)),
    "one row of a large tensor": (lambda: torch.zeros(1000, 99), in_place(lambda kept: kept[5, 1].add_(1), torch.sum)),
    "an array": (lambda: np.zeros(3), in_place(lambda kept: kept.__iadd__(1), lambda kept: float(kept.sum()))),
    "a list": (list, in_place(lambda kept: kept.append(0), len)),
    "a long list of tensors": (lambda: [torch.ones(1)] * 100, in_place(lambda kept: kept.append(torch.ones(1)), len)),
    "a full deque": (lambda: deque([1, 1], 2), in_place(lambda kept: kept.append(sum(kept)), sum)),
    "a nested dict": (lambda: {"a": [1]}, in_place(lambda kept: kept["a"].append(1), lambda kept: len(kept["a"]))),
    "a set that shrinks": (lambda: set(range(9)), in_place(set.pop, len)),
    "a Python generator": (lambda: random.Random(0), same(random.Random.random)),
    "a NumPy generator": (lambda: np.random.default_rng(0), same(lambda kept: kept.random())),
    "a torch generator": (torch.Generator, same(lambda kept: torch.rand(1, generator=kept))),
}


def with_layer(make):
    return trainer(nn.Sequential(small(), make()))


def following_advice(set_up, warnings):
    """The set-up, with each line that the warnings give pasted into its state."""

    def mended():
        state, step = set_up()
        lines = [warning.partition("Add this to the state: ")[2] for warning in warnings]
        return state | eval(f"{{{', '.join(lines)}}}", {"torchkeep": tk, **state}), step

    return mended


def assert_warned_and_mended(tmp_path, set_up, *paths):
    outcome = trial(tmp_path / "as it is", set_up)
    assert not outcome.is_exact
    assert len(outcome.warnings) == len(paths), outcome.warnings
    for path, warning in zip(paths, outcome.warnings, strict=True):
        assert f"has changed {path} (" in warning
    assert_exact_and_silent(tmp_path / "mended", following_advice(set_up, outcome.warnings))


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_value_is_noticed(tmp_path, kind):
    start, advance = KINDS[kind]
    assert_warned_and_mended(tmp_path, partial(with_layer, lambda: Keeps(start(), advance)), "model.1.kept")


class Counts(nn.Module):
    calls = 0

    def forward(self, inputs):
        self.calls += 1
        return inputs * self.calls


class Remembers(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden = torch.zeros(6, 2)

    def forward(self, inputs):
        self.hidden = inputs + self.hidden.detach()
        return self.hidden


class CallsItACache(nn.Module):
    def __init__(self):
        super().__init__()
        self.cache = torch.zeros(6, 2)

    def forward(self, inputs):
        outputs = inputs + self.cache
        self.cache = inputs.detach()
        return outputs


@dataclass(slots=True)
class Schedule:
    steps: int = 0
    rate: float = 0.5


class Delegates(nn.Module):
    def __init__(self):
        super().__init__()
        self.schedules = {"noise": Schedule()}

    def forward(self, inputs):
        self.schedules["noise"].steps += 1
        return inputs * self.schedules["noise"].steps


@pytest.mark.parametrize(
    ("layer", "path"),
    [(Counts, "calls"), (Remembers, "hidden"), (CallsItACache, "cache"), (Delegates, "schedules['noise'].steps")],
)
def test_state_is_noticed_wherever_a_layer_keeps_it(tmp_path, layer, path):
    assert_warned_and_mended(tmp_path, partial(with_layer, layer), f"model.1.{path}")


@pytest.mark.parametrize(
    ("count", "paths"), [(2, "model.1.calls, model.2.calls"), (6, "model.1.calls, model.2.calls, model.3.calls")]
)
def test_the_same_attribute_of_many_layers_gets_one_warning(tmp_path, count, paths):
    if count == 6:
        paths += ", model.4.calls, model.5.calls and 1 more"
    assert_warned_and_mended(
        tmp_path, lambda: trainer(nn.Sequential(small(), *(Counts() for _ in range(count)))), paths
    )


def test_the_last_of_very_many_layers_is_watched(run):
    model = nn.Sequential(*(nn.Dropout() for _ in range(2100)))
    with tk.Checkpointer(run, {"model": model}) as ckpt:
        model[-1].p = 0.1
        with pytest.warns(tk.InexactWarning, match="model.2099.p"):
            ckpt.save(1)


def test_a_wrapper_is_in_the_advice_and_not_in_the_path(tmp_path):
    def set_up():
        return trainer(nn.DataParallel(nn.Sequential(small(), Counts())))

    assert_warned_and_mended(tmp_path, set_up, "model.1.calls")


def test_a_setting_that_the_loop_changes_is_noticed(tmp_path):
    def set_up():
        model = small()
        return trainer(model, after=lambda _: setattr(model[2], "p", model[2].p * 1.4))

    assert_warned_and_mended(tmp_path, set_up, "model.2.p")


def test_an_optimizers_own_count_is_noticed(tmp_path):
    class Decaying(torch.optim.SGD):
        updates = 0

        def step(self):
            self.updates += 1
            self.param_groups[0]["lr"] = 0.1 / self.updates
            super().step()

    def set_up():
        model = small()
        return trainer(model, optimizer=Decaying(model.parameters()))

    assert_warned_and_mended(tmp_path, set_up, "optimizer.updates")


def test_a_model_that_is_hidden_in_a_list_is_named_whole(tmp_path):
    def set_up():
        model = small()
        model.teachers = [small()]
        return trainer(model, after=lambda _: model.teachers[0].train()(torch.randn(6, 4)) * 0 + running_mean(model))

    def running_mean(model):
        return model.teachers[0][1].running_mean.sum()

    assert_warned_and_mended(tmp_path, set_up, "model.teachers[0]")


class Average:
    """It saves its value and forgets its count."""

    def __init__(self):
        self.value, self.count, self.weight = torch.zeros(1), 0, 1.0

    def update(self, index):
        self.count += 1
        self.weight = 1 / self.count
        self.value = self.value.lerp(torch.randn(1), self.weight)
        return self.value

    def state_dict(self):
        return {"mean": self.value.clone()}

    def load_state_dict(self, state):
        self.value = state["mean"]


class ResetsItsCount(Average):
    def load_state_dict(self, state):
        self.count, self.weight = 0, 1.0
        super().load_state_dict(state)


class DoesNotLoadItsCount(Average):
    def state_dict(self):
        return {**super().state_dict(), "count": self.count}


class Complete(Average):
    """It saves the count under another name, and works the weight out again."""

    def state_dict(self):
        return {**super().state_dict(), "n": self.count}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.count = state["n"]
        self._derive()

    def _derive(self):
        self.weight = 1 / self.count


class SavesItsDict(Average):
    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


def averaging(kind, entry=lambda average: average):
    average = kind()
    return {"average": entry(average)}, average.update


@pytest.mark.parametrize("kind", [Average, ResetsItsCount, DoesNotLoadItsCount])
def test_what_a_state_dict_leaves_out_is_noticed(tmp_path, kind):
    assert_warned_and_mended(tmp_path, partial(averaging, kind), "average.count", "average.weight")


@pytest.mark.parametrize("kind", [Complete, SavesItsDict])
def test_what_an_objects_own_code_brings_back_is_silent(run, kind):
    assert_exact_and_silent(run, partial(averaging, kind))


def test_what_attributes_leaves_out_is_noticed(run):
    outcome = trial(run, partial(averaging, Average, lambda average: tk.attributes(average, "value", "weight")))
    (warning,) = outcome.warnings
    assert "average.count" in warning


@pytest.mark.parametrize("names", [(), ("value", "count")])
def test_what_attributes_is_told_to_skip_is_silent(run, names):
    assert_exact_and_silent(run, partial(averaging, Average, lambda it: tk.attributes(it, *names, skip="weight")))


def test_extra_state_is_silent_even_if_it_is_a_childs(run):
    class Parent(nn.Sequential):
        def get_extra_state(self):
            return self[1].calls

        def set_extra_state(self, state):
            self[1].calls = state

    assert_exact_and_silent(run, lambda: trainer(Parent(small(), Counts())))


def test_a_value_that_is_an_entry_of_its_own_is_silent(run):
    def set_up():
        start, advance = KINDS["a nested dict"]
        layer = Keeps(start(), advance)
        return trainer(nn.Sequential(small(), layer), kept=layer.kept)

    assert_exact_and_silent(run, set_up)


def test_what_another_checkpointer_saves_is_silent(tmp_path):
    layer = Counts()
    first = tk.Checkpointer(tmp_path / "first", {"model": layer})
    with first, tk.Checkpointer(tmp_path / "second", {"calls": tk.attributes(layer, "calls")}):
        layer(1)
        first.save(1)
    assert steps_in(tmp_path / "first") == [1]


def test_a_change_between_later_saves_is_an_inexact_warning_at_the_users_line(run):
    layer = Counts()
    with tk.Checkpointer(run, {"model": layer}) as ckpt:
        ckpt.save(1)
        layer(1)
        with pytest.warns(tk.InexactWarning, match="model.calls") as caught:
            ckpt.save(2)
        layer(1)
        ckpt.save(3)
    assert [warning.filename for warning in caught] == [__file__]
    assert steps_in(run) == [1, 2, 3]


def test_what_the_script_sets_before_the_resume_is_configuration(run):
    model = small()
    with collected_warnings() as warnings, tk.Checkpointer(run, {"model": model}) as ckpt:
        model[2].p = 0.3
        ckpt.resume()
        ckpt.save(1)
    assert warnings == []


def test_an_entry_that_is_added_later_is_watched(run):
    state = {"model": small()}
    with tk.Checkpointer(run, state) as ckpt:
        state["late"] = Counts()
        ckpt.save(1)
        state["late"](1)
        with pytest.warns(tk.InexactWarning, match="late.calls"):
            ckpt.save(2)


def test_the_watch_keeps_no_tensor_or_layer_alive(run):
    model = small()
    model.table = torch.ones(3)
    references = [weakref.ref(model.table), weakref.ref(model[2])]
    with tk.Checkpointer(run, {"model": model}) as ckpt:
        model.table, model[2] = torch.ones(3), nn.Dropout(0.1)
        gc.collect()
        assert [reference() for reference in references] == [None, None]
        ckpt.save(1)


class HiddenInAList(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden = [torch.zeros(6, 2)]

    def forward(self, inputs):
        self.hidden[0] = inputs + self.hidden[0].detach()
        return self.hidden[0]


class HiddenInAHelper(Remembers):
    def _recall(self):
        return self.hidden.detach()

    def _keep(self, outputs):
        self.hidden = outputs

    def forward(self, inputs):
        outputs = inputs + self._recall()
        self._keep(outputs)
        return outputs


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden = torch.zeros(6, 2)

    def forward(self, inputs):
        self.hidden = inputs.tanh()
        return self.hidden


class HiddenInAChild(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = Cell()

    def forward(self, inputs):
        earlier = self.cell.hidden.detach()
        return self.cell(inputs + earlier)


class AveragesInACache(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean_cache = torch.zeros(2)

    def _update(self, inputs):
        if self.training:
            self.mean_cache = 0.9 * self.mean_cache + 0.1 * inputs.detach().mean(0)

    def forward(self, inputs):
        self._update(inputs)
        return inputs - self.mean_cache


class DrawsAMaskOnce(nn.Module):
    mask = None

    def forward(self, inputs):
        if self.mask is None:
            self.mask = torch.rand(inputs.shape).tril()
        return inputs * self.mask


class CachesTheLastBatch(nn.Module):
    def __init__(self):
        super().__init__()
        self.cache = {}

    def forward(self, inputs):
        outputs = inputs + self.cache.get("last", 0)
        self.cache["last"] = inputs.detach()
        return outputs


class CachesItsFirstMean(nn.Module):
    cached_mean = None

    def forward(self, inputs):
        if self.cached_mean is None:
            mean = inputs.mean(0)
            self.cached_mean = mean.detach()
        return inputs - self.cached_mean


class CachesADraw(nn.Module):
    noise_cache = None

    def forward(self, inputs):
        if self.noise_cache is None:
            self.noise_cache = torch.randn(2)
        return inputs + self.noise_cache


def with_last_mean(layer, inputs):
    return inputs + layer.last


class IsReadByAFunction(nn.Module):
    last = 0.0

    def forward(self, inputs):
        outputs = with_last_mean(self, inputs)
        self.last = inputs.detach().mean()
        return outputs


class ReadsItsLastLoss(nn.Module):
    last = 0.0

    def forward(self, inputs):
        outputs = inputs + self.last
        self.last = inputs.mean().item()
        return outputs


class CountsOnAParameter(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(1))

    def forward(self, inputs):
        self.scale.uses = getattr(self.scale, "uses", 0) + 1
        return inputs * self.scale * self.scale.uses


@pytest.mark.parametrize(
    ("layer", "path"),
    [
        (HiddenInAList, "hidden"),
        (HiddenInAHelper, "hidden"),
        (HiddenInAChild, "cell.hidden"),
        (AveragesInACache, "mean_cache"),
        (DrawsAMaskOnce, "mask"),
        (CachesTheLastBatch, "cache"),
        (CachesItsFirstMean, "cached_mean"),
        (CachesADraw, "noise_cache"),
        (IsReadByAFunction, "last"),
        (ReadsItsLastLoss, "last"),
        (CountsOnAParameter, "scale.uses"),
    ],
)
def test_state_that_looks_like_a_result_or_a_cache_is_noticed(tmp_path, layer, path):
    assert_warned_and_mended(tmp_path, partial(with_layer, layer), f"model.1.{path}")


class Doubles:
    calls = 0

    def __call__(self, layer, inputs, outputs):
        return self.apply(outputs)

    def apply(self, outputs):
        self.calls += 1
        return outputs * self.calls


def with_hook(hook_of):
    model = small()
    model[0].register_forward_hook(hook_of(Doubles()))
    return trainer(model)


def with_bound_method():
    model = small()
    model.scaled = Doubles().apply
    return trainer(model, lambda: model.scaled(model(torch.randn(6, 4))).square().mean())


def with_dict_subclass(base):
    class Table(base):
        lookups = 0

    def look_up(table):
        table.lookups += 1
        return table, table.lookups

    return with_layer(lambda: Keeps(Table(a=1), look_up))


def with_changed_defaults():
    def step(index):
        optimizer.defaults["lr"] /= 2
        return optimizer.defaults["lr"]

    model = small()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return {"model": model, "optimizer": optimizer}, step


@pytest.mark.parametrize(
    ("set_up", "path"),
    [
        (partial(with_hook, lambda hook: hook), "model.0._forward_hooks[0].calls"),
        (partial(with_hook, lambda hook: hook.__call__), "model.0._forward_hooks[0].__self__.calls"),
        (with_bound_method, "model.scaled.__self__.calls"),
        (partial(with_dict_subclass, dict), "model.1.kept.lookups"),
        (partial(with_dict_subclass, UserDict), "model.1.kept.lookups"),
        (with_changed_defaults, "optimizer.defaults"),
    ],
)
def test_state_is_noticed_behind_code_and_beside_items(tmp_path, set_up, path):
    assert_warned_and_mended(tmp_path, set_up, path)


@pytest.mark.parametrize("make", [itertools.count, lambda: iter(range(99)), lambda: (each / 2 for each in range(99))])
def test_an_iterator_is_noticed(run, make):
    outcome = trial(run, partial(with_layer, lambda: Keeps(make(), same(next))))
    (warning,) = outcome.warnings
    assert "model.1.kept" in warning
    assert "An iterator cannot be stored" in warning


def test_a_layer_that_training_puts_in_eval_mode_is_noticed(tmp_path):
    def set_up():
        def step(index):
            if index == 1:
                model[1].eval()
            return model(torch.randn(6, 4))

        model = small()
        return {"model": model}, step

    assert_warned_and_mended(tmp_path, set_up, "model.1.training")


def test_a_trained_part_that_is_frozen_gets_one_warning_although_it_has_a_twin(tmp_path):
    def set_up():
        model = nn.ModuleDict({name: nn.Sequential(small(), nn.Linear(2, 4), small()) for name in ("first", "second")})

        def loss():
            return sum(part(torch.randn(6, 4)) for part in model.values()).square().mean()

        optimizer = torch.optim.AdamW(model.parameters())

        def step(index):
            if index == 1:
                model.first.eval()
            optimizer.zero_grad()
            value = loss()
            value.backward()
            optimizer.step()
            return value

        return {"model": model, "optimizer": optimizer}, step

    outcome = trial(tmp_path / "as it is", set_up)
    assert not outcome.is_exact
    (warning,) = outcome.warnings
    assert "(of BatchNorm1d, Dropout)" in warning
    assert_exact_and_silent(tmp_path / "mended", following_advice(set_up, [warning]))


class PassesOn:
    """A wrapper of an optimizer that is not itself one."""

    def __init__(self, optimizer):
        self.optimizer = optimizer

    def state_dict(self):
        return self.optimizer.state_dict()

    def load_state_dict(self, state):
        self.optimizer.load_state_dict(state)


def accumulating_in_a_wrapper(batches):
    model = nn.Linear(4, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(index):
        if index % batches == 0:
            optimizer.zero_grad()
        model(torch.randn(6, 4)).square().mean().backward()
        if (index + 1) % batches == 0:
            optimizer.step()
        return model.weight

    return {"model": model, "wrapper": PassesOn(optimizer)}, step


def test_gradients_that_a_wrapper_of_an_optimizer_would_lose_are_noticed(tmp_path):
    set_up = partial(accumulating_in_a_wrapper, 2)
    outcome = trial(tmp_path / "as it is", set_up)
    assert not outcome.is_exact
    (warning,) = outcome.warnings
    assert warning.startswith("wrapper.optimizer has accumulated gradients")
    assert_exact_and_silent(tmp_path / "mended", following_advice(set_up, [warning]))
    assert_exact_and_silent(tmp_path / "saved after steps", partial(accumulating_in_a_wrapper, 3))


def test_a_layer_that_is_replaced_by_another_kind_is_noticed_and_one_that_is_wrapped_is_not(run):
    model = small()
    with collected_warnings() as warnings, tk.Checkpointer(run, {"model": model}) as ckpt:
        model[0], model[2] = nn.DataParallel(model[0]), nn.Tanh()
        ckpt.save(1)
        ckpt.save(2)
    (warning,) = warnings
    assert "model.2 (" in warning
    assert "replace it again" in warning


class SavesAnothersCount(nn.Sequential):
    calls = 0

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


def test_an_attribute_is_not_taken_for_saved_because_another_of_its_name_is(tmp_path):
    assert_warned_and_mended(tmp_path, lambda: trainer(SavesAnothersCount(small(), Counts())), "model.1.calls")


def test_a_key_that_a_state_dict_leaves_out_of_a_dict_is_noticed(tmp_path):
    class Tally:
        def __init__(self):
            self.counts = {"steps": 0, "tokens": 0}

        def step(self, index):
            self.counts["steps"] += 1
            self.counts["tokens"] += 5
            return self.counts["tokens"]

        def state_dict(self):
            return {"steps": self.counts["steps"]}

        def load_state_dict(self, state):
            self.counts["steps"] = state["steps"]

    def set_up():
        tally = Tally()
        return {"tally": tally}, tally.step

    assert_warned_and_mended(tmp_path, set_up, "tally.counts")


def test_going_back_does_not_hide_a_loss_from_the_next_save(run):
    layer = Counts()
    with tk.Checkpointer(run, {"model": layer}) as ckpt:
        ckpt.save(1)
        layer(1)
        ckpt.resume()
        with pytest.warns(tk.InexactWarning, match="model.calls"):
            ckpt.save(2)


def test_as_an_error_the_warning_names_every_loss(run):
    state, step = averaging(Average)
    with tk.Checkpointer(run, state) as ckpt:
        step(0), step(1)
        with pytest.raises(tk.InexactWarning, match=r"(?s)average\.count.*average\.weight"):
            ckpt.save(1)
