"""`convert`, which writes one checkpoint in another format."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from torchkeep.catalog.listing import CheckpointInfo, StoredCheckpoint
from torchkeep.checkpoint.opening import OpenedCheckpoint, locate, saved_entry, use_checkpoint
from torchkeep.errors import warn
from torchkeep.storage.locate import PathLike
from torchkeep.tools import computed, importing
from torchkeep.tools.destinations import ConfigSource, Destination, plan_destination
from torchkeep.tools.taking import take_weights, warn_of_other_models
from torchkeep.weights.matching import Rename
from torchkeep.weights.selecting import Patterns


def convert(
    source: PathLike | CheckpointInfo,
    destination: PathLike,
    *,
    part: str | None = None,
    rename: Rename | None = None,
    only: Patterns = None,
    skip: Patterns = None,
    dtype: torch.dtype | str | None = None,
    to: str | None = None,
    config: ConfigSource = None,
    like: PathLike | None = None,
    merge: bool = False,
    shard_size: int | str | None = None,
    force: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> Path:
    """Write a checkpoint's weights in another format, a tensor at a time, and return the path.

    If the destination is a torchkeep checkpoint, it gets the source's other entries too, unless `part`, `rename`,
    `only`, `skip` or `dtype` is given.

    Args:
        source: Anything that `read` takes.
        destination: A local path, which appears whole or not at all.
        part: The entry to take, such as "ema", or a dotted path. By default, the model's.
        rename: The new prefix for each old one, on whole segments; or a function of a name. `None` drops the name.
        only: Prefixes or globs for the names to keep. They apply to the new names.
        skip: The same, for names to leave out.
        dtype: What to cast floats to.
        to: "safetensors", "pt", "hf" or "torchkeep". By default the suffix decides; without one it is "hf" if `config`,
            `like` or `shard_size` is given, and otherwise "torchkeep".
        config: For "hf", a config.json, its folder, a checkpoint that has one, or a mapping. By default, that of
            `like` or else the source's. With a LoRA adapter's config, the folder is one that PEFT loads.
        like: A Hugging Face folder or hf:// name, whose config, tokenizer and other files the export takes.
        merge: Fold the source, a LoRA adapter, into the weights of `like`.
        shard_size: For "hf", the most that a file holds, in bytes or as in "5GB", the default.
        force: Replace the destination if it exists.

    Example:
        >>> torch.save(nn.Linear(2, 2).state_dict(), "model.pt")
        >>> path = tk.convert("model.pt", "model.safetensors", dtype="bfloat16")
        >>> tk.read(path)["weight"].dtype
        torch.bfloat16
    """
    float_dtype = computed.parse_float_dtype(dtype)
    store = locate(source, storage_options)
    target = plan_destination(
        destination,
        [store],
        to=to,
        config=config,
        like=like,
        merge=merge,
        shard_size=shard_size,
        force=force,
        storage_options=storage_options,
    )
    selects_weights = merge or any(option is not None for option in (part, rename, only, skip, dtype))
    keeps_all_entries = target.format == "torchkeep" and not selects_weights

    def write(checkpoint: OpenedCheckpoint) -> None:
        if keeps_all_entries and checkpoint.stored is not None:
            _copy_our_entries(checkpoint.stored, target)
        elif keeps_all_entries and isinstance(checkpoint.tree, dict) and not importing.is_bare(checkpoint.tree):
            _copy_foreign_entries(checkpoint, target)
        else:
            selection = take_weights(checkpoint, part, rename, only, skip)
            if not part:
                warn_of_other_models(checkpoint, selection)
            target.write_weights(selection, float_dtype, checkpoint, source)

    use_checkpoint(store, None, write)
    return target.path


def _copy_our_entries(checkpoint: StoredCheckpoint, target: Destination) -> None:
    """Write all the entries as a checkpoint of one rank, which belongs to no run."""
    manifest = checkpoint.manifest
    entries = {name: saved_entry(checkpoint, name) for name in manifest.entries}
    if manifest.world_size > 1:
        warn(
            f"{checkpoint.path} was saved by {manifest.world_size} ranks. Of what each had of its own, such as its "
            "random state, only the first rank's is kept. For a copy that resumes exactly, use `torchkeep sync`."
        )
    target.write_checkpoint(
        entries,
        manifest.size,
        step=manifest.step,
        epoch=manifest.epoch,
        metrics=manifest.metrics,
        extremes=manifest.extremes,
        config=manifest.config,
        environment=manifest.environment,
        complete=manifest.complete,
        bare=manifest.bare,
        requires=manifest.requires,
        unknown=manifest.unknown,
    )


def _copy_foreign_entries(checkpoint: OpenedCheckpoint, target: Destination) -> None:
    """Write each key at the top of another tool's checkpoint as an entry."""
    step, epoch, metrics = importing.position_of(checkpoint.tree, Path(checkpoint.label).name)
    entries = {str(key): value for key, value in checkpoint.tree.items()}
    target.write_checkpoint(entries, None, step=step or 0, epoch=epoch, metrics=metrics)
