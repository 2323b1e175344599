"""The way in to every format that other tools write."""

from torchkeep.foreign import files, folders, hugging_face
from torchkeep.foreign.parsed import Parsed
from torchkeep.storage.store import Store


def parse(store: Store) -> Parsed:
    """Read the outline of the file or folder at the store's root. Its tensors stay where they are."""
    if not store.is_file():
        return folders.parse(store)
    reader = store.open("")
    if hugging_face.is_index(reader):
        return hugging_face.parse_index(store.at(".."), reader)
    return files.parse(reader)
