"""The cases for `overlap=True`. A subclass says on which device they run."""

import threading
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.dlpack import to_dlpack

import torchkeep as tk
from tests.runs import contents, save_once, steps_in
from tests.sameness import assert_same
from torchkeep.tensors.late_copy import LateCopy

WIDTH = 512  # a weight of 1 MiB, the smallest that is copied late


def passes(state):
    loss = state["model"](torch.randn(4, WIDTH, device=state["model"][0].weight.device)).square().mean()
    loss.backward()
    return loss


def step(state):
    passes(state)
    state["optimizer"].step()
    state["optimizer"].zero_grad()


def step_with_a_closure(state):
    state["optimizer"].step(lambda: passes(state))


def step_with_a_named_closure(state):
    state["optimizer"].step(closure=lambda: passes(state))


def step_of_another_optimizer(state):
    passes(state)
    torch.optim.SGD(state["model"].parameters(), lr=1.0).step()


def clip(state):
    with torch.no_grad():
        state["model"][0].weight.clamp_(-0.04, 0.04)


def write_one_element_through_data(state):
    state["model"][0].weight.data[1, 1] = 7


def replace_data(state):
    weight = state["model"][0].weight
    weight.data = torch.zeros_like(weight)


def swap_in_an_average(state):
    model = state["model"]
    model.load_state_dict({name: torch.zeros_like(value) for name, value in model.state_dict().items()})


def reset_the_moments(state):
    torch._foreach_zero_([each["exp_avg"] for each in state["optimizer"].state.values()])


STEPS = [step, step_with_a_closure, step_with_a_named_closure, step_of_another_optimizer]
CHANGES = [clip, write_one_element_through_data, replace_data, swap_in_an_average, reset_the_moments]


@contextmanager
def writer_held_back():
    """The writer does not get to its copy before the block ends, which is the worst timing there can be."""
    may_go_on, finish = threading.Event(), LateCopy.finish
    training_thread = threading.current_thread()

    def finish_when_allowed(late_copy):
        if threading.current_thread() is not training_thread:
            may_go_on.wait()
        finish(late_copy)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LateCopy, "finish", finish_when_allowed)
        try:
            yield
        finally:
            may_go_on.set()


def addresses(state):
    return [parameter.data_ptr() for parameter in state["model"].parameters()]


class OverlapCases:
    device = None

    @pytest.fixture(autouse=True)
    def nothing_compiled(self, monkeypatch):
        """An earlier test of this process may have compiled something, after which weights are copied at once."""
        monkeypatch.setitem(counters["stats"], "unique_graphs", 0)

    def trained(self):
        model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, WIDTH)).to(self.device)
        state = {"model": model, "optimizer": torch.optim.Adam(model.parameters())}
        step(state)
        return state

    def assert_holds(self, run, expected):
        state = self.trained()
        with tk.Checkpointer(run, state) as ckpt:
            ckpt.resume()
        assert_same(contents(state), expected)

    @pytest.mark.parametrize("afterwards", [*STEPS, *CHANGES])
    def test_the_checkpoint_has_the_values_from_the_call(self, run, afterwards):
        state = self.trained()
        expected = contents(state)
        with tk.Checkpointer(run, state, overlap=True) as ckpt, writer_held_back():
            ckpt.save(1)
            afterwards(state)
        self.assert_holds(run, expected)

    @pytest.mark.parametrize("afterwards", STEPS)
    def test_a_step_waits_and_so_moves_no_tensor(self, run, afterwards):
        state = self.trained()
        before = addresses(state)
        with tk.Checkpointer(run, state, overlap=True) as ckpt, writer_held_back():
            ckpt.save(1)
            afterwards(state)
        assert addresses(state) == before

    def test_another_save_or_a_load_moves_no_tensor(self, run, tmp_path):
        state = self.trained()
        before, final = addresses(state), tmp_path / "final"
        others = [
            lambda: tk.save(final, state),
            lambda: save_once(tmp_path / "second", state, background=False),
            lambda: tk.load_weights(state["model"], final),
        ]
        with tk.Checkpointer(run, state, overlap=True) as ckpt:
            for number, other in enumerate(others):
                ckpt.save(number)
                other()
        assert addresses(state) == before

    def test_a_step_gets_an_argument_that_is_no_closure_as_it_is(self, run):
        class TakesTheModel(torch.optim.SGD):
            def step(self, model):
                return model

        state = self.trained()
        with tk.Checkpointer(run, state, overlap=True) as ckpt:
            ckpt.save(1)
            assert TakesTheModel(state["model"].parameters()).step(state["model"]) is state["model"]

    def test_a_tensor_that_changed_early_is_copied_at_once_from_then_on(self, run):
        state, moved = self.trained(), []
        with tk.Checkpointer(run, state, overlap=True) as ckpt:
            for number in (1, 2):
                before = addresses(state)
                with writer_held_back():
                    ckpt.save(number)
                    clip(state)
                ckpt.wait()
                moved.append(addresses(state) != before)
        assert moved == [True, False]

    def test_training_is_the_same_as_without_it(self, tmp_path):
        ends = []
        for overlap in (False, True):
            torch.manual_seed(0)
            state = self.trained()
            with tk.Checkpointer(tmp_path / str(overlap), state, overlap=overlap) as ckpt:
                for number in range(1, 5):
                    step(state)
                    ckpt.save(number)
                    if number == 2:
                        clip(state)
            ends.append(contents(state))
        assert_same(*ends)
        self.assert_holds(tmp_path / "True", ends[0])

    def test_going_back_right_after_a_save_restores_it(self, run):
        state = self.trained()
        expected = contents(state)
        with tk.Checkpointer(run, state, overlap=True) as ckpt:
            ckpt.save(1)
            clip(state)
            ckpt.resume()
        assert_same(contents(state), expected)

    def test_a_write_around_torch_fails_the_save_and_not_the_next_one(self, run):
        state = self.trained()
        view = torch.from_dlpack(to_dlpack(state["model"][0].weight.detach()))
        with tk.Checkpointer(run, state, overlap=True) as ckpt:
            ckpt.save(1)
            ckpt.wait()
            with writer_held_back():
                ckpt.save(2)
                view.mul_(2)
                torch.equal(view, view)  # on a GPU, this waits for the write
            with pytest.raises(tk.UsageError, match=r"model\.0\.weight changed during the copy"):
                ckpt.wait()
            expected = contents(state)
            with writer_held_back():
                ckpt.save(3)
                view.mul_(2)
        assert steps_in(run) == [1, 3]
        self.assert_holds(run, expected)
