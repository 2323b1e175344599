"""Pictures are written, and change nothing."""

import io

import lightning.pytorch as pl
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import DataLoader

import torchkeep as tk
from tests.sameness import assert_same
from torchkeep.lightning import ImageLogger


class Painter(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.BatchNorm1d(8).eval())

    def training_step(self, batch):
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def log_images(self, batch, split, word="a"):
        self.net(batch)
        levels = torch.tensor([-3.0, 0, 1]).view(3, 1, 1, 1).expand(3, 1, 4, 4)
        return {"text": [word, split, "c"], "levels": levels, "clip": torch.randn(3, 3, 5, 4, 4)}


def train(run, *callbacks, logger=False):
    torch.manual_seed(0)
    model = Painter()
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = pl.Trainer(
        max_epochs=2, accelerator="cpu", default_root_dir=run, callbacks=list(callbacks), logger=logger, **quiet
    )
    trainer.fit(model, DataLoader(torch.randn(8, 2), 4))
    return model.state_dict()


@pytest.mark.parametrize("frequency", [1, -1])
def test_training_is_the_same_with_pictures(run, frequency):
    assert_same(train(run, ImageLogger(frequency)), train(run))
    assert len(list(run.glob("images/train/*"))) == (12 if frequency == 1 else 0)


def test_files_hold_captions_grids_and_videos(run):
    train(run, ImageLogger(3, max_images=2, log_images_kwargs={"word": "é"}))
    clip, levels, text = sorted(run.glob("images/train/*"))
    assert text.read_text(encoding="utf-8").split() == ["é", "train"]
    with Image.open(levels) as grid, Image.open(clip) as video:
        assert (grid.size, grid.getpixel((0, 0)), grid.getpixel((4, 0))) == ((8, 4), (0, 0, 0), (128, 128, 128))
        assert video.n_frames == 5


def test_tensorboard_gets_all_three(run):
    train(run, ImageLogger(3), logger=pl.loggers.TensorBoardLogger(run, "", ""))
    events = EventAccumulator(str(run)).Reload()
    assert Image.open(io.BytesIO(events.Images("train/clip")[0].encoded_image_string)).n_frames == 5
    assert [(event.step, event.width) for event in events.Images("train/levels")] == [(3, 12)]
    assert events.Tensors("train/text/text_summary")[0].tensor_proto.string_val == [b"a\n\ntrain\n\nc"]


def test_pictures_that_cannot_be_written_do_not_stop_training(run):
    run.mkdir()
    (run / "images").write_text("a file, where the folder should be")
    with pytest.warns(tk.TorchkeepWarning, match="Training goes on without"):
        assert_same(train(run, ImageLogger(3)), train(run))
