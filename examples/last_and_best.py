"""Training by epochs: the last checkpoint every few, the best whenever it improves, and every metric's record.

python examples/last_and_best.py runs/adam --epochs 12
python examples/last_and_best.py runs/sgd --epochs 18 --from-best runs/adam
torchrun --nproc-per-node 2 examples/last_and_best.py runs/two_ranks
"""

import argparse

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import torchkeep as tk

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("directory")
parser.add_argument("--epochs", type=int, default=12)
parser.add_argument("--from-best", metavar="RUN", help="go on from that run's best, with SGD in place of Adam")
args = parser.parse_args()
if dist.is_torchelastic_launched():
    dist.init_process_group("gloo")

torch.manual_seed(0)
points = torch.randn(320, 8)
labels = (points.sum(dim=1) + torch.randn(320) > 0).long()
dataset = TensorDataset(points[:64], labels[:64])
sampler = DistributedSampler(dataset) if dist.is_initialized() else None
loader = tk.resumable(DataLoader(dataset, 16, shuffle=sampler is None, sampler=sampler))
model = tk.prepare_model(nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 2)), "cpu")
optimizer = (torch.optim.SGD if args.from_best else torch.optim.Adam)(model.parameters(), 0.03)
state = {"model": model, "optimizer": optimizer, "data": loader}


@torch.no_grad()
def validate():
    scores = model.eval()(points[64:])
    model.train()
    accuracy = (scores.argmax(dim=1) == labels[64:]).float().mean()
    return {"accuracy": accuracy, "loss": nn.functional.cross_entropy(scores, labels[64:])}


keep = [tk.Last(2), tk.Best("accuracy", mode="max")]  # with k=None, every earlier best stays too
with tk.Checkpointer(args.directory, state, keep=keep, every=3 * len(loader)) as ckpt:
    if args.from_best:
        # `without` applies to `initial` alone, so a restart keeps this run's own optimizer.
        step = ckpt.resume(initial=tk.find(args.from_best, "best"), without=["optimizer"]).step
    else:
        step = ckpt.resume().step
    for _ in range(loader.epoch, args.epochs):
        for inputs, targets in loader:
            nn.functional.cross_entropy(model(inputs), targets).backward()
            optimizer.step()
            optimizer.zero_grad()
            step += 1
        ckpt.maybe_save(step, metrics=validate())  # saves when it is due, or the best so far
    ckpt.save(step)

    for metric, mode in [("accuracy", "max"), ("loss", "min")]:
        if best := ckpt.best(metric, mode=mode):
            print(f"best {metric}: {best.value:.4f} after epoch {best.epoch}")

if dist.is_initialized():
    dist.destroy_process_group()
