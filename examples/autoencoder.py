"""An autoencoder of scikit-learn's handwritten digits, trained by Lightning from autoencoder.yaml.

    python examples/autoencoder.py runs/digits lightning.trainer.max_epochs=20

The same command resumes. `tensorboard --logdir runs/digits` shows the losses, learning rates and pictures.
"""

import argparse
from pathlib import Path

import lightning.pytorch as pl
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader

from torchkeep.lightning import fit


class Autoencoder(pl.LightningModule):
    def __init__(self, width, code, learning_rate, monitor):
        super().__init__()
        self.save_hyperparameters()
        self.encoder = nn.Sequential(nn.Flatten(), nn.Linear(64, width), nn.ReLU(), nn.Linear(width, code))
        self.decoder = nn.Sequential(nn.Linear(code, width), nn.ReLU(), nn.Dropout(0.05), nn.Linear(width, 64))

    def forward(self, images):
        return self.decoder(self.encoder(images)).tanh().view_as(images)

    def training_step(self, images):
        loss = nn.functional.mse_loss(self(images), images)
        self.log("train_loss", loss)
        return loss

    def validation_step(self, images):
        self.log("val_loss", nn.functional.mse_loss(self(images), images), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=self.hparams.learning_rate)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)]

    def log_images(self, images):
        return {"inputs": images, "reconstructions": self(images)}


class Digits(pl.LightningDataModule):
    def __init__(self, batch_size):
        super().__init__()
        self.batch_size = batch_size
        self.images = torch.tensor(load_digits().images, dtype=torch.float32).unsqueeze(1) / 8 - 1

    def train_dataloader(self):
        return DataLoader(self.images[:1536], self.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.images[1536:], self.batch_size)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--config", default=Path(__file__).with_suffix(".yaml"))
    arguments = parser.parse_args()
    trainer = fit(arguments.config, arguments.run, overrides=arguments.overrides)
    print("best:", trainer.checkpoint_callback.best_model_path)
