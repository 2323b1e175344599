"""The container since torch 1.6: a zip of one folder, with a pickle and a member for each storage."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from torchkeep.errors import UnsupportedError
from torchkeep.foreign.archives import check_inflation, zip_members
from torchkeep.foreign.parsed import Parsed
from torchkeep.foreign.pickles.machine import run
from torchkeep.foreign.pickles.walk import Later, to_tree
from torchkeep.foreign.spans import InMemory, Span, as_file, damaged
from torchkeep.foreign.torch_files import scripted
from torchkeep.foreign.torch_files.legacy import nested_storages
from torchkeep.foreign.torch_files.storages import Storage
from torchkeep.storage.store import Reader


def folder(members: Mapping[str, Span]) -> str | None:
    """The prefix of the checkpoint's members."""
    found = [name for name in members if name.rpartition("/")[2] == "data.pkl" and name.count("/") <= 1]
    return found[0].removesuffix("data.pkl") if found else None


def parse(reader: Reader) -> Parsed:
    everything = zip_members(reader)
    prefix = folder(everything)
    if prefix is None:
        raise UnsupportedError(
            f"{reader.location} is a zip file without the data.pkl that torch.save writes. If it holds a checkpoint, "
            "unzip it; if it is an exported program, save the model's state dict instead."
        )
    members = {name.removeprefix(prefix): span for name, span in everything.items() if name.startswith(prefix)}
    texts = sum(span.size for name, span in members.items() if name in ("data.pkl", "byteorder") or name[-3:] == ".py")
    check_inflation(reader, texts)
    order = members["byteorder"].contents() if "byteorder" in members else b"little"
    if order not in (b"little", b"big"):
        raise damaged(reader.location, "its byte order is neither little nor big")
    nodes: dict[Storage, Later] = {}

    def resolve(reference: Any) -> Later:
        _, kind, key, device, length = reference
        storage = Storage.described(reader, kind, key, device, length)
        if (span := members.get(f"data/{storage.key}")) is None:
            raise damaged(reader.location, f"its member {prefix}data/{storage.key} is missing")
        return nodes.setdefault(storage, Later(partial(storage.flat, span, swap_bytes=order == b"big")))

    pickled = InMemory(reader.location, members["data.pkl"].contents())
    graph = run(as_file(pickled), pickled, resolve)
    tree = to_tree(graph, reader, nested_storages(reader))
    checksums = members["data.pkl"].crc is not None
    if "constants.pkl" in members:
        return Parsed("TorchScript", scripted.state_dict(tree, members, reader.location), checksums, graph.names)
    return Parsed("torch.save (zip)", tree, checksums, graph.names)
