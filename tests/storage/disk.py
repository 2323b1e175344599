"""A disk that promises only what POSIX does, beneath torchkeep's real storage code.

Every change goes to real files and into a journal. A file's bytes last once the file is synced, and a name once its
folder is. After a power cut, any selection of the other changes is there, in any order, and a write may be torn.
It replaces functions of `os` for good, so use it in a process of its own.
"""

import errno
import inspect
import itertools
import os
import pathlib
import shutil
import sys
import threading
from collections import defaultdict
from typing import NamedTuple

ROOT = 0
CHANGES = ("create", "mkdir", "write", "rename", "delete")
UNPROMISED = (".lock", "metrics.jsonl")


class Event(NamedTuple):
    kind: str
    """One of CHANGES, "sync", "failed sync" or "promise"."""
    node: int | None
    """The file or folder whose sync makes the change last."""
    details: tuple = ()


class Disk:
    def __init__(self, root):
        self.root = root
        self._lock = threading.RLock()
        self._ids = itertools.count(ROOT + 1)
        self._real = {}
        for name in ("open", "close", "write", "fsync", "replace", "unlink", "mkdir", "rmdir"):
            self._real[name] = getattr(os, name)
            setattr(os, name, self._locked(getattr(self, f"_{name}")))
        if sys.version_info < (3, 11):
            pathlib._NormalAccessor.mkdir = staticmethod(os.mkdir)  # noqa: SLF001
        self._nodes = {}
        self.start()

    def start(self, journal=(), *, fail_at=None):
        """Begin as a kill at the end of `journal` leaves the disk: all is there, but no more is synced."""
        self._nodes, self._open_nodes = {}, {}
        files, nodes = replay(journal)
        lay_out(self.root, files)
        self._nodes = {str(self.root / path): node for path, node in nodes.items()}
        self.journal = list(journal)
        self.full = None
        """A folder in which there is no room."""
        self.failed = None
        self._left = -1 if fail_at is None else fail_at

    def promise(self, name, value):
        self.journal.append(Event("promise", None, (name, value)))

    def finish(self):
        """The journal, once it is shown to account for everything on the real disk."""
        real = {
            str(path.relative_to(self.root)): path.read_bytes() if path.is_file() else None
            for path in self.root.rglob("*")
            if path.name not in UNPROMISED
        }
        assert real == replay(self.journal)[0], "something was changed in a way that the journal does not see"
        return self.journal

    def _locked(self, function):
        def call(*args, **kwargs):
            with self._lock:
                return function(*args, **kwargs)

        return call

    def _place(self, path):
        """The folder's node and the name, for a path on this disk."""
        folder, name = os.path.split(os.fspath(path))
        return (self._nodes[folder], name) if folder in self._nodes and name not in UNPROMISED else None

    def _attempt(self, kind, path):
        self._left -= 1
        if self._left == -1:
            self.failed = f"{kind} of {os.path.relpath(path, self.root)}"
            raise OSError(errno.EIO, os.strerror(errno.EIO))

    def _add(self, kind, path):
        node = self._nodes[os.fspath(path)] = next(self._ids)
        folder, name = self._place(path)
        self.journal.append(Event(kind, folder, (name, node)))

    def _open(self, path, flags, *args, **kwargs):
        creates = flags & os.O_CREAT and self._place(path) and os.fspath(path) not in self._nodes
        if creates:
            self._attempt("create", path)
        descriptor = self._real["open"](path, flags, *args, **kwargs)
        if creates:
            self._add("create", path)
        self._open_nodes.pop(descriptor, None)
        if os.fspath(path) in self._nodes:
            self._open_nodes[descriptor] = self._nodes[os.fspath(path)], pathlib.Path(path)
        return descriptor

    def _close(self, descriptor):
        self._open_nodes.pop(descriptor, None)
        self._real["close"](descriptor)

    def _write(self, descriptor, data):
        if descriptor not in self._open_nodes:
            return self._real["write"](descriptor, data)
        node, path = self._open_nodes[descriptor]
        if self.full in path.parents:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        self._attempt("write", path)
        offset = os.lseek(descriptor, 0, os.SEEK_CUR)
        count = self._real["write"](descriptor, data)
        self.journal.append(Event("write", node, (offset, bytes(data[:count]))))
        return count

    def _fsync(self, descriptor):
        if descriptor in self._open_nodes:
            node, path = self._open_nodes[descriptor]
            try:
                self._attempt("sync", path)
            except OSError:
                self.journal.append(Event("failed sync", node))
                raise
            self.journal.append(Event("sync", node, (_callers(),)))

    def _mkdir(self, path, *args, **kwargs):
        if self._place(path):
            self._attempt("mkdir", path)
        self._real["mkdir"](path, *args, **kwargs)
        if self._place(path):
            self._add("mkdir", path)

    def _replace(self, old, new):
        if self._place(new):
            self._attempt("rename", new)
        self._real["replace"](old, new)
        if self._place(new):
            (folder, old_name), (same_folder, new_name) = self._place(old), self._place(new)
            assert folder == same_folder
            node = self._nodes[os.fspath(new)] = self._nodes.pop(os.fspath(old))
            self.journal.append(Event("rename", folder, (new_name, node, old_name)))

    def _unlink(self, path, **kwargs):
        self._delete("unlink", path, kwargs)

    def _rmdir(self, path, **kwargs):
        self._delete("rmdir", path, kwargs)

    def _delete(self, how, path, kwargs):
        if place := self._place(path):
            self._attempt("delete", path)
        self._real[how](path, **kwargs)
        if place:
            del self._nodes[os.fspath(path)]
            self.journal.append(Event("delete", place[0], (place[1],)))


def _callers():
    """Names a sync by the calls that lead to it, from the first one outside the storage package."""
    frame, names = inspect.currentframe(), []
    while frame := frame.f_back:
        module = frame.f_globals["__name__"]
        if module.startswith("torchkeep."):
            names.append(f"{module.rpartition('.')[2]}.{frame.f_code.co_name}")
            if not module.startswith("torchkeep.storage."):
                break
    return " > ".join(reversed(names))


def unsynced(journal):
    """The positions of the changes that a power cut at the end of the journal may undo."""
    waiting, dropped = defaultdict(list), []
    for at, (kind, node, _) in enumerate(journal):
        if kind in CHANGES:
            waiting[node].append(at)
        elif kind == "sync":
            waiting.pop(node, None)
        elif kind == "failed sync":  # Linux marks the pages clean, so no later sync writes them
            dropped += [at for at in waiting[node] if journal[at].kind == "write"]
            waiting[node] = [at for at in waiting[node] if at not in dropped]
    return sorted(itertools.chain(dropped, *waiting.values()))


def promises(journal):
    return dict(event.details for event in journal if event.kind == "promise")


def replay(journal, lost=(), torn=()):
    """For each path, its bytes (`None` for a folder) and its node. A torn write ends in zeros."""
    folders = {ROOT: {}} | {event.details[1]: {} for event in journal if event.kind == "mkdir"}
    contents = defaultdict(bytes)
    for at, (kind, node, details) in enumerate(journal):
        if at in lost or kind not in CHANGES:
            continue
        if kind == "write":
            offset, data = details
            data = data[: len(data) // 2].ljust(len(data), b"\0") if at in torn else data
            contents[node] = contents[node][:offset].ljust(offset, b"\0") + data + contents[node][offset + len(data) :]
        elif kind == "delete":
            folders[node].pop(details[0], None)
        else:
            folders[node][details[0]] = details[1]
            if kind == "rename":
                folders[node].pop(details[2], None)
    files, nodes = {}, {"": ROOT}

    def walk(prefix, folder):
        for name, node in folders[folder].items():
            nodes[prefix + name] = node
            files[prefix + name] = None if node in folders else contents[node]
            if node in folders:
                walk(f"{prefix}{name}/", node)

    walk("", ROOT)
    return files, nodes


def lay_out(root, files):
    shutil.rmtree(root, ignore_errors=True)
    root.mkdir()
    for path, data in files.items():
        if data is None:
            (root / path).mkdir()
        else:
            (root / path).write_bytes(data)
