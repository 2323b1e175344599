"""One TensorBoard curve across restarts and rewinds: the run's id names it, and the resumed step trims it.

python examples/tracking.py runs/tracked --steps 60
tensorboard --logdir runs/tensorboard
"""

import argparse

import torch
from torch import nn
from torch.utils.tensorboard import SummaryWriter

import torchkeep as tk

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("directory")
parser.add_argument("--steps", type=int, default=60)
args = parser.parse_args()

config = {"lr": 0.01}
run = tk.Run(args.directory, config=config)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1))
optimizer = torch.optim.AdamW(model.parameters(), config["lr"])

with run.checkpointer({"model": model, "optimizer": optimizer}, keep=[tk.Last(5)], every=10) as ckpt:
    start = ckpt.resume().step
    # purge_step hides what was logged after the checkpoint, before a crash or a rewind.
    with SummaryWriter(run.directory.parent / "tensorboard" / run.id, purge_step=start + 1) as board:
        for step in range(start + 1, args.steps + 1):
            points = torch.randn(16, 8)
            loss = nn.functional.mse_loss(model(points), points.norm(dim=1, keepdim=True))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            board.add_scalar("loss", loss.item(), step)
            if ckpt.maybe_save(step):
                board.flush()
