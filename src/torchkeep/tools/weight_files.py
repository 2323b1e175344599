"""Writing weights in other tools' formats, one tensor at a time."""

import io
import json
import pickle
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import torch

from torchkeep.errors import UnsupportedError
from torchkeep.progress import Advance
from torchkeep.record import Record
from torchkeep.tensors import dtypes, raw
from torchkeep.tensors.layout import Spec, lay_out_file
from torchkeep.tensors.lazy import LazyTensor
from torchkeep.tools.computed import load_next, settled

_STORAGES = {
    **{torch.float64: "Double", torch.float32: "Float", torch.float16: "Half", torch.bfloat16: "BFloat16"},
    **{torch.int64: "Long", torch.int32: "Int", torch.int16: "Short", torch.int8: "Char", torch.uint8: "Byte"},
    **{torch.bool: "Bool", torch.complex64: "ComplexFloat", torch.complex128: "ComplexDouble"},
}


def write_safetensors(path: Path, values: Mapping[str, Any], advance: Advance) -> None:
    """The format has no ties, so a tied tensor is written under each of its names."""
    _refuse_all_but_tensors(values)
    # Under its own name in the header, the file would pass for a leftover of an interrupted save.
    layout = lay_out_file("converted", [Spec(name, t.dtype, t.shape, False) for name, t in values.items()])
    with open(path, "wb") as file:
        file.write(layout.header)
        for slot in layout.slots:
            _copy(values[slot.spec.name], file, advance)


def write_hugging_face(folder: Path, values: Mapping[str, Any], shard_size: int, advance: Advance) -> None:
    _refuse_all_but_tensors(values)
    shards: list[dict[str, LazyTensor]] = []
    used = 0
    for name, tensor in values.items():
        if not shards or used + tensor.nbytes > shard_size:
            shards.append({})
            used = 0
        shards[-1][name] = tensor
        used += tensor.nbytes
    if len(shards) == 1:
        write_safetensors(folder / "model.safetensors", values, advance)
        return
    homes = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        write_safetensors(folder / file, shard, advance)
        homes.update(dict.fromkeys(shard, file))
    index = {"metadata": {"total_size": sum(tensor.nbytes for tensor in values.values())}, "weight_map": homes}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")


def write_pt(path: Path, values: Mapping[str, Any], advance: Advance) -> None:
    """What `torch.save` writes, which itself needs all the tensors in memory at once."""
    outline = io.BytesIO()
    pickler = _Pickler(outline)
    pickler.dump(dict(values))
    with open(path, "wb") as file, zipfile.ZipFile(file, "w") as archive:
        for name, data in {"data.pkl": outline.getvalue(), "byteorder": b"little", "version": b"3\n"}.items():
            archive.writestr(zipfile.ZipInfo(f"archive/{name}"), data)
        for key, tensor in enumerate(pickler.tensors):
            info, large = zipfile.ZipInfo(f"archive/data/{key}"), tensor.nbytes > 1 << 30
            # Data starts at a multiple of 64 bytes, for `torch.load(mmap=True)`.
            padding = -(file.tell() + 30 + len(info.filename) + 4 + 20 * large) % 64
            info.extra = struct.pack("<2sH", b"FB", padding) + bytes(padding)
            with archive.open(info, "w", force_zip64=large) as record:
                _copy(tensor, record, advance)


class _StorageId(tuple[Any, ...]):
    pass


class _Pickler(pickle.Pickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, protocol=2)
        self.tensors: list[LazyTensor] = []

    def persistent_id(self, value: Any) -> Any:
        return tuple(value) if isinstance(value, _StorageId) else None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Record) or (isinstance(value, torch.Tensor) and value.is_quantized):
            raise UnsupportedError(
                "The weights hold a quantised tensor or a pickled object. Skip it, or write a torchkeep checkpoint."
            )
        tensor = settled(value, "") if isinstance(value, torch.Tensor) else value
        if not isinstance(tensor, LazyTensor):
            return NotImplemented
        outline = torch.empty(tensor.shape, device="meta")
        key, typed = str(len(self.tensors)), _STORAGES.get(tensor.dtype)
        self.tensors.append(tensor)
        hooks: OrderedDict[str, Any] = OrderedDict()
        view = 0, tuple(tensor.shape), outline.stride(), False, hooks
        if typed:
            storage = _StorageId(("storage", getattr(torch, f"{typed}Storage"), key, "cpu", outline.numel()))
            return torch._utils._rebuild_tensor_v2, (storage, *view)
        storage = _StorageId(("storage", torch.UntypedStorage, key, "cpu", tensor.nbytes))
        return torch._utils._rebuild_tensor_v3, (storage, *view, tensor.dtype)


def _copy(lazy: LazyTensor, file: IO[bytes], advance: Advance) -> None:
    tensor = load_next(lazy).resolve_conj().resolve_neg().contiguous()
    if tensor.nbytes:
        file.write(raw.bytes_of(tensor))
    advance(tensor.nbytes)


def _refuse_all_but_tensors(values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        if not isinstance(value, LazyTensor) or value.dtype not in dtypes.SAFETENSORS or name == "__metadata__":
            what = f"of dtype {dtypes.NAMES[value.dtype]}" if isinstance(value, LazyTensor) else "no dense tensor"
            raise UnsupportedError(
                f"safetensors cannot hold {name}, which is {what}. Skip it, or write .pt or a torchkeep checkpoint."
            )
