"""Reading every byte of a checkpoint or a run, to list all of its damage and not only the first.

torchkeep's own checkpoints are verified without torch, so whatever needs torch is imported where it is used.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

from torchkeep.catalog.identify import Identified, Kind, identify
from torchkeep.catalog.listing import (
    CheckpointInfo,
    StoredCheckpoint,
    looking_again,
    pruned_error,
    scan,
    search_at,
    store_of,
)
from torchkeep.errors import DamagedError, NotFoundError, PartError, StorageError
from torchkeep.manifest.filenames import MANIFEST
from torchkeep.manifest.hashing import digest
from torchkeep.manifest.manifest import files_held
from torchkeep.manifest.pieces import Piece, pieces_of, verified
from torchkeep.masking import masked
from torchkeep.progress import Advance, bar
from torchkeep.storage.locate import PathLike
from torchkeep.storage.store import Store, join, read_bytes


@dataclass(frozen=True)
class Damage:
    message: str
    tensor: str | None = None


class OnOtherMachines(Damage):
    """Not the whole checkpoint is here, because it was saved with `replicas=`."""


@dataclass
class Verification:
    """The result of verifying one checkpoint. The fields are those of the command's JSON."""

    path: str
    format: str | None = "torchkeep"
    checksums: bool | None = True
    """This and `format` are `None` if the damage hides them."""
    step: int | None = None
    size: int = 0
    damage: list[Damage] = field(default_factory=list)


def verify(source: PathLike | CheckpointInfo) -> list[Verification]:
    """Verify one checkpoint of any format, or all those of a run, the abandoned ones too."""
    try:
        place = _identify(source)
    except DamagedError as error:  # of an archive, or of a download
        return [_unopened(masked(str(source)), error)]
    store = place.store
    if place.is_run:
        results = looking_again(lambda: _verify_run(store))
    elif place.kind is Kind.CHECKPOINT:
        candidates = search_at(store)
        results = _verify_ours(candidates.checkpoints)
        results += [_unreadable(store, "", error) for error in candidates.unreadable.values()]
    else:
        results = [_verify_foreign(store)]
    if not results:
        raise NotFoundError(f"{store.location()} holds no finished checkpoint, with a {MANIFEST}. Check the path.")
    return results


def _verify_run(store: Store) -> list[Verification]:
    listing = scan(store)
    results = _verify_ours(listing.by_age[::-1])[::-1]  # the newest first, while a live run still keeps it
    if listing.committed and not results:
        raise pruned_error(listing.by_age[-1].path)
    return results + [_unreadable(store, folder, error) for folder, error in listing.unreadable.items()]


def _identify(source: PathLike | CheckpointInfo) -> Identified:
    is_download = isinstance(source, str) and source.lower().startswith(("hf://", "http://", "https://"))
    if not is_download:
        place = identify(store_of(source))
        if place.is_ours:
            return place
    from torchkeep.checkpoint.opening import locate

    return identify(locate(source))  # downloads it, or enters an archive


def _unreadable(store: Store, folder: str, error: DamagedError) -> Verification:
    """The result for a checkpoint whose manifest is damaged."""
    return Verification(str(store.location(folder)), damage=[Damage(str(error))])


def _unopened(path: str, error: DamagedError) -> Verification:
    """The result for what is too damaged to tell its format."""
    return Verification(path, format=None, checksums=None, damage=[Damage(str(error))])


def _verify_ours(checkpoints: list[StoredCheckpoint]) -> list[Verification]:
    results = []
    with bar("Verifying", sum(checkpoint.manifest.size for checkpoint in checkpoints)) as advance:
        for checkpoint in checkpoints:
            try:
                damage = list(_damage_in_checkpoint(checkpoint, advance))
            except (NotFoundError, StorageError):
                if checkpoint.exists():
                    raise
                continue
            if damage and not checkpoint.exists():
                continue  # a live run has pruned it meanwhile
            manifest = checkpoint.manifest
            results.append(Verification(str(checkpoint.path), step=manifest.step, size=manifest.size, damage=damage))
    return results


def _damage_in_checkpoint(checkpoint: StoredCheckpoint, advance: Advance) -> Iterator[Damage]:
    held = None
    if checkpoint.is_part():
        held = set(files_held(checkpoint.store, checkpoint.folder, checkpoint.manifest))
        try:
            checkpoint.check_sizes()
        except PartError as error:  # what is here is still read, but cannot vouch for the checkpoint
            yield OnOtherMachines(str(error))
    for entry in checkpoint.manifest.entries.values():
        try:
            pieces_by_file = pieces_of(checkpoint.store, checkpoint.folder, entry, held)
        except DamagedError as error:
            yield Damage(str(error))
            continue
        for name, pieces in pieces_by_file.items():
            yield from _damage_in_file(checkpoint.store, join(checkpoint.folder, name), pieces, advance)


def _damage_in_file(store: Store, path: str, pieces: list[Piece], advance: Advance) -> list[Damage]:
    """Read a file in large windows. Only if that fails is it read again, piece by piece, to name all the damage."""
    try:
        for window in verified(store, path, pieces):
            advance(len(window))
    except (DamagedError, NotFoundError) as error:
        # A large tensor has many pieces, and is named once.
        damage = list(dict.fromkeys(_damaged_pieces(store, path, pieces)))
        return damage or [Damage(str(error))]
    return []


def _damaged_pieces(store: Store, path: str, pieces: list[Piece]) -> Iterator[Damage]:
    prefix = f"{store.location(path)} is damaged:"
    expected_size = sum(piece.size for piece in pieces)
    try:
        reader = store.open(path)
        if reader.size != expected_size:
            yield Damage(f"{prefix} it has {reader.size:,} bytes instead of {expected_size:,}.")
        start = 0
        for piece in pieces:
            # The first piece of a file is its header, and the others belong to tensors.
            tensor = None if start == 0 else piece.label
            if start + piece.size > reader.size:
                yield Damage(f"{prefix} {piece.label} is cut off.", tensor)
            elif digest(read_bytes(reader, start, piece.size)) != piece.hash:
                yield Damage(f"{prefix} {piece.label} does not match its hash.", tensor)
            start += piece.size
    except NotFoundError:
        yield Damage(f"{prefix} it is missing.")


def _verify_foreign(store: Store) -> Verification:
    """Load each value of another tool's checkpoint, which also checks whatever checksums its format has."""
    from torchkeep.checkpoint.opening import open_checkpoint
    from torchkeep.tools import leaves

    try:
        checkpoint = open_checkpoint(store)
    except DamagedError as error:
        return _unopened(str(store.location()), error)
    values = {name: leaf.value for name, leaf in leaves.flatten(checkpoint.tree_as_stored).items()}
    size_by_id = {id(value): leaves.stored_size(value) for value in values.values()}
    result = Verification(checkpoint.label, checkpoint.format, checkpoint.checksums, size=sum(size_by_id.values()))
    sound: set[int] = set()
    with bar("Verifying", result.size) as advance:
        for name, value in values.items():
            if id(value) in sound:  # it is tied to an earlier name
                continue
            try:
                leaves.load(value)
            except DamagedError as error:
                message = f"{name}: {error}" if name else str(error)
                result.damage.append(Damage(message, name))
            else:
                sound.add(id(value))
                advance(size_by_id[id(value)])
    return result
