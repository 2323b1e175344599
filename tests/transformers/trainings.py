"""Small but real trainings with each kind of Trainer. Nothing is downloaded."""

import random
from functools import cache

import numpy as np
import pytest
import torch
from accelerate import DistributedType, FullyShardedDataParallelPlugin
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    BertConfig,
    BertForMaskedLM,
    DataCollatorForLanguageModeling,
    GPT2Config,
    GPT2LMHeadModel,
    PreTrainedTokenizerFast,
    PrinterCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)

from tests.sameness import assert_same
from torchkeep.transformers import attach

WORDS = [f"w{index}" for index in range(28)]
SPECIAL = {"pad_token": "<pad>", "eos_token": "<eos>", "mask_token": "<mask>", "unk_token": "<unk>"}
VOCABULARY = len(WORDS) + len(SPECIAL)
ARGUMENTS = {
    "per_device_train_batch_size": 2,
    "num_train_epochs": 3,
    "learning_rate": 0.01,
    "logging_steps": 3,
    "save_steps": 2,
    "use_cpu": True,
    "bf16": False,
    "disable_tqdm": True,
    "dataloader_pin_memory": False,
    "report_to": "none",
}
"""With `sentences()`, an epoch has five steps."""


def tokenizer():
    vocabulary = {word: index for index, word in enumerate([*SPECIAL.values(), *WORDS])}
    words = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, **SPECIAL)


def sentences(count=10, seed=0):
    generator = random.Random(seed)
    return [" ".join(generator.choices(WORDS, k=generator.randint(5, 8))) for _ in range(count)]


@cache
def tokenized(count=10, seed=0):
    return Dataset.from_dict({"input_ids": tokenizer()(sentences(count, seed))["input_ids"]})


def gpt():
    set_seed(0)
    sizes = {"n_layer": 1, "n_head": 2, "n_embd": 8, "n_positions": 32, "vocab_size": VOCABULARY}
    return GPT2LMHeadModel(GPT2Config(**sizes, pad_token_id=0, eos_token_id=1, bos_token_id=None))


def bert_config():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    return BertConfig(**sizes, vocab_size=VOCABULARY, max_position_embeddings=32)


def masked_lm(output_dir, *, kind=Trainer, model=None, data=None, callbacks=(), **arguments):
    """A Trainer whose collator draws random masks, and whose model has dropout."""
    set_seed(0)
    return kind(
        model or BertForMaskedLM(bert_config()),
        TrainingArguments(str(output_dir), **ARGUMENTS | arguments),
        DataCollatorForLanguageModeling(tokenizer(), mlm_probability=0.5),
        train_dataset=tokenized() if data is None else data,
        eval_dataset=tokenized(4, seed=1),
        processing_class=tokenizer(),
        callbacks=list(callbacks),
    )


def causal_lm(folder, model=gpt, **arguments):
    """Its collator draws nothing, so a stock checkpoint is enough for an exact resume."""
    trainer = masked_lm(folder, model=model(), **arguments)
    trainer.data_collator = DataCollatorForLanguageModeling(tokenizer(), mlm=False)
    return trainer


def sft(output_dir, *, peft_config=None, **arguments):
    from trl import SFTConfig, SFTTrainer

    return SFTTrainer(
        gpt(),
        SFTConfig(str(output_dir), **ARGUMENTS | arguments),
        train_dataset=Dataset.from_dict({"text": sentences()}),
        processing_class=tokenizer(),
        peft_config=peft_config,
    )


def sharded(trainer):
    """Switch on FSDP2, as `fsdp=True` does on GPUs. Accelerate passes over that argument on a CPU."""
    state = trainer.accelerator.state
    state.distributed_type = DistributedType.FSDP
    state.fsdp_plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap", state_dict_type="FULL_STATE_DICT"
    )
    trainer.is_fsdp_enabled = True
    return trainer


class Crash(Exception):
    pass


class CrashAfter(TrainerCallback):
    """Raises as the step after this one begins."""

    def __init__(self, step):
        self.step = step

    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step == self.step:
            raise Crash


def outcome(trainer):
    """Train, and return the weights and all that was logged but for timings."""
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    assert trainer.is_fsdp_enabled == hasattr(next(trainer.model.parameters()), "full_tensor")
    weights = {name: whole(value) for name, value in trainer.model.state_dict().items()}
    timings = ("runtime", "per_second", "_time")
    history = [
        {name: value for name, value in line.items() if not any(timing in name for timing in timings)}
        for line in trainer.state.log_history
    ]
    return {"weights": weights, "history": history, "step": trainer.state.global_step}


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor.clone()


def crash(trainer, step):
    trainer.add_callback(CrashAfter(step))
    with pytest.raises(Crash):
        outcome(trainer)


def scramble_generators():
    random.seed()
    np.random.seed()
    torch.seed()


def assert_exact(folder, build, crashes, **options):
    """A run that crashes after each of these steps ends as the stock Trainer's does. Returns its last trainer."""
    expected = outcome(build(folder / "stock"))
    for step in crashes:
        crash(attach(build(folder / "run"), **options), step)
    trainer = attach(build(folder / "run"), **options)
    scramble_generators()
    assert_same(outcome(trainer), expected)
    return trainer
