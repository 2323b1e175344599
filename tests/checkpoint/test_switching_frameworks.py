"""A run goes on from what Lightning, Trainer, Accelerate and torch.distributed.checkpoint really write."""

import pytest
import torch
from torch.utils.data import DataLoader

import torchkeep as tk
from tests.checkpoint.test_switching import advance, assert_goes_on, trained, with_schedule
from tests.runs import network, training
from tests.weights.test_matching import assert_loads

pytestmark = pytest.mark.slow


@pytest.mark.filterwarnings("ignore::UserWarning:lightning")
def test_a_lightning_checkpoint_resumes(run, tmp_path):
    import lightning

    state = with_schedule()

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.body, self.drop, self.fc = state["model"]

        def training_step(self, batch):
            return state["model"](batch).square().mean()

        def configure_optimizers(self):
            return [state["optimizer"]], [{"scheduler": state["scheduler"], "interval": "step"}]

    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(default_root_dir=tmp_path, max_epochs=2, accelerator="cpu", **quiet)
    trainer.fit(Task(), DataLoader(torch.randn(8, 4), batch_size=4))
    # One is written as the last epoch ends and one after it, and Lightning's "epoch" differs between them.
    during, after = trainer.checkpoint_callback.best_model_path, tmp_path / "final.ckpt"
    trainer.save_checkpoint(after)
    assert_loads(network(), during, state["model"])
    with pytest.warns(tk.TorchkeepWarning), tk.Checkpointer(run, with_schedule()) as ckpt:
        late = ckpt.resume(after)
    outcome = assert_goes_on(run, with_schedule, state, during)
    assert (outcome.step, outcome.epoch) == (late.step, late.epoch) == (4, 2)


@pytest.mark.parametrize("folder", ["checkpoint-4", "."])
def test_a_trainer_checkpoint_resumes(run, tmp_path, folder):
    import transformers

    class Trainer(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            return model(inputs["x"]).square().mean()

    state = with_schedule()
    options = {"use_cpu": True, "report_to": [], "remove_unused_columns": False, "disable_tqdm": True}
    arguments = transformers.TrainingArguments(
        str(tmp_path / "old"), num_train_epochs=2, per_device_train_batch_size=4, save_steps=2, **options
    )
    data = [{"x": row} for row in torch.randn(8, 4)]
    Trainer(state["model"], arguments, train_dataset=data, optimizers=(state["optimizer"], state["scheduler"])).train()
    assert_loads(network(), tmp_path / "old" / "checkpoint-4", state["model"])
    outcome = assert_goes_on(run, with_schedule, state, initial=tmp_path / "old" / folder)
    assert (outcome.step, outcome.epoch) == (4, 2)


@pytest.mark.parametrize("safe", [True, False])
def test_an_accelerate_folder_resumes(run, tmp_path, safe):
    from accelerate import Accelerator

    state, accelerator = trained(with_schedule), Accelerator(cpu=True)
    accelerator.prepare(*state.values())
    accelerator.save_state(tmp_path / "step_4", safe_serialization=safe)
    assert_loads(network(), tmp_path / "step_4", state["model"])
    assert assert_goes_on(run, with_schedule, state, tmp_path / "step_4").step == 4


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("by_name", [True, False])
def test_a_distributed_checkpoint_folder_resumes(run, tmp_path, by_name):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict

    state = training()
    advance(state)
    model, optimizer = get_state_dict(*state.values()) if by_name else (v.state_dict() for v in state.values())
    dcp.save({"model": model, "optimizer": optimizer, "step": 4}, checkpoint_id=tmp_path / "old", no_dist=True)
    assert_loads(network(), tmp_path / "old", state["model"])
    assert assert_goes_on(run, training, state, tmp_path / "old").step == 4
