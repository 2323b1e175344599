"""A run that the stock Trainer began goes on under torchkeep."""

import pytest
from transformers import EarlyStoppingCallback, MixtralConfig, MixtralForCausalLM
from transformers.trainer_utils import get_last_checkpoint

import torchkeep as tk
from tests.runs import files_in, steps_in
from tests.sameness import assert_same
from tests.transformers.trainings import VOCABULARY, causal_lm, crash, gpt, outcome, tokenized
from torchkeep.transformers import attach

pytestmark = pytest.mark.slow


def mixtral():
    gpt()  # for its seed
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": VOCABULARY}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 2}
    return MixtralForCausalLM(MixtralConfig(**sizes, **heads))


STREAM = {"data": tokenized(8).to_iterable_dataset(), "max_steps": 11}


@pytest.mark.parametrize(
    ("arguments", "crashed_at"),
    [({}, 7), ({}, 11), ({"gradient_accumulation_steps": 2}, 5), (STREAM, 7), ({"model": mixtral}, 7)],
    ids=["mid-epoch", "between epochs", "accumulation", "a stream's second epoch", "other names on disk"],
)
def test_it_goes_on_at_the_right_batch(tmp_path, arguments, crashed_at):
    expected = outcome(causal_lm(tmp_path / "unbroken", **arguments, save_strategy="no"))
    crash(causal_lm(tmp_path / "run", **arguments), crashed_at)
    before = files_in(tmp_path / "run")
    with pytest.warns(tk.InexactWarning, match=f"Continuing from step {crashed_at - 1} .* stock Trainer"):
        crash(attach(causal_lm(tmp_path / "run", **arguments)), crashed_at + 1)
    assert_same(outcome(attach(causal_lm(tmp_path / "run", **arguments)))["weights"], expected["weights"])
    assert before.items() <= files_in(tmp_path / "run").items()


@pytest.mark.parametrize("name", ["optimizer.pt", "model.safetensors", "trainer_state.json"])
def test_a_folder_that_was_cut_short_is_passed_over_and_kept(run, name):
    crash(causal_lm(run), 5)
    (run / "checkpoint-4" / name).write_bytes((run / "checkpoint-4" / name).read_bytes()[:-40])
    cut = files_in(run / "checkpoint-4")
    with pytest.warns(tk.TorchkeepWarning) as warnings:
        crash(attach(causal_lm(run)), 5)
    assert name in str(warnings[0].message)
    assert "Continuing from step 2" in str(warnings[1].message)
    assert (steps_in(run), tk.read(run)["files"]) == ([4], {})
    assert list(files_in(run / "checkpoint-4.set-aside").values()) == list(cut.values())


def test_damage_to_every_folder_is_no_fresh_start(run):
    crash(causal_lm(run), 3)
    (run / "checkpoint-2" / "model.safetensors").write_bytes(b"")
    with pytest.raises(tk.DamagedError, match="No good checkpoint is left"):
        outcome(attach(causal_lm(run)))


def test_its_best_checkpoint_and_its_patience_carry_over(tmp_path):
    def build(folder):
        # The loss falls, so the first evaluation stays the best.
        best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
        evaluating = {"eval_strategy": "steps", "eval_steps": 2, "save_total_limit": 1}
        trainer = causal_lm(folder, callbacks=[EarlyStoppingCallback(4)], **best, **evaluating)
        trainer.eval_dataset = trainer.train_dataset
        return trainer

    expected = outcome(build(tmp_path / "unbroken"))
    crash(build(tmp_path / "run"), 7)
    with pytest.warns(tk.InexactWarning, match="stock Trainer"):
        crash(attach(build(tmp_path / "run")), 9)
    trainer = attach(build(tmp_path / "run"))
    ended = outcome(trainer)
    assert (ended["step"], trainer.state.best_model_checkpoint) == (10, str(tmp_path / "run" / "checkpoint-2"))
    assert_same(ended["weights"], expected["weights"])


def test_one_that_early_stopping_ended_trains_no_further(run):
    def build():
        evaluating = {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "loss"}
        return causal_lm(run, callbacks=[EarlyStoppingCallback(1, early_stopping_threshold=10.0)], **evaluating)

    assert outcome(build())["step"] == 4
    with pytest.warns(tk.InexactWarning, match="stock Trainer"):
        assert outcome(attach(build()))["step"] == 4


def test_the_draft_of_a_killed_save_is_not_taken_for_a_checkpoint(run):
    (run / "checkpoint-2").mkdir(parents=True)
    (run / "checkpoint-2" / ".torchkeep-draft").touch()
    trainer = attach(causal_lm(run, max_steps=1))
    trainer.train(resume_from_checkpoint=get_last_checkpoint(run))
    assert (steps_in(run), get_last_checkpoint(run)) == ([1], None)
