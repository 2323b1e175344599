"""A Q-learning agent: a replay buffer that grows, a target network, and an environment saved in mid-episode.

python examples/replay_buffer.py runs/agent --steps 300
torchkeep check -- python examples/replay_buffer.py {dir}
"""

import argparse
import copy
import random
from collections import deque

import numpy as np
import torch
from torch import nn

import torchkeep as tk


class Corridor:
    """A slippery walk from the middle, with a reward at the right-hand end."""

    def __init__(self):
        self.place, self.rng = 0.0, np.random.default_rng(0)

    def step(self, action):
        self.place = reached = self.place + (0.2 if action else -0.2) + self.rng.normal(0, 0.05)
        if done := abs(reached) >= 1:
            self.place = 0.0
        return float(reached >= 1), reached, done


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("directory")
parser.add_argument("--steps", type=int, default=300)
args = parser.parse_args()

random.seed(0)
torch.manual_seed(0)
world, replay = Corridor(), deque(maxlen=1000)
model = nn.Sequential(nn.Linear(1, 32), nn.ReLU(), nn.Linear(32, 2))
target = copy.deepcopy(model).requires_grad_(False)
optimizer = torch.optim.Adam(model.parameters(), 0.01)
state = {
    "model": model,
    "target": target,
    "optimizer": optimizer,
    "replay": replay,
    "world": tk.attributes(world, "place", "rng"),
}

with tk.Checkpointer(args.directory, state, keep=[tk.Last(2)], every=25) as ckpt:
    step = ckpt.resume().step
    while step < args.steps:
        place = world.place
        explore = random.random() < max(0.1, 1 - step / 200)
        action = random.randrange(2) if explore else int(model(torch.tensor([place])).argmax())
        replay.append((place, action, *world.step(action)))

        if len(replay) >= 16:
            places, actions, rewards, reached, done = torch.tensor(random.sample(replay, 16)).T.unsqueeze(2)
            wanted = rewards + 0.9 * (1 - done) * target(reached).amax(1, keepdim=True)
            optimizer.zero_grad()
            nn.functional.mse_loss(model(places).gather(1, actions.long()), wanted).backward()
            optimizer.step()

        step += 1
        if step % 20 == 0:
            target.load_state_dict(model.state_dict())
        if ckpt.maybe_save(step):
            print(f"step {step}: {len(replay)} transitions, {sum(each[2] for each in replay):.0f} rewarded")
    ckpt.save(step)
