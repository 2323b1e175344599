"""Reads what `torch.save`, `torch.jit.save` and `pickle.dump` write.

`torch.save` has had three containers. Each holds a pickle, and outside it the storages that the pickle refers to.

- Since torch 1.6: a zip of one folder, with `data.pkl` and a member for each storage. TorchScript uses it too.
- From 0.1.10 to 1.5, called legacy here: five pickles, then the storages.
- In the first releases: a tar of the storages, the tensors, and a pickle that refers to both.
"""

import io
import re
import struct
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

from torchkeep.errors import DamagedError, TorchkeepError, UnsupportedError
from torchkeep.foreign import archives, safetensors
from torchkeep.foreign.parsing import MemoryReader, Parsed, as_file, damaged, first_bytes
from torchkeep.foreign.pickle_machine import Call, Deferred, Name, read_graph
from torchkeep.foreign.pickle_tensors import StorageReference, storage_key
from torchkeep.foreign.pickle_tree import parse_pickle, to_tree
from torchkeep.foreign.pickle_values import Builder, Recipe, as_bytes, expect
from torchkeep.foreign.spans import Span, StridedTensor
from torchkeep.record import Record
from torchkeep.storage.store import Location, Reader
from torchkeep.tensors.lazy import LazyTensor
from torchkeep.tree import Assembled

MAX_NAME_BYTES = 16 << 20
"""The limit for the full names of all a TorchScript module's attributes together.

A submodule that is shared has a name for each way to reach it.
"""
_BYTES_PER_ATTRIBUTE = 16
"""What an attribute counts towards that limit besides its name, so that empty names are not free."""

_HEAD_BYTES = 512
_LEGACY_NUMBER = 0x1950A86A20F9469CFC6C
_LEGACY_START = re.compile(
    rb"L%d|\x80.(\x95.{8})?\x8a\x0a%s" % (_LEGACY_NUMBER, re.escape(_LEGACY_NUMBER.to_bytes(10, "little"))),
    flags=re.DOTALL,
)
"""The magic number as a pickle, in a text protocol or in a binary one."""
_LEGACY_LENGTH_BYTES = 8
"""Each storage in the legacy container starts with its length."""
_PICKLE_START = re.compile(
    rb"\x80[\x02-\x05][\x95(c}\])XUTBCKMJGN\x88\x89]|\([dl]p\d|[}\]]q[\0\1]|\(?c[\w.]+\n\w+\n",
)
"""How a pickle starts, except one of a long integer: that is a legacy container whose magic number is damaged."""
_FIRST_IN_ZIP = re.compile(rb"[^/]*/(data\.pkl|data/|\.data/|code/|version|byteorder|\.format_version)")
_FIRST_IN_TAR = re.compile(rb"(\./\./@PaxHeader|(\./)?(sys_info|pickle|tensors|storages))\0")
_TAR_MAGIC_BYTES = slice(257, 262)
_SCRIPT_CLASS = re.compile(r"^class (\w+)\(Module\):\n +__parameters__ = (.*)\n +__buffers__ = (.*)", re.MULTILINE)


def recognises(reader: Reader) -> bool:
    """Whether this is such a file, or the start of one."""
    head = first_bytes(reader, _HEAD_BYTES)
    if not head.startswith(archives.ZIP_MAGIC):
        return _parser_for(head) is not None
    if _FIRST_IN_ZIP.match(archives.first_zip_name(head)):
        return True
    try:
        return _zip_prefix(archives.zip_members(reader)) is not None
    except (DamagedError, UnsupportedError):
        return False


def parse(reader: Reader) -> Parsed:
    parser = _parser_for(first_bytes(reader, _HEAD_BYTES))
    if parser is None:
        raise UnsupportedError(f"{reader.location} was not written by torch.save. Check that it is the right file.")
    return parser(reader)


def _parser_for(head: bytes) -> Callable[[Reader], Parsed] | None:
    if head.startswith(archives.ZIP_MAGIC):
        return _parse_zip
    if _LEGACY_START.match(head):
        return partial(_parse_legacy, may_nest=True)
    # A tar that is cut short has only a part of its magic word, or none of it.
    if b"ustar".startswith(head[_TAR_MAGIC_BYTES]) and _FIRST_IN_TAR.match(head):
        return _parse_tar
    # A safetensors file starts with a length, which can look like a pickle's first bytes.
    if _PICKLE_START.match(head) and not safetensors.has_signature(head):
        return _parse_plain_pickle
    return None


def _parse_zip(reader: Reader) -> Parsed:
    all_members = archives.zip_members(reader)
    prefix = _zip_prefix(all_members)
    if prefix is None:
        raise UnsupportedError(
            f"{reader.location} is a zip file without the data.pkl that torch.save writes. If it holds a checkpoint, "
            "unzip it; if it is an exported program, save the model's state dict instead."
        )
    members = {name.removeprefix(prefix): span for name, span in all_members.items() if name.startswith(prefix)}
    to_parse = [span for name, span in members.items() if name in ("data.pkl", "byteorder") or name.endswith(".py")]
    archives.check_inflation(reader, sum(span.size for span in to_parse))
    swap_bytes = _is_big_endian(members, reader.location)
    storage_nodes: dict[StorageReference, Deferred] = {}

    def resolve(persistent_id: Any) -> Deferred:
        _, kind, key, device, length = persistent_id
        storage = StorageReference.from_nodes(reader, kind, key, device, length)
        span = members.get(f"data/{storage.key}")
        if span is None:
            raise damaged(reader.location, f"its member {prefix}data/{storage.key} is missing")
        return storage_nodes.setdefault(storage, Deferred(partial(storage.as_tensor, span, swap_bytes=swap_bytes)))

    pickled = MemoryReader(reader.location, members["data.pkl"].contents())
    graph = read_graph(as_file(pickled), pickled, resolve)
    tree = to_tree(graph, reader, _nested_storage_builders(reader))
    checksums = members["data.pkl"].crc is not None
    if "constants.pkl" in members:
        return Parsed("TorchScript", _torchscript_weights(tree, members, reader.location), checksums, graph.names)
    return Parsed("torch.save (zip)", tree, checksums, graph.names)


def _zip_prefix(names: Collection[str]) -> str | None:
    """Return the folder that holds `data.pkl`, with its slash, or `None` if the zip has no such member."""
    for name in names:
        if name == "data.pkl" or (name.endswith("/data.pkl") and name.count("/") == 1):
            return name.removesuffix("data.pkl")
    return None


def _is_big_endian(members: Mapping[str, Span], location: Location) -> bool:
    if "byteorder" not in members:
        return False
    byte_order = bytes(members["byteorder"].contents())
    if byte_order not in (b"little", b"big"):
        raise damaged(location, "its byte order is neither little nor big")
    return byte_order == b"big"


def _torchscript_weights(root: Any, members: Mapping[str, Span], location: Location) -> dict[str, Any]:
    """Collect a TorchScript module's state dict from the records of the module and its submodules."""
    declared = _declared_weights(members)
    weights: dict[str, Any] = OrderedDict()
    name_bytes = 0
    pending = []
    if isinstance(root, Record):
        pending.append(("", root))
    while pending:
        prefix, module = pending.pop()
        # Early releases did not declare buffers, so there every tensor counts.
        weight_names = declared.get(module.class_name, module.fields)
        submodules = []
        for name, value in module.fields.items():
            if type(name) is not str:
                name = ""
            name_bytes += len(prefix) + len(name) + _BYTES_PER_ATTRIBUTE
            if name_bytes > MAX_NAME_BYTES:
                raise UnsupportedError(f"{location} has more submodules than can be read. Save its state dict instead.")
            if isinstance(value, Record):
                submodules.append((f"{prefix}{name}.", value))
            elif isinstance(value, LazyTensor | Assembled) and name in weight_names:
                weights[prefix + name] = value
        # With its own __getstate__, only a module's code knows which tensor is which. They are kept, without names.
        if list(module.fields) == ["state"] and set(weight_names) - {"state"}:
            weights[f"{prefix}state"] = module.fields["state"]
        pending += reversed(submodules)
    if not weights and any(name.startswith("constants/") for name in members):
        raise UnsupportedError(
            f"{location} is a frozen TorchScript module: its weights are constants without names. "
            "Use the file from before it was frozen."
        )
    return weights


def _declared_weights(members: Mapping[str, Span]) -> dict[str, Collection[str]]:
    """Search a TorchScript file's code, as text, for the names of each class's parameters and buffers."""
    declared: dict[str, Collection[str]] = {}
    for path, span in members.items():
        if path.startswith("code/") and path.endswith(".py"):
            module = path.removeprefix("code/").removesuffix(".py").replace("/", ".")
            for name, parameters, buffers in _SCRIPT_CLASS.findall(span.contents().decode(errors="replace")):
                declared[f"{module}.{name}"] = set(re.findall(r'"([^"]*)"', parameters + buffers))
    return declared


def _parse_plain_pickle(reader: Reader) -> Parsed:
    return parse_pickle(reader, _nested_storage_builders(reader))


def _nested_storage_builders(reader: Reader) -> dict[str, Builder]:
    """Return the builder for storages that `pickle.dump` wrote: each is a legacy container inside the pickle."""

    def build(recipe: Recipe) -> StridedTensor:
        container = MemoryReader(reader.location, as_bytes(*recipe.args))
        return expect(_parse_legacy(container, may_nest=False).tree, StridedTensor)

    return {"torch.storage._load_from_bytes": build}


def _parse_legacy(reader: Reader, *, may_nest: bool) -> Parsed:
    """Read the legacy container. One that lies inside a pickle may not hold further ones, which bounds the work."""
    storages: dict[str, StorageReference] = {}
    spans: dict[str, Span] = {}  # Where the storages lie is known only after the last pickle.

    def as_tensor(storage: StorageReference, offset: int) -> StridedTensor:
        return storage.as_tensor(spans[storage.key], offset)

    def resolve(persistent_id: Any) -> Any:
        if persistent_id[0] == "module":
            return _class_with_source(persistent_id[1:])
        _, kind, key, device, length, view = persistent_id
        storage = StorageReference.from_nodes(reader, kind, key, device, length)
        storages.setdefault(storage.key, storage)
        if view is None:
            return Deferred(partial(as_tensor, storage, 0))
        _view_key, offset, view_length = view
        return Deferred(partial(as_tensor, storage.with_length(view_length), offset))

    file = as_file(reader)
    for _ in ("magic number", "version", "facts about the machine"):
        read_graph(file, reader)
    graph = read_graph(file, reader, resolve)
    keys = _listed_keys(read_graph(file, reader).root)
    if keys is None or sorted(keys) != sorted(storages):
        raise damaged(reader.location, "the storages that it lists are not those that its tensors use")
    # The values are little-endian, whatever machine wrote them.
    position = file.tell()
    for key in keys:
        spans[key] = Span(reader, position + _LEGACY_LENGTH_BYTES, storages[key].nbytes, name=f"storage {key}")
        position += _LEGACY_LENGTH_BYTES + spans[key].size

    extra_builders = {}
    if may_nest:
        extra_builders = _nested_storage_builders(reader)
    return Parsed("torch.save (legacy)", to_tree(graph, reader, extra_builders), classes=graph.names)


def _class_with_source(nodes: Any) -> Any:
    """Return the class from a persistent id that holds a module's class and then its source code."""
    kind, *_source = nodes
    return kind


def _listed_keys(node: Any) -> list[str] | None:
    try:
        return [storage_key(key) for key in expect(node, list)]
    except (TypeError, ValueError):
        return None


def _parse_tar(reader: Reader) -> Parsed:
    members = archives.tar_members(reader)
    for name in ("pickle", "storages", "tensors"):
        if name not in members:
            fact = f'it has no member "{name}", so it is cut short, half downloaded, or not from torch.save'
            raise damaged(reader.location, fact)
    try:
        nodes = _tar_storage_nodes(members["storages"])
        nodes |= _tar_tensor_nodes(members["tensors"], nodes)
    except TorchkeepError:
        raise
    except (TypeError, ValueError, LookupError, struct.error):
        raise damaged(reader.location, "its list of storages or of tensors makes no sense") from None

    def resolve(persistent_id: Any) -> Any:
        if type(persistent_id) is tuple:
            return _class_with_source(persistent_id)
        return nodes[storage_key(persistent_id)]

    graph = read_graph(as_file(members["pickle"]), members["pickle"], resolve)
    return Parsed("torch.save (tar)", to_tree(graph, reader), classes=graph.names)


def _tar_storage_nodes(member: Span) -> dict[str, Any]:
    """Read the member "storages": a count, that many storages with their bytes, and a list of views of them."""
    file = as_file(member)
    whole_storages = {}
    nodes = {}
    count = read_graph(file, member).root
    for _ in range(count):
        key, device, kind = read_graph(file, member).root
        (length,) = struct.unpack("<q", file.read(8))
        storage = StorageReference.from_nodes(member, kind, key, device, length)
        span = Span(member, file.tell(), storage.nbytes, name=f"storage {storage.key}")
        file.seek(span.size, io.SEEK_CUR)
        whole_storages[storage.key] = storage, span
        nodes[storage.key] = Deferred(partial(storage.as_tensor, span))
    views = read_graph(file, member).root
    for key, whole_key, offset, length in views:
        storage, span = whole_storages[storage_key(whole_key)]
        nodes[storage_key(key)] = Deferred(partial(storage.with_length(length).as_tensor, span, offset))
    return nodes


def _tar_tensor_nodes(member: Span, storage_nodes: dict[str, Any]) -> dict[str, Any]:
    """Read the member "tensors": a count, and for each tensor its storage, shape, strides and offset."""
    file = as_file(member)
    nodes = {}
    count = read_graph(file, member).root
    for _ in range(count):
        key, its_storage, _kind = read_graph(file, member).root
        (dimensions,) = struct.unpack("<I4x", file.read(8))
        number_count = 2 * dimensions + 1
        *numbers, offset = struct.unpack(f"<{number_count}q", file.read(8 * number_count))
        shape, strides = tuple(numbers[:dimensions]), tuple(numbers[dimensions:])
        arguments = storage_nodes[storage_key(its_storage)], offset, shape, strides
        nodes[storage_key(key)] = Call(Name("torch._utils._rebuild_tensor"), arguments)
    return nodes
