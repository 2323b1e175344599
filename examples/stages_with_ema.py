"""Training in stages, with a moving average of the weights that both resumes and loads as a model.

python examples/stages_with_ema.py runs/stage1
python examples/stages_with_ema.py runs/stage2 --pretrained runs/stage1 --part ema
python examples/stages_with_ema.py runs/stage3 --backup /scratch/backup/stage3
torchrun --nproc-per-node 2 examples/stages_with_ema.py runs/two_ranks
"""

import argparse
import copy
from collections import OrderedDict

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import torchkeep as tk


def build_model():
    encoder = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Dropout(0.1))
    return nn.Sequential(OrderedDict(encoder=encoder, decoder=nn.Linear(32, 1)))


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("directory")
parser.add_argument("--steps", type=int, default=50)
parser.add_argument("--pretrained", help="a whole model to start from, in any format")
parser.add_argument("--part", help="the entry of --pretrained to take")
parser.add_argument("--encoder", help="failing that, an encoder alone")
parser.add_argument("--backup", help="a directory for the saves that the first cannot take")
args = parser.parse_args()
if dist.is_torchelastic_launched():
    dist.init_process_group()

torch.manual_seed(0)
points = torch.randn(112, 8)
dataset = TensorDataset(points, points.norm(dim=1, keepdim=True))
sampler = DistributedSampler(dataset) if dist.is_initialized() else None
loader = tk.resumable(DataLoader(dataset, 16, shuffle=sampler is None, sampler=sampler))
model = build_model()
places = [args.directory, args.backup] if args.backup else [args.directory]
if not any(map(tk.find, places)):  # a run with a checkpoint of its own resumes instead
    if args.pretrained:
        print(tk.load_weights(model, args.pretrained, part=args.part, strict=False))
    elif args.encoder:
        print(tk.load_weights(model.encoder, args.encoder, strict=False))

# The average is kept as a model, so it is saved under the model's names and needs no second file.
ema, averaging = copy.deepcopy(model).requires_grad_(False), {"updates": 0}
model = tk.prepare_model(model)
device = next(model.parameters()).device
ema.to(device)
optimizer = torch.optim.AdamW([{"params": [value], "name": name} for name, value in model.named_parameters()])
state = {"model": model, "optimizer": optimizer, "ema": ema, "averaging": averaging, "data": loader}

with tk.Checkpointer(args.directory, state, keep=[tk.Last(8)], every=5, spare=args.backup) as ckpt:
    step = ckpt.resume(strict=False).step  # the model may have gained or lost weights since
    batches = loader.forever()
    while step < args.steps:
        for group in optimizer.param_groups:
            group["lr"] = (0.01 if "encoder" in group["name"] else 0.03) / np.sqrt(step + 1)
        inputs, targets = next(batches)
        nn.functional.mse_loss(model(inputs.to(device)), targets.to(device)).backward()
        optimizer.step()
        optimizer.zero_grad()
        averaging["updates"] += 1
        for average, value in zip(ema.parameters(), model.parameters(), strict=True):
            average.lerp_(value.detach(), max(0.01, 9 / (10 + averaging["updates"])))
        step += 1
        ckpt.maybe_save(step)
    ckpt.save(step)

if not dist.is_initialized() or dist.get_rank() == 0:
    if args.backup and tk.find(args.backup):
        # Given the directories above these two, it would bring back every stage at once.
        print(f"{len(tk.sync(args.backup, args.directory))} checkpoints came back from {args.backup}")
    averaged = build_model()
    print(tk.load_weights(averaged, args.directory, part="ema"))

if dist.is_initialized():
    dist.destroy_process_group()
