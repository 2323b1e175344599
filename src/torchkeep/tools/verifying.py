"""Reading all of a checkpoint or run, and going on past damage. Only other tools' formats need torch."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from torchkeep.catalog.identify import identify
from torchkeep.catalog.listing import CheckpointInfo, StoredCheckpoint, scan, search_at, store_of
from torchkeep.errors import DamagedError, NotFoundError
from torchkeep.manifest.filenames import MANIFEST
from torchkeep.manifest.hashing import digest
from torchkeep.manifest.pieces import Piece, pieces_of, verified
from torchkeep.progress import Advance, bar
from torchkeep.storage.locate import PathLike
from torchkeep.storage.store import Store, join, read_bytes


class Damage(NamedTuple):
    message: str
    tensor: str | None = None


@dataclass
class Verdict:
    path: str
    format: str | None = "torchkeep"
    checksums: bool | None = True
    """Like the format, `None` if the damage hides it."""
    step: int | None = None
    size: int = 0
    damage: list[Damage] = field(default_factory=list)


def verify(source: PathLike | CheckpointInfo) -> list[Verdict]:
    """One for each checkpoint: all those of a run, abandoned ones too."""
    if isinstance(source, str) and source.startswith(("hf://", "http://", "https://")):
        return _verify_any(source)
    store = store_of(source)
    if identify(store).is_ours:
        return _verify_ours(store)
    return _verify_any(source)


def _verify_ours(store: Store) -> list[Verdict]:
    if not identify(store).is_run:
        committed, errors = search_at(store)
        unreadable = {"": errors[0]} if errors else {}
    else:
        store = identify(store).store
        listing = scan(store)
        committed, unreadable = listing.by_age, listing.unreadable
    verdicts = []
    with bar("Verifying", sum(found.manifest.size for found in committed)) as advance:
        for found in committed:
            damage = list(_damage_in(found, advance))
            if not damage or found.exists():  # a live run may have pruned it meanwhile
                said = found.manifest
                verdicts.append(Verdict(str(found.path), step=said.step, size=said.size, damage=damage))
    verdicts += [Verdict(str(store.location(name)), damage=[Damage(str(error))]) for name, error in unreadable.items()]
    if not verdicts:
        raise NotFoundError(f"{store.location()} holds no finished checkpoint, with a {MANIFEST}. Check the path.")
    return verdicts


def _damage_in(found: StoredCheckpoint, advance: Advance) -> Iterator[Damage]:
    for entry in found.manifest.entries.values():
        try:
            files = pieces_of(found.store, found.folder, entry)
        except DamagedError as error:
            yield Damage(str(error))
            continue
        for name, pieces in files.items():
            path = join(found.folder, name)
            try:
                for window in verified(found.store, path, pieces):
                    advance(len(window))
            except (DamagedError, NotFoundError) as error:
                yield from list(dict.fromkeys(_damaged_pieces(found.store, path, pieces))) or [Damage(str(error))]


def _damaged_pieces(store: Store, path: str, pieces: list[Piece]) -> Iterator[Damage]:
    """The first piece of a file is its header, and the others are of tensors."""
    opening = f"{store.location(path)} is damaged:"
    try:
        reader = store.open(path)
        if reader.size != (size := sum(piece.size for piece in pieces)):
            yield Damage(f"{opening} it has {reader.size:,} bytes instead of {size:,}.")
        start = 0
        for piece in pieces:
            tensor = piece.label if start else None
            if start + piece.size > reader.size:
                yield Damage(f"{opening} {piece.label} is cut off.", tensor)
            elif digest(read_bytes(reader, start, piece.size)) != piece.hash:
                yield Damage(f"{opening} {piece.label} does not match its hash.", tensor)
            start += piece.size
    except NotFoundError:
        yield Damage(f"{opening} it is missing.")


def _verify_any(source: PathLike | CheckpointInfo) -> list[Verdict]:
    from torchkeep.checkpoint.opening import is_ours, locate
    from torchkeep.foreign.formats import parse
    from torchkeep.tools.leaves import leaves, loaded, stored_in

    store = locate(source, None)
    if is_ours(store):
        return _verify_ours(store)
    path = str(store.location())
    try:
        parsed = parse(store)
    except DamagedError as error:
        return [Verdict(path, None, None, damage=[Damage(str(error))])]
    found = leaves(parsed.tree)
    sizes = {id(leaf.value): sum(tensor.nbytes for tensor in stored_in(leaf.value)) for leaf in found.values()}
    verdict = Verdict(path, parsed.format, parsed.checksums, size=sum(sizes.values()))
    with bar("Verifying", verdict.size) as advance:
        for name, leaf in found.items():
            if id(leaf.value) not in sizes:  # tied to one that was sound
                continue
            try:
                loaded(leaf.value)
            except DamagedError as error:
                verdict.damage.append(Damage(f"{name}: {error}" if name else str(error), name))
            else:
                advance(sizes.pop(id(leaf.value)))
    return [verdict]
