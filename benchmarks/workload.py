"""The state that every contender saves and restores: a transformer and its AdamW."""

from dataclasses import dataclass

import torch
import xxhash
from torch import nn


@dataclass(frozen=True)
class Size:
    name: str
    vocabulary: int
    context: int
    width: int
    depth: int


GPT2_SMALL = Size("GPT-2 small with AdamW", vocabulary=50257, context=1024, width=768, depth=12)
TINY = Size("A tiny transformer with AdamW", vocabulary=1000, context=32, width=64, depth=2)
MOMENTS = ("exp_avg", "exp_avg_sq", "step")


class Transformer(nn.Module):
    """The parameters of GPT-2, whose output layer is its token embedding."""

    def __init__(self, size):
        super().__init__()
        self.tokens = nn.Embedding(size.vocabulary, size.width)
        self.positions = nn.Embedding(size.context, size.width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(size.width, size.width // 64, 4 * size.width, dropout=0)
            for _ in range(size.depth)
        )
        self.norm = nn.LayerNorm(size.width)

    def forward(self, tokens):
        hidden = self.tokens(tokens) + self.positions.weight[: len(tokens)]
        mask = nn.Transformer.generate_square_subsequent_mask(len(tokens), device=tokens.device)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return self.norm(hidden) @ self.tokens.weight.T


def fresh(size, device="cpu"):
    """The state of a script that has just started: weights in memory, and an optimizer that has taken no step."""
    with torch.device("meta"):
        model = Transformer(size)
    for parameter in model.to_empty(device=device).parameters():
        nn.init.ones_(parameter)
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), 1e-5, fused=True)}


def trained(size, device="cpu"):
    """The state after one step on random gradients, which leaves storage nothing to compress."""
    state = fresh(size, device)
    for parameter in state["model"].parameters():
        parameter.grad = torch.rand_like(parameter)
        parameter.detach().copy_(parameter.grad).sub_(0.5).div_(16)
    state["optimizer"].step()
    state["optimizer"].zero_grad()
    return state


def train_step(state, length=16, passes=1):
    embedding = state["model"].tokens
    tokens = torch.randint(embedding.num_embeddings, (length + 1,), device=embedding.weight.device)
    for _ in range(passes):
        nn.functional.cross_entropy(state["model"](tokens[:-1]), tokens[1:]).backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()


def flat(state):
    """For safetensors, which takes nothing but tensors."""
    found = {}
    for name, parameter in state["model"].named_parameters():
        found[name] = parameter.detach()
        found |= {f"{name}/{key}": state["optimizer"].state[parameter][key] for key in MOMENTS}
    return found


def held_bytes(state):
    return sum(tensor.nbytes for tensor in tensors(state))


def state_dicts(state):
    return {name: entry.state_dict() for name, entry in state.items()}


def tensors(state):
    found = []
    for parameter in state["model"].parameters():
        moments = state["optimizer"].state.get(parameter, {})
        found += [parameter.detach(), *(moments[key] for key in sorted(moments))]
    return found


def state_bytes(size):
    """The weights and AdamW's two moments of each."""
    with torch.device("meta"):
        return 3 * sum(parameter.nbytes for parameter in Transformer(size).parameters())


def digest(state):
    hasher = xxhash.xxh3_64()
    for tensor in tensors(state):
        hasher.update(tensor.reshape(-1).numpy())
    return hasher.hexdigest()
