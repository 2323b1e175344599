"""The container of the first torch releases: a tar of storages, tensors, and a pickle that refers to both."""

import struct
from functools import partial
from typing import Any

from torchkeep.errors import TorchkeepError
from torchkeep.foreign.archives import tar_members
from torchkeep.foreign.parsed import Parsed
from torchkeep.foreign.pickles.machine import Call, Name, run
from torchkeep.foreign.pickles.walk import Later, to_tree
from torchkeep.foreign.spans import Span, as_file, damaged
from torchkeep.foreign.torch_files.storages import Storage, key_of
from torchkeep.storage.store import Reader


def parse(reader: Reader) -> Parsed:
    members = tar_members(reader)
    if missing := sorted({"storages", "tensors", "pickle"} - set(members)):
        fact = f'it has no member "{missing[0]}", so it is cut short, half downloaded, or not from torch.save'
        raise damaged(reader.location, fact)
    try:
        nodes = _storages(members["storages"])
        nodes |= _tensors(members["tensors"], nodes)
    except TorchkeepError:
        raise
    except (TypeError, ValueError, LookupError, struct.error):
        raise damaged(reader.location, "its list of storages or of tensors makes no sense") from None

    def resolve(reference: Any) -> Any:
        # A tuple is a class, with its source code.
        return reference[0] if type(reference) is tuple else nodes[key_of(reference)]

    graph = run(as_file(members["pickle"]), members["pickle"], resolve)
    return Parsed("torch.save (tar)", to_tree(graph, reader), classes=graph.names)


def _storages(member: Span) -> dict[str, Any]:
    file, roots, nodes = as_file(member), {}, {}
    for _ in range(run(file, member).root):
        key, device, kind = run(file, member).root
        storage = Storage.described(member, kind, key, device, *struct.unpack("<q", file.read(8)))
        span = Span(member, file.tell(), storage.nbytes, name=f"storage {storage.key}")
        file.seek(span.size, 1)
        roots[storage.key] = storage, span
        nodes[storage.key] = Later(partial(storage.flat, span))
    for key, root, offset, length in run(file, member).root:
        storage, span = roots[key_of(root)]
        nodes[key_of(key)] = Later(partial(storage._replace(length=length).flat, span, offset))
    return nodes


def _tensors(member: Span, storages: dict[str, Any]) -> dict[str, Any]:
    file, nodes = as_file(member), {}
    for _ in range(run(file, member).root):
        key, storage, _ = run(file, member).root
        (rank,) = struct.unpack("<I4x", file.read(8))
        *numbers, offset = struct.unpack(f"<{2 * rank + 1}q", file.read(16 * rank + 8))
        arguments = storages[key_of(storage)], offset, tuple(numbers[:rank]), tuple(numbers[rank:])
        nodes[key_of(key)] = Call(Name("torch._utils._rebuild_tensor"), arguments)
    return nodes
