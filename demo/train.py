"""Train a small language model on Python's own help text. The same command starts the run and resumes it."""

import argparse
from pydoc_data.topics import topics

import torch
from torch import nn
from torch.utils.data import DataLoader

import torchkeep as tk

CONTEXT = 64
BATCH = 16


class LanguageModel(nn.Module):
    """A causal transformer that predicts the next byte."""

    def __init__(self, width=128, depth=3):
        super().__init__()
        self.tokens = nn.Embedding(256, width)
        self.positions = nn.Embedding(CONTEXT, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.1, batch_first=True, norm_first=True)
            for _ in range(depth)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))

    def forward(self, tokens):
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        hidden = self.tokens(tokens) + self.positions.weight
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return self.head(hidden)


class Passages(torch.utils.data.Dataset):
    """One passage from each stretch of the text, cut at a random place by the loader's workers."""

    def __init__(self, text, count):
        self.text, self.count = text, count
        self.stretch = (len(text) - CONTEXT) // count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        start = index * self.stretch + int(torch.randint(self.stretch, ()))
        return self.text[start : start + CONTEXT + 1]


def loss_on(model, passages):
    return nn.functional.cross_entropy(model(passages[:, :-1]).flatten(0, 1), passages[:, 1:].flatten())


@torch.no_grad()
def validate(model, passages):
    model.eval()
    loss = loss_on(model, passages).item()
    model.train()
    return loss


def train(directory, epochs, batches, every):
    torch.manual_seed(0)
    torch.set_num_threads(1)  # A model this small gains little from more, and they crawl on a busy machine.
    text = torch.tensor(list(" ".join(" ".join(topics.values()).split()).encode()))
    held_out = 64 * (CONTEXT + 1)
    validation, dataset = text[:held_out].view(64, -1), Passages(text[held_out:], batches * BATCH)

    model = LanguageModel()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * batches)
    loader = tk.resumable(DataLoader(dataset, batch_size=BATCH, shuffle=True, num_workers=2))
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "data": loader}

    with tk.Checkpointer(directory, state, keep=[tk.Last(3)], every=every) as ckpt:
        step = ckpt.resume().step
        print(f"starting from step {step} (epoch {loader.epoch}, batch {loader.position})")
        for epoch in range(loader.epoch, epochs):
            for batch in loader:
                optimizer.zero_grad()
                loss_on(model, batch).backward()
                optimizer.step()
                scheduler.step()
                step += 1
                ckpt.maybe_save(step)
            val_loss = validate(model, validation)
            ckpt.save(step, metrics={"val_loss": val_loss})
            print(f"epoch {epoch + 1}  step {step:3}  val_loss {val_loss:.8f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", help="where the run keeps its checkpoints")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--batches", type=int, default=25, help="batches in an epoch")
    parser.add_argument("--every", type=int, default=10, help="steps between checkpoints")
    train(**vars(parser.parse_args()))
