"""The container of torch 0.1.10 to 1.5: five pickles, then the storages. A plain pickle holds one for each tensor."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from torchkeep.foreign.parsed import Parsed
from torchkeep.foreign.pickles.machine import run
from torchkeep.foreign.pickles.values import Builder, Recipe, as_bytes, expect
from torchkeep.foreign.pickles.walk import Later, to_tree
from torchkeep.foreign.spans import InMemory, Span, as_file, damaged
from torchkeep.foreign.strided import StridedTensor
from torchkeep.foreign.torch_files.storages import Storage, key_of
from torchkeep.storage.store import Reader

_NUMBER = 0x1950A86A20F9469CFC6C
MAGIC = re.compile(
    rb"L%d|\x80.(\x95.{8})?\x8a\x0a%s" % (_NUMBER, re.escape(_NUMBER.to_bytes(10, "little"))), flags=re.DOTALL
)
_LENGTH = 8


def parse(reader: Reader) -> Parsed:
    return _parse(reader, nested_storages(reader))


def parse_plain(reader: Reader) -> Parsed:
    graph = run(as_file(reader), reader)
    return Parsed("pickle", to_tree(graph, reader, nested_storages(reader)), classes=graph.names)


def nested_storages(reader: Reader) -> dict[str, Builder]:
    def build(recipe: Recipe) -> StridedTensor:
        return expect(_parse(InMemory(reader.location, as_bytes(*recipe.args)), {}).tree, StridedTensor)

    return {"torch.storage._load_from_bytes": build}


def _parse(reader: Reader, builders: Mapping[str, Builder]) -> Parsed:
    storages: dict[str, Storage] = {}
    spans: dict[str, Span] = {}

    def flat(storage: Storage, offset: int) -> StridedTensor:
        return storage.flat(spans[storage.key], offset)

    def resolve(reference: Any) -> Any:
        if reference[0] == "module":  # A class, with its source code.
            return reference[1]
        _, kind, key, device, length, view = reference
        storage = Storage.described(reader, kind, key, device, length)
        storages.setdefault(storage.key, storage)
        _, offset, length = (None, 0, length) if view is None else view
        return Later(partial(flat, storage._replace(length=length), offset))

    file = as_file(reader)
    for _ in ("magic number", "version", "facts about the machine"):
        run(file, reader)
    graph = run(file, reader, resolve)
    listed = run(file, reader).root
    try:
        keys = [key_of(key) for key in expect(listed, list)]
    except (TypeError, ValueError):
        keys = None
    if keys is None or sorted(keys) != sorted(storages):
        raise damaged(reader.location, "the storages that it lists are not those that its tensors use")
    # The values are little-endian, whatever machine wrote them.
    at = file.tell()
    for key in keys:
        spans[key] = Span(reader, at + _LENGTH, storages[key].nbytes, name=f"storage {key}")
        at += _LENGTH + spans[key].size
    return Parsed("torch.save (legacy)", to_tree(graph, reader, builders), classes=graph.names)
