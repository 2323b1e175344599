"""No DataLoader: batches are drawn at random from one array. A restart builds the model from the checkpoint's config.

python examples/model_from_config.py runs/tokens --width 48 --steps 30
python examples/model_from_config.py runs/tokens --steps 60
torchrun --nproc-per-node 2 examples/model_from_config.py runs/two_ranks
"""

import argparse

import torch
import torch.distributed as dist
from torch import nn

import torchkeep as tk


def build_model(vocabulary, width):
    return nn.Sequential(nn.Embedding(vocabulary, width), nn.Dropout(0.1), nn.Linear(width, vocabulary))


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("directory")
parser.add_argument("--steps", type=int, default=60)
parser.add_argument("--width", type=int, default=16, help="of a new model; a saved one keeps its own")
args = parser.parse_args()
if dist.is_torchelastic_launched():
    dist.init_process_group("gloo")

saved = tk.find(args.directory)  # reads no tensor
config = saved.config if saved else {"model": {"vocabulary": 32, "width": args.width}, "lr": 0.01}

torch.manual_seed(0)
tokens = torch.randint(1, 4, (4096,)).cumsum(0) % config["model"]["vocabulary"]
model = tk.prepare_model(build_model(**config["model"]), "cpu")
optimizer = torch.optim.AdamW(model.parameters(), config["lr"])
if dist.is_initialized():
    torch.manual_seed(1 + dist.get_rank())  # each rank draws its own batches

with tk.Checkpointer(
    args.directory, {"model": model, "optimizer": optimizer}, keep=[tk.Last(3)], every=10, config=config
) as ckpt:
    step = ckpt.resume().step
    while step < args.steps:
        places = torch.randint(len(tokens) - 1, (64,))  # the global generators are in every checkpoint
        loss = nn.functional.cross_entropy(model(tokens[places]), tokens[places + 1])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        step += 1
        if ckpt.maybe_save(step):
            print(f"step {step}: loss {loss.item():.4f}")
    ckpt.save(step)

if dist.is_initialized():
    dist.destroy_process_group()
