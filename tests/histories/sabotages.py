"""Faults to put into torchkeep, to show that the histories can fail. None can be undone."""

from torchkeep.catalog.listing import scan
from torchkeep.errors import StorageError
from torchkeep.manifest.filenames import MANIFEST
from torchkeep.storage.remote import RemoteStore


def delete_before_committing():
    """For an instant, a bucket then has no checkpoint."""
    publish = RemoteStore.publish

    def delete_and_publish(store, path, data):
        if path.endswith(MANIFEST):
            for folder in scan(store).committed:
                store.delete(f"{folder}/{MANIFEST}")
        publish(store, path, data)

    RemoteStore.publish = delete_and_publish


def take_an_outage_for_an_empty_store():
    names = RemoteStore.names

    def names_or_none(store, folder=""):
        try:
            return names(store, folder)
        except StorageError:
            return []

    RemoteStore.names = names_or_none
