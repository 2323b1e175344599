"""Imitates several processes with threads, of which only one runs at a time. A seed decides whose turn it is.

Time is imitated too: it jumps ahead when all threads are waiting, so a pause or a timeout costs nothing. `install`
puts torchkeep's own threads, locks and clocks under the same control. It cannot be undone, so call it in a process that
does nothing else.
"""

import contextlib
import datetime
import functools
import importlib
import math
import pkgutil
import random
import secrets
import sys
import threading
import time
import traceback
import warnings
import zlib
from dataclasses import dataclass, field
from typing import NamedTuple

import torchkeep
from torchkeep.catalog import writer_lock
from torchkeep.catalog.listing import StoredCheckpoint
from torchkeep.storage import file_locks
from torchkeep.training.writes_in_flight import writers_by_place

_LONGEST_HISTORY = 3600
"""In imitated seconds. A history that takes longer has hung."""
_PACKAGES = ("storage", "manifest", "catalog", "tensors", "checkpoint", "training", "tools", "cli")
_TABLES_OF_A_PROCESS = (file_locks.open_lock_files, writer_lock.locks_taken, writers_by_place)

current = None
"""The `Simulation` that is being played."""


class Killed(BaseException):
    """Unwinds a thread of a dead process. Every later operation raises it again, so no clean-up reaches storage."""


class Failure(NamedTuple):
    """A broken promise."""

    kind: str
    detail: str


@dataclass(eq=False)
class Process:
    name: str
    clock_error: float = 0
    """By how many seconds its machine's clock is wrong."""
    operations_left: float = math.inf
    """It is killed at the operation on storage that takes this below zero."""
    is_dead: bool = False
    warnings: list = field(default_factory=list)
    output: list = field(default_factory=list)
    tables: dict = field(default_factory=dict)

    def close_its_files(self):
        for table in self.tables.values():
            for file in list(table.values()) if hasattr(table, "values") else ():
                if isinstance(file, file_locks.LockFile):
                    file.close()


class Simulation:
    """One history's threads, clock and trace. The thread that makes it takes part as a process of its own."""

    def __init__(self, seed):
        global current
        current = self
        self.random = random.Random(f"turns {seed}")
        self.names = random.Random(f"names {seed}")
        self.now = 0.0
        self.operations = 0
        self.trace = []
        self.failures = []
        self.running = Thread(process=Process("history"))
        self.threads = [self.running]

    @property
    def process(self):
        return self.running.process

    def note(self, text):
        self.trace.append(f"{self.now:8.3f} {self.process.name:9} {self.running.name:7} {text}")

    def fail(self, kind, detail):
        """Record a broken promise. An exception would not do: torchkeep's threads would catch it."""
        self.note(f"FAILED, {kind}: {detail}")
        self.failures.append(Failure(kind, str(detail)))

    def sleep(self, seconds):
        self.wait_until(lambda: False, seconds)

    def wait_until(self, is_ready, timeout=None):
        """Let other threads run until `is_ready()` or the timeout, and return `is_ready()`."""
        thread = self.running
        self.raise_if_dead()
        if is_ready():
            return True
        thread.is_ready = is_ready
        thread.deadline = math.inf if timeout is None else self.now + timeout
        self.pass_turn()
        thread.turn.acquire()
        self.raise_if_dead()
        return is_ready()

    def raise_if_dead(self):
        if self.process.is_dead:
            raise Killed

    def finish(self):
        """Wait until no other thread is left."""
        self.wait_until(lambda: len(self.threads) == 1)

    def pass_turn(self):
        while not (able := [thread for thread in self.threads if thread.can_run(self.now)]):
            self.now = min(thread.deadline for thread in self.threads)
            if self.now > _LONGEST_HISTORY:
                self.now = 0.0
                self.fail("hang", ", ".join(f"{thread.process.name} {thread.name}" for thread in self.threads[1:]))
                for thread in self.threads[1:]:
                    thread.process.is_dead = True
        # The dead go first, since a real process loses its locks at once.
        dead = [thread for thread in able if thread.process.is_dead]
        self.running = self.random.choice(dead or able)
        self.running.turn.release()


class Thread:
    """Stands in for `threading.Thread`. It belongs to the process of the thread that makes it, unless given another."""

    def __init__(self, target=None, name="main", args=(), daemon=None, process=None):
        self._target, self._args = target, args
        self.name = name.removeprefix("torchkeep-")
        self.process = process or current.process
        self.is_ready, self.deadline = lambda: True, math.inf
        self.turn = threading.Lock()
        self.turn.acquire()

    def start(self):
        if self.name == "io":  # torchkeep then reads and writes the files one after the other, which is much cheaper
            raise RuntimeError("can't start new thread")
        current.threads.append(self)
        threading.Thread(target=self._run, daemon=True).start()

    def can_run(self, now):
        return self.process.is_dead or self.deadline <= now or self.is_ready()

    def is_alive(self):
        return self in current.threads

    def join(self, timeout=None):
        current.wait_until(lambda: not self.is_alive(), timeout)

    def _run(self):
        self.turn.acquire()
        try:
            self._target(*self._args)
        except Killed:
            pass
        except BaseException:
            current.fail("crash", traceback.format_exc())
        if self.name == "main":
            self.process.is_dead = True
            self.process.close_its_files()
        current.threads.remove(self)
        current.pass_turn()


class Event:
    def __init__(self):
        self._is_set = False

    def is_set(self):
        return self._is_set

    def set(self):
        self._is_set = True

    def clear(self):
        self._is_set = False

    def wait(self, timeout=None):
        return current.wait_until(self.is_set, timeout)


class Lock:
    """Stands in for both `Lock` and `RLock`."""

    def __init__(self):
        self._holders = []

    def acquire(self, blocking=True, timeout=-1):
        if self._holders and self._holders[0] is not current.running:
            patience = None if timeout < 0 else timeout
            if not blocking or not current.wait_until(lambda: not self._holders, patience):
                return False
        self._holders.append(current.running)
        return True

    def release(self, *_):
        self._holders.pop()

    __enter__, __exit__ = acquire, release


class _Datetime(datetime.datetime):
    @classmethod
    def now(cls, tz=None):
        return datetime.datetime.fromtimestamp(_wall_clock(), tz)


def _wall_clock():
    # The trace's length keeps two readings apart when no imitated time has passed between them.
    return 1.8e9 + current.now + current.process.clock_error + len(current.trace) * 1e-6


class _ModuleWith:
    """A module with some of its names replaced."""

    def __init__(self, module, **replacements):
        vars(self).update(vars(module), **replacements)


class _Output:
    """Gives each process a standard output of its own."""

    encoding = "utf-8"

    def write(self, text):
        current.process.output.append(text)

    def flush(self):
        pass


class _OnePerProcess:
    """Stands in for a module's table, of which each real process would have its own."""

    def __init__(self, kind):
        self._kind = kind

    def _table(self):
        return current.process.tables.setdefault(self, self._kind())

    def __getattr__(self, name):
        return getattr(self._table(), name)

    def __getitem__(self, key):
        return self._table()[key]

    def __setitem__(self, key, value):
        self._table()[key] = value

    def __iter__(self):
        return iter(self._table())


def _show_warning(message, category, *_):
    if issubclass(category, torchkeep.TorchkeepWarning):
        current.note(f"warns: {message}")
        current.process.warnings.append(str(message))


def _unlock_cached_properties(kind):
    """Before Python 3.12 each has one real lock for all instances, which two imitated processes would share."""
    for attribute in vars(kind).values():
        if isinstance(attribute, functools.cached_property):
            attribute.lock = contextlib.nullcontext()


def install():
    for package in _PACKAGES:
        for module in pkgutil.iter_modules(importlib.import_module(f"torchkeep.{package}").__path__):
            importlib.import_module(f"torchkeep.{package}.{module.name}")
    clocks = {"monotonic": lambda: current.now, "time": _wall_clock, "sleep": lambda seconds: current.sleep(seconds)}
    stand_ins = {
        id(threading): _ModuleWith(threading, Thread=Thread, Event=Event, Lock=Lock, RLock=Lock),
        **{id(table): _OnePerProcess(type(table)) for table in _TABLES_OF_A_PROCESS},
        id(time): _ModuleWith(time, **clocks),
        id(datetime.datetime): _Datetime,
        id(secrets): _ModuleWith(secrets, token_hex=lambda size: current.names.randbytes(size).hex()),
        id(random): _ModuleWith(random, SystemRandom=lambda: current.names),
    }
    real_locks = (type(threading.Lock()), type(threading.RLock()))
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith("torchkeep."):
            for name, value in list(vars(module).items()):
                if isinstance(value, real_locks):
                    setattr(module, name, Lock())
                elif id(value) in stand_ins:
                    setattr(module, name, stand_ins[id(value)])
                elif isinstance(value, type):
                    _unlock_cached_properties(value)
    # Sets of checkpoints would otherwise be in the order of their addresses in memory.
    StoredCheckpoint.__hash__ = lambda checkpoint: zlib.crc32(checkpoint.folder.encode())
    warnings.simplefilter("always", torchkeep.TorchkeepWarning)
    warnings.showwarning = _show_warning
    sys.stdout = _Output()
