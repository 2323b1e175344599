"""Notices a file that is one rank's part of a checkpoint, so that a shard is never taken for a whole weight."""

import re
from typing import Any

from torchkeep.errors import UnsupportedError
from torchkeep.foreign import dcp_safetensors, safetensors
from torchkeep.storage.store import Reader

_DCP_DATA_NAME = re.compile(r"__\d+_\d+\.distcp")
_GIVE_THE_FOLDER = "Give the folder that holds the files of all ranks."
MERGE_IT = "Merge it with the code that trained it."


def refuse_distributed_shard(reader: Reader) -> None:
    """Refuse a data file of torch.distributed.checkpoint, whose chunks look like whole tensors."""
    name = re.split(r"[/\\]", str(reader.location))[-1]
    is_named_so = _DCP_DATA_NAME.fullmatch(name) or dcp_safetensors.is_shard_name(name)
    if is_named_so or (safetensors.recognises(reader) and dcp_safetensors.holds_inner_chunks(reader)):
        raise UnsupportedError(
            f"{reader.location} is one rank's part of a torch.distributed.checkpoint, so its tensors may be shards "
            f"of larger ones. {_GIVE_THE_FOLDER}"
        )


def deepspeed_part(tree: Any) -> str | None:
    """If this is one of DeepSpeed's files and does not hold the whole model, say so, and what to do."""
    if not isinstance(tree, dict) or "ds_version" not in tree:
        return None
    optimizer = tree.get("optimizer_state_dict")
    if isinstance(optimizer, dict) and "partition_count" in optimizer:
        return f"is one rank's part of a DeepSpeed optimizer. {_GIVE_THE_FOLDER}"
    if is_model_parallel(tree):
        return f"is part of a DeepSpeed model that is split by tensor, pipeline or expert parallelism. {MERGE_IT}"
    if _at(tree, "ds_config", "zero_optimization", "stage") == 3 and "buffer_names" in tree:
        return f"is one rank's file of a DeepSpeed ZeRO-3 checkpoint, with placeholders for weights. {_GIVE_THE_FOLDER}"
    return None


def is_model_parallel(model_states: dict[Any, Any]) -> bool:
    """Whether DeepSpeed's `model_states.pt` says that other files hold other parts of the model."""
    # Sequence parallelism counts towards mp_world_size, though each rank has the whole model. Newer files tell.
    degrees = model_states.get("checkpoint_parallel_dimensions")
    if not isinstance(degrees, dict):
        degrees = {"mp_degree": model_states.get("mp_world_size")}
    is_split = any(type(degree) is int and degree > 1 for degree in degrees.values())
    return is_split or "num_experts" in model_states


def _at(tree: Any, *keys: str) -> Any:
    for key in keys:
        if not isinstance(tree, dict):
            return None
        tree = tree.get(key)
    return tree
