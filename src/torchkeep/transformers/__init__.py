"""torchkeep for Hugging Face's `Trainer` and its subclasses.

- `attaching` is the public face, and refuses what cannot work. `trainer_settings` follows the `TrainingArguments`.
- `train_call` follows the loop of one `train()`, and offers saves. `trainer_start` brings it to where it goes on from,
  and `trainer_run` holds the session that both use.
- `trainer_entries` says what is stored, and `draft_folder` holds the files that subclasses and callbacks write.
- `stock_checkpoints` finds where a run that began without torchkeep goes on.
- `trainer_private` has every use of the Trainer's private parts.
"""

from torchkeep.transformers.attaching import attach

__all__ = ["attach"]
