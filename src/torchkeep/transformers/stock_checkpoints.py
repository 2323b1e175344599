"""Finding the `checkpoint-N` folder from which a run goes on that the stock Trainer began."""

import json
from pathlib import Path
from typing import Any

from transformers.trainer_utils import has_length

from torchkeep.checkpoint.opening import use_checkpoint
from torchkeep.errors import DamagedError, TorchkeepError, warn
from torchkeep.transformers.draft_folder import step_folders

_STATE_FILE = "trainer_state.json"


def newest_sound_folder(output_dir: str) -> Path | None:
    """Return `None` only if there is no such folder at all, or if the first save of the run was cut short."""
    folders = [path for _, path in step_folders(Path(output_dir))]
    damage = []
    for folder in folders:
        try:
            checked_state(folder)
        except TorchkeepError as error:
            damage.append(str(error))
            continue
        for fact in damage:
            warn(f"{fact} Resuming from {folder}.")
        return folder
    if any((folder / _STATE_FILE).exists() for folder in folders):
        raise DamagedError(
            "\n".join(damage) + "\nNo good checkpoint is left to resume from. Bring one back from a copy, "
            "or use a new output_dir to start afresh."
        )
    for fact in damage:
        warn(f"{fact} This run starts afresh.")
    return None


def checked_state(folder: Path) -> dict[str, Any]:
    """Return the folder's `TrainerState` as a dict, if none of its files is cut short. The Trainer writes that last."""
    try:
        state = json.loads((folder / _STATE_FILE).read_bytes())
    except (OSError, ValueError) as error:
        raise DamagedError(f"{folder} is not a whole checkpoint: its {_STATE_FILE} cannot be read ({error}).") from None
    use_checkpoint(folder, None, lambda opened: opened.tree)
    return state


def place_in_the_data(trainer: Any, loader: Any) -> tuple[int, int]:
    """Return the epoch, and the number of its batches that were taken, from the `TrainerState` of a stock checkpoint.

    The Trainer itself goes by the step, and so loses its place in a stream that has been through more than one epoch.
    """
    epoch, part = divmod(trainer.state.epoch, 1)
    length = trainer.state.max_steps * trainer.args.gradient_accumulation_steps
    if has_length(loader):
        length = len(loader)
    return int(epoch), round(part * length)


def what_it_lacks(folder: Path) -> str:
    lacking = "the random state of the data and the running loss"
    if not (folder / "scheduler.pt").exists() and not (folder / "latest").exists():  # the second is DeepSpeed's
        return f"the optimizer, the learning-rate schedule, {lacking}"
    return lacking
