"""Writing weights in other tools' formats, one tensor at a time: safetensors, whole or in shards, and `torch.save`."""

import io
import json
import math
import pickle
import struct
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch

from torchkeep import torch_private
from torchkeep.errors import UnsupportedError
from torchkeep.names import listed
from torchkeep.progress import Advance
from torchkeep.record import Record
from torchkeep.storage.local_files import start_writing_back
from torchkeep.tensors import dtypes, raw
from torchkeep.tensors.data_file import Spec, lay_out_file
from torchkeep.tensors.lazy import LazyTensor
from torchkeep.tools import computed
from torchkeep.tree import nodes
from torchkeep.weights import accounting

# `torch.save` names these dtypes by a class of storage, and writes the others with an untyped storage.
_TYPED_STORAGES = {
    torch.float64: "DoubleStorage",
    torch.float32: "FloatStorage",
    torch.float16: "HalfStorage",
    torch.bfloat16: "BFloat16Storage",
    torch.int64: "LongStorage",
    torch.int32: "IntStorage",
    torch.int16: "ShortStorage",
    torch.int8: "CharStorage",
    torch.uint8: "ByteStorage",
    torch.bool: "BoolStorage",
    torch.complex64: "ComplexFloatStorage",
    torch.complex128: "ComplexDoubleStorage",
}
_LARGE_TENSOR = 1 << 20
_PT_ALIGNMENT = 64
_ZIP_HEADER_BYTES = 30
_ZIP64_FIELD_BYTES = 20
_MAX_BYTES_WITHOUT_ZIP64 = 1 << 30
_PADDING_FIELD = struct.Struct("<2sH")
"""The start of an extra field in a zip header: its tag, and how many bytes follow."""


def write_safetensors(path: Path, weights: Mapping[str, Any], advance: Advance) -> None:
    """Write one file. The format has no ties, so a tied tensor is written under each of its names."""
    _check_safetensors_can_hold(weights)
    specs = [Spec(name, tensor.dtype, tensor.shape, False) for name, tensor in weights.items()]
    # With its own name in the header, the file would pass for a leftover of an interrupted save.
    layout = lay_out_file("converted", specs, dtypes.NEWEST_SAFETENSORS)
    with open(path, "wb") as file:
        file.write(layout.header)
        for slot in layout.slots:
            _write_tensor(weights[slot.spec.name], file, advance)
            if slot.size >= _LARGE_TENSOR:
                start_writing_back(file.fileno())


def _check_safetensors_can_hold(weights: Mapping[str, Any]) -> None:
    unfit = [name for name, value in weights.items() if not _fits_safetensors(value) or name == "__metadata__"]
    if unfit:
        raise _cannot_hold("safetensors", unfit, weights)


def _fits_safetensors(value: Any) -> bool:
    if not isinstance(value, LazyTensor) or value.dtype not in dtypes.NEWEST_SAFETENSORS:
        return False
    return bool(value.shape) or dtypes.NEWEST_SAFETENSORS[value.dtype] != "F4"


def _fits_pt(value: Any) -> bool:
    return not any(
        isinstance(node, Record) or (isinstance(node, torch.Tensor) and node.is_quantized) for node in nodes(value)
    )


def _cannot_hold(format_name: str, names: list[str], weights: Mapping[str, Any]) -> UnsupportedError:
    value = weights[names[0]]
    if isinstance(value, LazyTensor):
        kind = f"of dtype {dtypes.NAMES[value.dtype]}"
    elif isinstance(value, Record):
        kind = f"a {value.class_name:.120}"
    elif type(value) is torch.Tensor:
        kind = "a quantised tensor" if value.is_quantized else "a sparse tensor"
    else:
        kind = f"a {type(value).__name__}"
    others = f", nor {listed(names[1:], 2)}" if len(names) > 1 else ""
    formats = ".pt or a torchkeep checkpoint" if all(map(_fits_pt, weights.values())) else "a torchkeep checkpoint"
    return UnsupportedError(
        f"{format_name} cannot hold {names[0]}, which is {kind}{others}. To keep everything, write {formats}. "
        f"To leave that out, add {accounting.skip_options(names, weights)}."
    )


def _write_tensor(lazy: LazyTensor, file: IO[bytes], advance: Advance) -> None:
    tensor = computed.load_next(lazy).resolve_conj().resolve_neg().contiguous()
    if tensor.nbytes:
        file.write(raw.bytes_of(tensor))
    advance(tensor.nbytes)


def write_hugging_face(folder: Path, stem: str, weights: Mapping[str, Any], shard_size: int, advance: Advance) -> None:
    """Write `stem`.safetensors or, if the weights are larger than `shard_size`, several files and their index."""
    _check_safetensors_can_hold(weights)
    shards = _split_into_shards(weights, shard_size)
    if len(shards) == 1:
        write_safetensors(folder / f"{stem}.safetensors", weights, advance)
        return
    weight_map = {}
    for number, shard in enumerate(shards, 1):
        filename = f"{stem}-{number:05d}-of-{len(shards):05d}.safetensors"
        write_safetensors(folder / filename, shard, advance)
        weight_map.update(dict.fromkeys(shard, filename))
    index = {"metadata": {"total_size": sum(tensor.nbytes for tensor in weights.values())}, "weight_map": weight_map}
    (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")


def _split_into_shards(weights: Mapping[str, LazyTensor], shard_size: int) -> list[dict[str, LazyTensor]]:
    shards: list[dict[str, LazyTensor]] = []
    used = 0
    for name, tensor in weights.items():
        if not shards or used + tensor.nbytes > shard_size:
            shards.append({})
            used = 0
        shards[-1][name] = tensor
        used += tensor.nbytes
    return shards


def write_pt(path: Path, weights: Mapping[str, Any], advance: Advance) -> None:
    """Write the file that `torch.save` would. Calling that would need all the tensors in memory at once."""
    unfit = [name for name, value in weights.items() if not _fits_pt(value)]
    if unfit:
        raise _cannot_hold("A .pt file", unfit, weights)
    pickled = io.BytesIO()
    pickler = _WeightsPickler(pickled)
    pickler.dump(dict(weights))
    with open(path, "wb") as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo("archive/data.pkl"), pickled.getvalue())
        archive.writestr(zipfile.ZipInfo("archive/byteorder"), b"little")
        archive.writestr(zipfile.ZipInfo("archive/version"), b"3\n")
        for key, tensor in enumerate(pickler.tensors):
            needs_zip64 = tensor.nbytes > _MAX_BYTES_WITHOUT_ZIP64
            info = _aligned_zip_info(f"archive/data/{key}", file.tell(), needs_zip64)
            with archive.open(info, "w", force_zip64=needs_zip64) as member:
                _write_tensor(tensor, member, advance)
            if tensor.nbytes >= _LARGE_TENSOR:
                start_writing_back(file.fileno())


def _aligned_zip_info(name: str, header_start: int, needs_zip64: bool) -> zipfile.ZipInfo:
    """A zip header that is padded so that the data after it is aligned, as `torch.load(mmap=True)` needs."""
    data_start = header_start + _ZIP_HEADER_BYTES + len(name) + _PADDING_FIELD.size
    if needs_zip64:
        data_start += _ZIP64_FIELD_BYTES
    padding = -data_start % _PT_ALIGNMENT
    info = zipfile.ZipInfo(name)
    info.extra = _PADDING_FIELD.pack(b"FB", padding) + bytes(padding)
    return info


class _StorageReference(NamedTuple):
    """Stands in the pickle for a tensor's bytes, which are in the archive's member `data/<key>`."""

    storage_class: type
    key: str
    length: int


class _WeightsPickler(pickle.Pickler):
    """Pickles lazy tensors as `torch.save` pickles real ones, and lists them so that their bytes can follow."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, protocol=2)
        self.tensors: list[LazyTensor] = []

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, _StorageReference):
            return "storage", value.storage_class, value.key, "cpu", value.length
        return None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            value = computed.as_writable(value, "")
        if not isinstance(value, LazyTensor):
            return NotImplemented
        key = str(len(self.tensors))
        self.tensors.append(value)
        shape = tuple(value.shape)
        if value.dtype in _TYPED_STORAGES:
            storage_class = getattr(torch, _TYPED_STORAGES[value.dtype])
            return torch_private.reduce_tensor(_StorageReference(storage_class, key, math.prod(shape)), shape)
        untyped = _StorageReference(torch.UntypedStorage, key, value.nbytes)
        return torch_private.reduce_tensor(untyped, shape, value.dtype)
