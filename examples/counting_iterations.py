"""A runner that counts iterations: its own scheduler and sampler, a loss scaler, a log, and the last 20 checkpoints.

python examples/counting_iterations.py runs/iterations --steps 60
torchrun --nproc-per-node 2 examples/counting_iterations.py runs/two_ranks
"""

import argparse

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Sampler, TensorDataset

import torchkeep as tk


class PolynomialDecay:
    """No torch class. Having `state_dict` and `load_state_dict` is enough."""

    def __init__(self, optimizer, config):
        self.optimizer, self.config, self.count = optimizer, config, 0

    def step(self):
        self.count += 1
        left = max(1 - self.count / self.config["max_iter"], 0)
        for group in self.optimizer.param_groups:
            group["lr"] = self.config["lr"] * left ** self.config["power"]

    def state_dict(self):
        return {"config": self.config, "count": self.count}

    def load_state_dict(self, saved):
        self.config, self.count = saved["config"], saved["count"]


class IterationSampler(Sampler):
    """It needs no `state_dict`: its position and the count of its passes are found in its attributes."""

    def __init__(self, dataset, draws):
        self.dataset, self.draws = dataset, draws
        self.position, self.passes = 0, 0

    def __iter__(self):
        rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        self.length = self.draws // ranks
        order = None
        for _ in range(self.length):
            if self.position + ranks > len(self.dataset):
                self.position, self.passes, order = 0, self.passes + 1, None
            if order is None:
                order = torch.randperm(len(self.dataset), generator=torch.Generator().manual_seed(self.passes))
            self.position += ranks
            yield int(order[self.position - ranks + rank])

    def __len__(self):
        return self.length  # known only once it has been iterated


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("directory")
parser.add_argument("--steps", type=int, default=60)
args = parser.parse_args()
if dist.is_torchelastic_launched():
    dist.init_process_group()

config = {"lr": 0.01, "power": 0.9, "max_iter": 1000}
run = tk.Run(args.directory, config=config)

torch.manual_seed(0)
points = torch.randn(112, 8)
dataset = TensorDataset(points, points.norm(dim=1, keepdim=True))
loader = tk.resumable(DataLoader(dataset, 16, sampler=IterationSampler(dataset, draws=160)))
model = tk.prepare_model(nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 1)))
device = next(model.parameters()).device
optimizer = torch.optim.AdamW([{"params": model.parameters()}, {"params": []}], config["lr"])  # a group may be empty
scheduler = PolynomialDecay(optimizer, config)
scaler = torch.amp.GradScaler(device.type, growth_interval=8)
state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "scaler": scaler, "data": loader}

with run.checkpointer(state, keep=[tk.Last(20)], every=5) as ckpt:
    step = ckpt.resume().step
    batches = loader.forever()  # keeps the sampler's place, in the middle of an epoch too
    while step < args.steps:
        inputs, targets = next(batches)
        loss = nn.functional.mse_loss(model(inputs.to(device)), targets.to(device))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        scheduler.step()
        step += 1
        if step % 20 == 0:
            run.log.info("step %d: loss %.4f", step, loss.item())
        ckpt.maybe_save(step)
    ckpt.save(step)

if dist.is_initialized():
    dist.destroy_process_group()
