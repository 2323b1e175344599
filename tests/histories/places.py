"""The disks and buckets of a history. Any operation on them can be delayed, fail, or be the last of its process.

A disk is a real folder under torchkeep's local store. A bucket is a dictionary behind fsspec, under its remote store.
Each process has its own spelling of a place, so that torchkeep does not take two of them for threads of one process.
"""

import errno
import fcntl
import functools
import inspect
import json
import os
from contextlib import contextmanager

import fsspec

from tests.histories import simulation
from torchkeep.storage.local import LocalStore
from torchkeep.storage.local_files import explain

MANIFEST = "manifest.json"
_CHANGES = {"create", "write", "publish", "touch", "append_lines", "make_folder", "delete", "delete_folder", "rename"}
_NO_OPERATION = {"location", "at", "impatient", "lock", "create", "is_link"}

by_name = {}
"""The places of the history that is being played."""


class Place:
    """Where a run, or a copy of it, is kept.

    Attributes:
        delay_chance: How likely an operation is to be held up briefly, while other threads go on.
        troubles: For a process, a function that is given each operation and returns an `OSError` for it, or `None`.
        on_change: Called after a manifest has appeared or a file of a checkpoint has gone.
    """

    def __init__(self, name, kind):
        self.name, self.kind = name, kind
        self.delay_chance = 0
        self.troubles = {}
        self.on_change = lambda: None
        by_name[name] = self

    def __repr__(self):
        return self.name

    def before(self, operation, path):
        """Delay the operation, kill its process or raise an `OSError`, as the history has it."""
        world = simulation.current
        world.raise_if_dead()
        process = world.process
        is_decisive = operation == "delete" or (operation in _CHANGES and MANIFEST in path)
        if world.random.random() < (0.08 if is_decisive else 0.01):  # long enough for another job to do all its work
            world.sleep(world.random.uniform(1, 4))
        elif world.random.random() < self.delay_chance:
            world.sleep(10 ** world.random.uniform(-3, 0))
        world.operations += 1
        process.operations_left -= 1
        if process.operations_left < 0:
            world.note(f"is killed before: {operation} {self.name}/{path}")
            process.is_dead = True
            raise simulation.Killed
        error = self.troubles[process](operation in _CHANGES) if process in self.troubles else None
        world.note(f"  {operation} {self.name}/{path} {error or ''}")
        if error:
            raise error

    def after(self, operation, path):
        folder = path.partition("/")[0]
        changed_a_manifest = operation in _CHANGES and path.endswith(MANIFEST)
        if changed_a_manifest or (operation == "delete" and self.read(f"{folder}/{MANIFEST}")):
            self.on_change()

    def checkpoints(self):
        """Yield each checkpoint's folder, its manifest, and whether it has all its files. torchkeep is not asked."""
        for folder in self.folders():
            text = self.read(f"{folder}/{MANIFEST}")
            if text:
                manifest = _parsed(text)
                files = [file for entry in manifest["entries"].values() for file in entry["files"].items()]
                yield folder, manifest, all(self.size(f"{folder}/{name}") == size for name, size in files)


_parsed = functools.lru_cache(64)(json.loads)


class Disk(Place):
    """Its kind is "disk" or "disk without locks"."""

    def __init__(self, name, kind, root):
        super().__init__(name, kind)
        self._root = root
        self._run = f"{root}/{name}/run"
        self.unmounted_for = set()
        os.mkdir(f"{root}/{name}")

    def path(self):
        process = simulation.current.process
        link = f"{self._root}/{self.name}@{process.name}"
        if not os.path.lexists(link):
            os.symlink("unmounted" if process in self.unmounted_for else self.name, link)
        return f"{link}/run"

    def folders(self):
        return sorted(os.listdir(self._run)) if os.path.isdir(self._run) else []

    def read(self, path):
        try:
            with open(f"{self._run}/{path}", "rb", buffering=0) as file:
                return file.read()
        except (FileNotFoundError, NotADirectoryError):
            return None

    def size(self, path):
        try:
            return os.path.getsize(f"{self._run}/{path}")
        except FileNotFoundError:
            return None


class Bucket(Place):
    """Its kind is "bucket", where a file appears whole, or "file server", where torchkeep renames a draft."""

    def __init__(self, name, kind):
        super().__init__(name, kind)
        self.files = {}

    def path(self):
        protocol = "gs" if self.kind == "bucket" else "imitated"
        return f"{protocol}://{self.name}--{simulation.current.process.name}/run"

    def folders(self):
        return sorted({path.partition("/")[0] for path in self.files if "/" in path})

    def read(self, path):
        return self.files.get(path)

    def size(self, path):
        return len(self.files[path]) if path in self.files else None


class _BucketFileSystem(fsspec.AbstractFileSystem):
    """Each method is one request, which takes effect at one instant. A folder exists only while it has files."""

    protocol = ("imitated", "gs")

    @contextmanager
    def _request(self, operation, url):
        bucket, _, key = url.partition("/")
        place, path = by_name[bucket.partition("--")[0]], key.removeprefix("run").lstrip("/")
        place.before(operation, path)
        yield place.files, path
        place.after(operation, path)

    def ls(self, url, detail=True, **_):
        if "/" not in url:
            return [{"name": f"{url}/run", "type": "directory", "size": 0}]
        with self._request("list", url) as (files, path):
            if path in files:
                return [{"name": url, "type": "file", "size": len(files[path])}]
            prefix, found = f"{path}/".lstrip("/"), {}
            for key in sorted(files):
                if key.startswith(prefix):
                    name, slash, _ = key.removeprefix(prefix).partition("/")
                    kind = "directory" if slash else "file"
                    found[name] = {"name": f"{url}/{name}", "type": kind, "size": len(files[key])}
            if not found:
                raise FileNotFoundError(url)
            return list(found.values())

    def info(self, url, **_):
        if "/" not in url:
            return {"name": url, "type": "directory", "size": 0}
        with self._request("look at", url) as (files, path):
            if path in files:
                return {"name": url, "type": "file", "size": len(files[path])}
            if any(key.startswith(f"{path}/".lstrip("/")) for key in files):
                return {"name": url, "type": "directory", "size": 0}
            raise FileNotFoundError(url)

    def cat_file(self, url, start=None, end=None, **_):
        with self._request("read", url) as (files, path):
            if path not in files:
                raise FileNotFoundError(url)
            return files[path][start:end]

    def pipe_file(self, url, value, **_):
        with self._request("write", url) as (files, path):
            files[path] = bytes(value)

    def put_file(self, local, url, **_):
        with open(local, "rb") as file:
            self.pipe_file(url, file.read())

    def mv(self, draft, url, **_):
        with self._request("rename", url) as (files, path):
            old = draft.partition("/run/")[2]
            if old not in files:
                raise FileNotFoundError(draft)
            files[path] = files.pop(old)

    def rm_file(self, url):
        with self._request("delete", url) as (files, path):
            files.pop(path, None)


def _on_disk(location):
    """Return the disk that a local path is on, and the path within its run."""
    link, _, path = str(location).rpartition("@")
    return by_name[link.rpartition("/")[2]], path.partition("/run")[2].lstrip("/")


def _announce(operation, location):
    disk, path = _on_disk(location)
    try:
        disk.before(operation, path)
    except OSError as error:
        raise explain(operation, location, error) from error
    return disk, path


def _announced(method):
    def call(store, *args, **kwargs):
        location = os.path.join(store.local_path, *args[:1])
        if "@" not in location:  # above the disks
            return method(store, *args, **kwargs)
        disk, path = _announce(method.__name__, location)
        result = method(store, *args, **kwargs)
        disk.after(method.__name__, path)
        return result

    return call


def _announced_create(create):
    @contextmanager
    def call(store, path, size=None):
        location = os.path.join(store.local_path, path)
        _announce("create", location)
        with create(store, path, size) as writer:
            yield writer
            _announce("write", location)
        if MANIFEST in path:
            _announce("rename", location)

    return call


def _lock_between_threads(descriptor, flags):
    """`lockf` never refuses a thread of the same process. `flock` does, and is otherwise the same here."""
    disk = by_name[os.readlink(f"/proc/self/fd/{descriptor}").rpartition("/run/")[0].rpartition("/")[2]]
    disk.before("lock", "")
    if disk.kind == "disk without locks":
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    fcntl.flock(descriptor, flags)


def install():
    """Like `simulation.install`, this cannot be undone. "gs" is taken over because torchkeep knows it for a bucket."""
    for protocol in _BucketFileSystem.protocol:
        fsspec.register_implementation(protocol, _BucketFileSystem, clobber=True)
    for name, method in list(vars(LocalStore).items()):
        if inspect.isfunction(method) and not name.startswith("_") and name not in _NO_OPERATION:
            setattr(LocalStore, name, _announced(method))
    LocalStore.create = _announced_create(LocalStore.create)
    fcntl.lockf = _lock_between_threads
