"""Fine-tuning from two parts of another model, with two models on one optimizer, rare milestones and a frequent latest.

python examples/finetuning_from_parts.py runs/finetune --steps 50
torchrun --nproc-per-node 2 examples/finetuning_from_parts.py runs/two_ranks
"""

import argparse
from collections import OrderedDict

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import torchkeep as tk


def named(**layers):
    return nn.Sequential(OrderedDict(layers))


def encoder():
    return nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU())


class Trainer:
    """It takes its iterator when it is built. After a resume, that iterator goes on from the saved batch."""

    def __init__(self, model, head, optimizer, loader):
        self.model, self.head, self.optimizer, self.loader = model, head, optimizer, loader
        self.device = next(model.parameters()).device
        self.batches = iter(loader)

    def train_step(self):
        try:
            inputs, targets = next(self.batches)
        except StopIteration:
            self.batches = iter(self.loader)
            inputs, targets = next(self.batches)
        nn.functional.mse_loss(self.head(self.model(inputs.to(self.device))), targets.to(self.device)).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("directory")
parser.add_argument("--steps", type=int, default=50)
parser.add_argument("--donor", help="the other model's file; by default a made-up one")
args = parser.parse_args()
if dist.is_torchelastic_launched():
    dist.init_process_group()

torch.manual_seed(0)
points = torch.randn(112, 8)
dataset = TensorDataset(points, points.norm(dim=1, keepdim=True))
sampler = DistributedSampler(dataset) if dist.is_initialized() else None
loader = tk.resumable(DataLoader(dataset, 16, shuffle=sampler is None, sampler=sampler))
made_up = named(atlas_tower=named(encoder=encoder(), projection_layer=nn.Linear(32, 16)), text_tower=nn.Linear(4, 16))
model = named(backbone=named(encoder=encoder()), projection_layer=nn.Linear(32, 16), mixer=nn.Linear(16, 16))
head = nn.Sequential(nn.Dropout(0.1), nn.Linear(16, 1))

print(tk.count_parameters(model))
model = tk.prepare_model(model, find_unused_parameters=True)  # the device, SyncBatchNorm and DDP
head = tk.prepare_model(head)
optimizer = torch.optim.AdamW([*model.parameters(), *head.parameters()], 0.01)
trainer = Trainer(model, head, optimizer, loader)
state = {"model": model, "head": head, "optimizer": optimizer, "data": loader}

with tk.Checkpointer(args.directory, state, keep=[tk.Last(2), tk.Every(20)], every=5) as ckpt:
    resumed = ckpt.resume(strict=False)  # what no longer fits is skipped, with a warning
    if resumed.path is None:
        rename = {"atlas_tower.encoder": "backbone.encoder", "atlas_tower.projection_layer": "projection_layer"}
        print(tk.load_weights(model, args.donor or made_up.state_dict(), rename=rename, strict=False))
    step = resumed.step
    while step < args.steps:
        trainer.train_step()
        step += 1
        ckpt.maybe_save(step)
    ckpt.save(step)

if dist.is_initialized():
    dist.destroy_process_group()
