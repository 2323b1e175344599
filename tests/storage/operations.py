"""Watch every operation that changes files. There is no way to stop, so use it in a process of its own."""

import os
import sys
import threading

_BY_PATH = {"os.mkdir": "mkdir", "os.remove": "delete", "os.rmdir": "rmdir"}
_BY_DESCRIPTOR = {
    **dict.fromkeys(["write", "pwrite", "writev", "pwritev", "ftruncate", "posix_fallocate"], "write"),
    **dict.fromkeys(["fsync", "fdatasync"], "sync"),
}


def watch(directory, observer):
    """Call `observer(kind, target)` before each operation; the target is a path, or for an open file its inode."""
    lock = threading.RLock()

    def tell(kind, target):
        with lock:
            observer(kind, target)

    def audit(event, args):
        if event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR):
            kind, path = "create", args[0]
        elif event == "os.rename":
            kind, path = "rename", args[1]
        elif event in _BY_PATH:
            kind, path = _BY_PATH[event], args[0]
        else:
            return
        if str(path).startswith(str(directory)):
            tell(kind, str(path))

    def announced(kind, function):
        def call(descriptor, *args):
            status = os.fstat(descriptor)
            if status.st_dev == device:
                tell(kind, status.st_ino)
            return function(descriptor, *args)

        return call

    device = directory.parent.stat().st_dev
    sys.addaudithook(audit)
    for name, kind in _BY_DESCRIPTOR.items():
        if hasattr(os, name):
            setattr(os, name, announced(kind, getattr(os, name)))
