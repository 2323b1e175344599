"""Subclasses and callbacks work as they are, and what they keep comes back or is reported."""

import json
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import (
    BertModel,
    DataCollatorForSeq2Seq,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    T5Config,
    T5ForConditionalGeneration,
    Trainer,
    TrainerCallback,
    set_seed,
)

import torchkeep as tk
from tests.runs import steps_in
from tests.sameness import assert_same
from tests.transformers import trainings
from tests.transformers.trainings import ARGUMENTS, assert_exact, crash, gpt, masked_lm, outcome, sentences, tokenizer
from torchkeep.transformers import attach

pytestmark = pytest.mark.slow

LORA = partial(LoraConfig, r=2, target_modules=["c_attn"], fan_in_fan_out=True, lora_dropout=0.1)


def seq2seq(folder):
    set_seed(0)
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "vocab_size": trainings.VOCABULARY}
    model = T5ForConditionalGeneration(T5Config(**sizes, decoder_start_token_id=0))
    pairs = [{"input_ids": row["input_ids"], "labels": row["input_ids"][::-1]} for row in trainings.tokenized()]
    generating = {"eval_strategy": "epoch", "predict_with_generate": True, "generation_max_length": 3}
    return Seq2SeqTrainer(
        model,
        Seq2SeqTrainingArguments(str(folder), **ARGUMENTS, **generating),
        DataCollatorForSeq2Seq(tokenizer()),
        train_dataset=pairs,
        eval_dataset=pairs[:2],
        compute_metrics=lambda result: {"sum": int(result.predictions.sum())},
    )


def dpo(folder):
    from trl import DPOConfig, DPOTrainer

    columns = {"prompt": sentences(), "chosen": sentences(seed=1), "rejected": sentences(seed=2)}
    columns = {name: [f" {text}" for text in texts] for name, texts in columns.items()}
    arguments = DPOConfig(str(folder), **ARGUMENTS, sync_ref_model=True, ref_model_sync_steps=3)
    return DPOTrainer(gpt(), gpt(), arguments, train_dataset=Dataset.from_dict(columns), processing_class=tokenizer())


def grpo(folder):
    from trl import GRPOConfig, GRPOTrainer

    def reward(completions, **_):
        return [float(len(text)) for text in completions]

    # Each batch of completions is trained on for four steps, so most checkpoints lie in the middle of one.
    generating = {"num_generations": 2, "steps_per_generation": 2, "num_iterations": 2, "max_completion_length": 3}
    entropy = {"use_adaptive_entropy": True, "entropy_coef": 0.01, "entropy_target": 9.0}
    arguments = GRPOConfig(str(folder), **ARGUMENTS | {"max_steps": 10, "save_steps": 1}, **generating, **entropy)
    prompts = Dataset.from_dict({"prompt": sentences(4)})
    return GRPOTrainer(gpt(), reward, arguments, train_dataset=prompts, processing_class=tokenizer())


def sentence_transformer(folder):
    from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer
    from sentence_transformers import SentenceTransformerTrainingArguments as Arguments
    from sentence_transformers.sentence_transformer.losses import SoftmaxLoss

    set_seed(0)
    base = folder.parent / "base"
    BertModel(trainings.bert_config()).save_pretrained(base)
    tokenizer().save_pretrained(base)
    model = SentenceTransformer(str(base), device="cpu")
    pairs = Dataset.from_dict({"first": sentences(), "second": sentences(seed=1), "label": [0, 1] * 5})
    best = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
    return SentenceTransformerTrainer(
        model,
        Arguments(str(folder), **ARGUMENTS, **best),
        train_dataset=pairs,
        eval_dataset=pairs.select(range(2)),
        loss=SoftmaxLoss(model, 8, num_labels=2),  # it has a classifier of its own
    )


def sft_with_lora(folder):
    return trainings.sft(folder, peft_config=LORA(task_type="CAUSAL_LM"))


@pytest.mark.parametrize("build", [seq2seq, trainings.sft, sft_with_lora, dpo, grpo, sentence_transformer])
def test_a_library_trainer_goes_on_exactly(tmp_path, build):
    assert_exact(tmp_path, build, crashes=[3, 7])
    assert not list((tmp_path / "run").glob("checkpoint-*"))
    assert all(len(contents) < 1000 for contents in tk.read(tmp_path / "run")["files"].values()), "no weights in them"


@pytest.mark.parametrize("resized", [False, True])
def test_a_peft_model_stores_what_its_base_lacks(tmp_path, resized):
    gpt().save_pretrained(tmp_path / "base")

    def build():
        model = type(gpt()).from_pretrained(tmp_path / "base")
        torch.seed()
        if resized:
            model.resize_token_embeddings(40)
        return attach(masked_lm(tmp_path / "run", model=get_peft_model(model, LORA(task_type="CAUSAL_LM"))))

    crash(build(), 3)
    stored = tk.read(tmp_path / "run")["model"]
    others = [name.rpartition("model.")[2] for name in stored if "lora_" not in name]
    assert others == (["transformer.wte.weight", "lm_head.weight"] if resized else [])
    assert outcome(build())["step"] == 15


def test_a_base_that_an_adapter_is_merged_into_is_stored_from_then_on(tmp_path):
    class Merger(TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            if state.global_step == 1:
                layer = model.base_model.model.transformer.h[0].attn.c_attn
                layer.base_layer.weight.data += layer.get_delta_weight("default")

    def build(folder):
        return masked_lm(folder, model=get_peft_model(gpt(), LORA(task_type="CAUSAL_LM")), callbacks=[Merger()])

    assert_exact(tmp_path, build, crashes=[3, 7])


class CountingTrainer(Trainer):
    """Its loss depends on a count that only a file of its own carries over."""

    count = 0

    def compute_loss(self, *args, **kwargs):
        self.count += 1
        return super().compute_loss(*args, **kwargs) + self.count


class FilingTrainer(CountingTrainer):
    def _save_checkpoint(self, model, trial):
        super()._save_checkpoint(model, trial)
        folder = Path(self.args.output_dir, f"checkpoint-{self.state.global_step}", "own")
        folder.mkdir(exist_ok=True)
        (folder / "count.json").write_text(json.dumps(self.count))

    def _load_from_checkpoint(self, folder, model=None):
        super()._load_from_checkpoint(folder, model)
        self.count = json.loads(Path(folder, "own", "count.json").read_text())


class Halver(TrainerCallback):
    """Shrinks a weight after each epoch, by a factor that only a file of its own carries over."""

    factor = 1.0

    def on_train_begin(self, args, state, control, **kwargs):
        torch.rand(1)
        if state.global_step:
            self.factor = float(Path(args.output_dir, f"checkpoint-{state.global_step}", "factor").read_text())

    def on_epoch_end(self, args, state, control, model, **kwargs):
        self.factor /= 2
        next(model.parameters()).data *= self.factor

    def on_save(self, args, state, control, **kwargs):
        Path(args.output_dir, f"checkpoint-{state.global_step}", "factor").write_text(str(self.factor))


@pytest.mark.parametrize("options", [{}, {"every": 5}], ids=["the Trainer's saves", "torchkeep's own"])
def test_files_of_subclasses_and_callbacks_are_handed_back(tmp_path, options):
    def build(folder):
        return masked_lm(folder, kind=FilingTrainer, callbacks=[Halver()])

    assert_exact(tmp_path, build, crashes=[7, 11], **options)
    assert tk.read(tmp_path / "run")["files"] == {"factor": b"0.125", "own/count.json": b"15"}


def test_what_a_callback_draws_in_a_save_of_torchkeeps_own_does_not_reach_training(tmp_path):
    class Sampler(TrainerCallback):
        def on_save(self, args, state, control, **kwargs):
            torch.rand(1)

    assert_exact(tmp_path, partial(masked_lm, callbacks=[Sampler()], save_strategy="no"), crashes=[3], every=2)


def test_what_a_subclass_does_not_save_is_reported_and_can_be_added(tmp_path):
    with pytest.raises(tk.InexactWarning, match=r'state=: "trainer.count": torchkeep.attributes\(trainer, "count"\)'):
        outcome(attach(masked_lm(tmp_path / "warned", kind=CountingTrainer)))

    def build():
        trainer = masked_lm(tmp_path / "run", kind=CountingTrainer)
        return attach(trainer, state={"trainer.count": tk.attributes(trainer, "count")})

    crash(build(), 7)
    assert_same(outcome(build()), outcome(masked_lm(tmp_path / "stock", kind=CountingTrainer)))


def test_a_subclass_that_saves_without_super_is_saved_all_the_same(tmp_path):
    class OnlyItsOwn(Trainer):
        def _save_checkpoint(self, model, trial):
            pass

    crash(attach(masked_lm(tmp_path, kind=OnlyItsOwn)), 5)
    assert steps_in(tmp_path) == [2, 4]


def test_a_folder_that_a_callback_made_itself_stays(run):
    class Snapshots(TrainerCallback):
        def on_epoch_end(self, args, state, control, model, **kwargs):
            model.save_pretrained(f"{args.output_dir}/checkpoint-{state.global_step}")

    outcome(attach(masked_lm(run, callbacks=[Snapshots()], save_strategy="no", max_steps=10), every=5))
    assert {path.parent.name for path in run.glob("checkpoint-*/model.safetensors")} == {
        "checkpoint-5",
        "checkpoint-10",
    }


def test_a_draft_that_vanishes_is_not_saved_as_empty(run):
    class Remover(TrainerCallback):
        def on_save(self, args, state, control, **kwargs):
            shutil.rmtree(f"{args.output_dir}/checkpoint-{state.global_step}")

    with pytest.raises(tk.StorageError, match="checkpoint-2 was removed"):
        outcome(attach(masked_lm(run, callbacks=[Remover()])))


def test_a_callback_that_copies_the_folder_is_told_that_the_weights_are_not_in_it(run):
    class Backup(TrainerCallback):
        def on_save(self, args, state, control, **kwargs):
            shutil.copytree(f"{args.output_dir}/checkpoint-{state.global_step}", f"{args.output_dir}/backup")

    with pytest.raises(tk.TorchkeepWarning, match=r"Backup copies or uploads.*mirror="):
        outcome(attach(masked_lm(run, callbacks=[Backup()])))


class Average(TrainerCallback):
    def on_train_begin(self, args, state, control, model, **kwargs):
        self.average = next(model.parameters()).detach().clone()

    def on_step_end(self, args, state, control, model, **kwargs):
        self.average.lerp_(next(model.parameters()).detach(), 0.5)

    def on_train_end(self, args, state, control, model, **kwargs):
        next(model.parameters()).data.copy_(self.average)


class SavedAverage(Average):
    def state_dict(self):
        return {"average": self.average}

    def load_state_dict(self, state):
        self.average = state["average"]


def test_a_callback_is_saved_by_its_state_dict_or_reported(tmp_path):
    assert_exact(tmp_path, lambda folder: masked_lm(folder, callbacks=[SavedAverage()]), crashes=[13])
    with pytest.raises(tk.InexactWarning, match=r"Average.average.*state_dict"):
        outcome(attach(masked_lm(tmp_path / "warned", callbacks=[Average()])))
