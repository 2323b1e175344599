"""A GAN: two models, two optimizers and an endless loader.

python examples/gan.py runs/gan --steps 60
torchkeep check -- python examples/gan.py {dir}
"""

import argparse

import torch
from torch import nn
from torch.nn.functional import softplus
from torch.nn.utils.parametrizations import spectral_norm
from torch.utils.data import DataLoader

import torchkeep as tk

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("directory")
parser.add_argument("--steps", type=int, default=60)
args = parser.parse_args()

torch.manual_seed(0)
ring = nn.functional.normalize(torch.randn(112, 2))
loader = tk.resumable(DataLoader(ring, 16, shuffle=True))
generator = nn.Sequential(nn.Linear(4, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 2))
critic = nn.Sequential(spectral_norm(nn.Linear(2, 32)), nn.LeakyReLU(0.2), nn.Linear(32, 1))
generator_optimizer = torch.optim.Adam(generator.parameters(), 1e-3, betas=(0.5, 0.999))
critic_optimizer = torch.optim.Adam(critic.parameters(), 2e-3, betas=(0.5, 0.999))
state = {
    "generator": generator,
    "critic": critic,
    "generator_optimizer": generator_optimizer,
    "critic_optimizer": critic_optimizer,
    "data": loader,
}

with tk.Checkpointer(args.directory, state, keep=[tk.Last(2), tk.Every(20, entries=["generator"])], every=5) as ckpt:
    step = ckpt.resume().step
    batches = loader.forever()
    while step < args.steps:
        real = next(batches)
        fake = generator(torch.randn(len(real), 4))

        critic_optimizer.zero_grad()
        (softplus(-critic(real)) + softplus(critic(fake.detach()))).mean().backward()
        critic_optimizer.step()

        generator_optimizer.zero_grad()
        softplus(-critic(fake)).mean().backward()
        generator_optimizer.step()

        step += 1
        if ckpt.maybe_save(step):
            print(f"step {step}: mean radius {fake.norm(dim=1).mean():.3f}")
    ckpt.save(step)
