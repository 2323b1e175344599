import pytest
import torch

import torchkeep as tk
from tests.overlapping import OverlapCases, addresses, step, writer_held_back
from tests.processes import in_new_process
from tests.runs import contents


class TestOnTheCpu(OverlapCases):
    device = "cpu"

    @pytest.mark.parametrize("memory", ["seen by NumPy", "from NumPy", "shared"])
    def test_memory_that_others_can_write_is_copied_at_once(self, run, memory):
        state = self.trained()
        weight = state["model"][0].weight
        if memory == "shared":
            weight.share_memory_()
        elif memory == "from NumPy":
            weight.data = torch.from_numpy(weight.detach().numpy().copy())
        view = torch.from_dlpack(weight.detach()) if memory == "shared" else weight.detach().numpy()
        expected = contents(state)
        with tk.Checkpointer(run, state, overlap=True) as ckpt, writer_held_back():
            ckpt.save(1)
            view[1, 1] = 7
        self.assert_holds(run, expected)

    def test_a_compiled_step_changes_nothing_in_the_checkpoint(self, run):
        self.assert_holds(run, in_new_process(_save_before_a_compiled_step, run))


def _save_before_a_compiled_step(run):
    state = TestOnTheCpu().trained()
    state["optimizer"].step = torch.compile(state["optimizer"].step, backend="eager")
    step(state)
    expected, before = contents(state), addresses(state)
    with tk.Checkpointer(run, state, overlap=True) as ckpt, writer_held_back():
        ckpt.save(1)
        step(state)
    assert addresses(state) == before
    return expected


def test_it_is_refused_without_a_copy(run):
    with pytest.raises(tk.UsageError, match="background=False"):
        tk.Checkpointer(run, {"model": torch.nn.Linear(2, 2)}, overlap=True, background=False)
