"""One checkpoint in another format."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from torchkeep.catalog.listing import CheckpointInfo
from torchkeep.checkpoint.opening import is_ours, locate, newest_at, open_source, saved_entry
from torchkeep.errors import warn
from torchkeep.storage.locate import PathLike
from torchkeep.tools import computed, destinations, importing
from torchkeep.weights.matching import Rename
from torchkeep.weights.selecting import Patterns, select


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
    config: destinations.Config = None,
    shard_size: int | str | None = None,
    force: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> Path:
    """Write a checkpoint's weights in another format, a tensor at a time, and return the path.

    A torchkeep checkpoint gets the source's other entries too, unless `part`, `rename`, `only`, `skip` or `dtype` is
    given.

    Args:
        source: Anything that `read` takes.
        destination: A local path, which appears whole or not at all.
        part: The entry to take, such as "ema", or a dotted path. By default, the model's.
        rename: The new prefix for each old one, on whole segments; or a function of a name. `None` drops.
        only: Prefixes or globs over the new names.
        skip: The same, for names to leave out.
        dtype: What to cast floats to.
        to: "safetensors", "pt", "hf" or "torchkeep". By default the suffix decides; without one it is "hf" if `config`
            or `shard_size` is given, and otherwise "torchkeep".
        config: For "hf", a config.json, its folder or a mapping. By default, the source's. With a LoRA adapter's
            config, the folder is one that PEFT loads.
        shard_size: For "hf", the most that a file holds, in bytes or as in "5GB", the default.
        force: Replace the destination if it exists.
    """
    wanted, store = computed.float_dtype(dtype), locate(source, storage_options)
    target = destinations.plan(destination, [store], to, config, shard_size, force, storage_options)
    whole = target.format == "torchkeep" and all(option is None for option in (part, rename, only, skip, dtype))
    if whole and is_ours(store):
        found = newest_at(store)
        said = found.manifest
        entries = {name: saved_entry(found, name) for name in said.entries}
        if said.world_size > 1:
            warn(
                f"{found.path} was saved by {said.world_size} ranks. Of what each had of its own, the first's is kept."
            )
        kept: tuple[str, ...] = ("step", "epoch", "metrics", "extremes", "config", "environment", "complete", "bare")
        kept += ("requires", "unknown")
        target.write_checkpoint(entries, said.size, **{field: getattr(said, field) for field in kept})
        return target.path

    opened = open_source(source, storage_options)
    if whole and isinstance(opened.tree, dict) and not importing.is_bare(opened.tree):
        step, epoch, metrics = importing.position_of(opened.tree, Path(opened.label).name)
        entries = {str(name): value for name, value in opened.tree.items()}
        target.write_checkpoint(entries, None, step=step or 0, epoch=epoch, metrics=metrics)
    else:
        values = select(opened.tree, opened.label, part, rename, only, skip)
        values = {name: computed.settled(value, opened.label) for name, value in values.items()}
        target.write_weights(computed.cast(values, wanted), wanted)
    return target.path
