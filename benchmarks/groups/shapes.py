"""States of other shapes: many small tensors, a LoRA fine-tune, and ten times the bytes, tensors or checkpoints."""

from functools import partial
from statistics import mean, median

import torch
from torch import nn

import torchkeep as tk
from benchmarks import workload
from benchmarks.measure import back_free_memory, in_new_process, interleave, stopwatch
from benchmarks.report import Table, Target, ratio

ADAPTER, WHOLE = "subset", "whole model"


def many(tensors):
    side = round((tensors / 2) ** 0.5)
    return nn.ModuleList(nn.ModuleList(nn.Linear(16, 16) for _ in range(tensors // 2 // side)) for _ in range(side))


def later_save(state, directory, saves=2, average=median, **options):
    """Of the saves after the first, the ms blocked and until pruning is over, and the bytes; and the first's ms."""
    blocked, finished = [], []
    with tk.Checkpointer(directory, state, **options) as ckpt:
        start = ckpt.resume().step
        for step in range(start + 1, start + saves + 1):
            elapsed = stopwatch()
            ckpt.save(step)
            blocked.append(elapsed())
            ckpt.wait()
            finished.append(elapsed())
    return average(blocked[1:]), average(finished[1:]), ckpt.timings[-1].size, blocked[0]


def load_many(tensors, source):
    model = many(tensors)
    elapsed = stopwatch()
    if source.is_dir():
        tk.Checkpointer(source, {"model": model}).resume()
    else:
        model.load_state_dict(torch.load(source, weights_only=True))
    return elapsed()


def small_tensors(setup, count):
    models = {tensors: many(tensors) for tensors in (count // 10, count)}

    def ours(tensors, directory):
        # Python collects garbage once in so many objects. Each size pays its share if both save as many tensors in all.
        saves = 1 + 3 * count // tensors
        blocked, durable, _, first = later_save({"model": models[tensors]}, directory, saves, mean)
        found = {("growth", f"{tensors:,} tensors"): durable}
        if tensors == count:
            found |= {
                ("blocked", "torchkeep"): blocked,
                ("blocked", "torchkeep, first save"): first,
                ("resume", "torchkeep"): in_new_process(load_many, count, directory),
            }
        return found

    def theirs(directory):
        elapsed = stopwatch()
        torch.save(models[count].state_dict(), directory / "1")
        return {
            ("blocked", "torch.save"): elapsed(),
            ("resume", "torch.load"): in_new_process(load_many, count, directory / "1"),
        }

    samples = interleave(setup, [*(partial(ours, tensors) for tensors in models), theirs])
    blocked = Target(
        "Small tensors, blocked: torch.save / torchkeep",
        ratio(samples["blocked"], "torch.save", "torchkeep"),
        at_least=3,
    )
    resume = Target(
        "Small tensors, resume: torch.load / torchkeep", ratio(samples["resume"], "torch.load", "torchkeep"), at_least=1
    )
    return [
        Table(f"{count:,} small tensors, time blocked", "ms", samples["blocked"], [blocked]),
        Table(f"{count:,} small tensors, resume", "ms", samples["resume"], [resume]),
        tenfold("tensors", samples["growth"], f"{count:,} tensors", f"{count // 10:,} tensors"),
    ]


def lora(setup):
    from peft import LoraConfig, get_peft_model
    from transformers import GPT2Config, GPT2LMHeadModel

    size = setup.size
    config = GPT2Config(
        vocab_size=size.vocabulary,
        n_embd=size.width,
        n_layer=size.depth,
        n_head=size.width // 64,
        bos_token_id=0,
        eos_token_id=0,
    )
    model = get_peft_model(GPT2LMHeadModel(config), LoraConfig(r=8, fan_in_fan_out=True))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained)
    model(torch.randint(size.vocabulary, (1, 8))).logits.sum().backward()
    optimizer.step()
    optimizer.zero_grad()

    def contender(label, entry, saves, directory):
        blocked, _, written, _ = later_save({"model": entry, "optimizer": optimizer}, directory, saves)
        return {("blocked", label): blocked, ("written", label): written / 1e6}

    samples = interleave(setup, [partial(contender, ADAPTER, tk.subset(model), 6), partial(contender, WHOLE, model, 2)])
    allowed = 1.1 * 3 * sum(parameter.nbytes for parameter in trained) / 1e6 + 1
    written = Target(
        "LoRA: written, with the adapter's two moments",
        max(samples["written"][ADAPTER]),
        at_most=round(allowed, 2),
        unit="MB",
    )
    blocked = Target("LoRA, blocked: whole model / subset", ratio(samples["blocked"], WHOLE, ADAPTER), at_least=20)
    return [
        Table("LoRA, time blocked", "ms", samples["blocked"], [blocked]),
        Table("LoRA, bytes written", "MB", samples["written"], [written]),
    ]


def more_bytes(setup, count):
    """The state and its snapshot must both fit in memory, which sets the larger size."""
    tensors = [torch.rand(count // 4 // 100) for _ in range(100)]

    def contender(part, directory):
        back_free_memory(count * part // 100)
        return {("growth", f"{count * part / 1e8:,.0f} MB"): later_save({"tensors": tensors[:part]}, directory)[1]}

    samples = interleave(setup, [partial(contender, 10), partial(contender, 100)])["growth"]
    return tenfold("bytes", samples, f"{count / 1e6:,.0f} MB", f"{count / 1e7:,.0f} MB")


def longer_history(setup, count):
    state, keep = {"model": nn.Linear(512, 512)}, [tk.Last(2), tk.Every(10)]
    for length in (count // 10, count):
        with tk.Checkpointer(setup.directory / str(length), state, keep=keep) as ckpt:
            for step in range(length):
                ckpt.save(10 * (step + 1))

    def contender(length, directory):
        blocked, durable, *_ = later_save(state, setup.directory / str(length), 6, keep=keep)
        return {("growth", f"{length:,} checkpoints"): durable, ("blocked", f"{length:,} checkpoints"): blocked}

    samples = interleave(setup, [partial(contender, length) for length in (count // 10, count)])
    labels = f"{count:,} checkpoints", f"{count // 10:,} checkpoints"
    flat = Target("Ten times the checkpoints: time blocked", ratio(samples["blocked"], *labels), at_most=1.25)
    return [
        tenfold("checkpoints", samples["growth"], *labels),
        Table("Ten times the checkpoints, time blocked", "ms", samples["blocked"], [flat]),
    ]


def tenfold(what, samples, large, small):
    target = Target(f"Ten times the {what}: time of a whole save", ratio(samples, large, small), at_most=11)
    return Table(f"Ten times the {what}, time of a whole save", "ms", samples, [target])


def run(setup):
    tiny = setup.size == workload.TINY
    return [
        *small_tensors(setup, 500 if tiny else 50_000),
        *lora(setup),
        more_bytes(setup, 20_000_000 if tiny else 4_000_000_000),
        *longer_history(setup, 20 if tiny else 500),
    ]
