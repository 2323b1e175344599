"""A manifest's `places`: where its run's spare and mirror were, so that `rewind` can find them.

They are locations that a file names, and a manifest travels with every copy and download of a run. So they are followed
only from the very directory that they were recorded in. Its path cannot show that, since machines that are set up alike
have the same paths, and so its inode is recorded too.
"""

from collections.abc import Mapping
from contextlib import suppress

from torchkeep.storage.locate import place_of
from torchkeep.storage.store import Store


def to_record(directory: Store, spare: Store | None, mirror: Store | None) -> dict[str, str]:
    # These keep their links, since a link to a disk that is not mounted is an error, and what it leads to is empty.
    stores = {"spare": spare, "mirror": mirror}
    locations = {role: str(store.location()) for role, store in stores.items() if store is not None}
    if not locations:
        return {}
    return {**_identity(directory), **locations}


def others_in(places: Mapping[str, str]) -> dict[str, str]:
    """The locations of the spare and the mirror, by role."""
    return {role: places[role] for role in ("spare", "mirror") if role in places}


def were_recorded_in(directory: Store, places: Mapping[str, str]) -> bool:
    return _identity(directory).items() <= places.items()


def _identity(directory: Store) -> dict[str, str]:
    """The device is left out, since each machine numbers a shared disk in its own way."""
    identity = {"directory": place_of(directory)}
    if directory.local_path is not None:
        with suppress(OSError):  # the save then goes to the spare, or fails
            identity["inode"] = str(directory.local_path.stat().st_ino)
    return identity
