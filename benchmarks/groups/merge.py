"""Peak memory of merging a LoRA adapter into a Llama model in bfloat16, beside PEFT's own merge. Linux only.

Both figures include importing transformers and PEFT.
"""

import importlib.util
import sys
from dataclasses import replace
from functools import partial

import torch

import torchkeep as tk
from benchmarks import workload
from benchmarks.groups.memory import MIB, watch_peak
from benchmarks.measure import in_new_process, interleave
from benchmarks.report import Table, Target

OURS = "convert --merge"
PEFT = "from_pretrained + merge_and_unload + save_pretrained"
LARGEST_TENSORS_ALLOWED = 4


def write_base_and_adapter(size, directory):
    """The base has about as many bytes as the training state of this size. Return those of its largest tensor."""
    import peft
    import transformers

    layers = 16
    width = 16 * max(1, round((workload.state_bytes(size) / 2 / layers / 16) ** 0.5 / 16))
    config = transformers.LlamaConfig(
        vocab_size=8 * width,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=2,
    )
    with torch.device("meta"):  # the usual initialisation would take most of the time
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for parameter in model.to_empty(device="cpu").parameters():
        torch.nn.init.constant_(parameter, 0.01)
    model.save_pretrained(directory / "base")
    largest = max(parameter.nbytes for parameter in model.parameters())
    # With the head adapted, the largest tensor is among those that are merged.
    targets = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj", "lm_head"]
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules=targets, init_lora_weights=False))
    adapted.save_pretrained(directory / "adapter", save_embedding_layers=False)
    return largest


def extra_for_ours(source, directory):
    convert = tk.convert
    rise = watch_peak()
    convert(source / "adapter", directory / "merged", like=source / "base", merge=True)
    return rise()


def extra_for_peft(source, directory):
    rise = watch_peak()
    import peft
    import transformers

    base = transformers.LlamaForCausalLM.from_pretrained(source / "base")
    peft.PeftModel.from_pretrained(base, source / "adapter").merge_and_unload().save_pretrained(directory / "merged")
    return rise()


def run(setup):
    if sys.platform != "linux" or importlib.util.find_spec("peft") is None:
        print("  skipped: it needs PEFT, and reads peak memory from Linux's /proc", file=sys.stderr)
        return []
    source = setup.directory / "source"
    largest = in_new_process(write_base_and_adapter, setup.size, source) / MIB
    base = sum(file.stat().st_size for file in (source / "base").iterdir()) / MIB

    def contender(label, measure, directory):
        return {("extra", label): in_new_process(measure, source, directory) / MIB}

    contenders = [partial(contender, OURS, extra_for_ours), partial(contender, PEFT, extra_for_peft)]
    samples = interleave(replace(setup, rounds=1), contenders)["extra"]  # memory hardly varies
    allowed = round(256 + LARGEST_TENSORS_ALLOWED * largest)
    target = Target("Memory, worst: convert --merge", max(samples[OURS]), at_most=allowed, unit="MiB")
    title = f"Merging into a model of {base:,.0f} MiB whose largest tensor has {largest:,.0f} MiB, extra peak memory"
    return [Table(title, "MiB", samples, [target])]
