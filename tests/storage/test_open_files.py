"""Checkpoints of more files than a process may have open."""

import errno
import os
import random
import resource
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import pytest
import torch

import torchkeep as tk
from torchkeep.storage.locate import store_at
from torchkeep.storage.store import read_bytes, reading_in_order

SPOOLED = 300_000
"""A remote file of this size is too large to be kept in memory."""


def open_now():
    return len(os.listdir("/dev/fd"))


@contextmanager
def room_for(count):
    """Let the process open this many more files."""
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    lowered = (open_now() + count, before[1])
    resource.setrlimit(resource.RLIMIT_NOFILE, lowered)
    try:
        yield
        assert resource.getrlimit(resource.RLIMIT_NOFILE) == lowered
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


def readers_of_new_files(folder, count):
    for number in range(count):
        (folder / str(number)).write_text(f"{number:04}")
    return [store_at(folder).open(str(number)) for number in range(count)]


@pytest.mark.parametrize("remote", [False, True], ids=["local", "remote"])
def test_more_files_than_descriptors_are_copied_and_resumed(tmp_path, run, remote):
    copy = f"memory://{uuid.uuid4().hex}" if remote else tmp_path / "copy"
    state = {f"e{number}": torch.full((SPOOLED // 4,), float(number)) for number in range(70)}
    with room_for(60):
        with tk.Checkpointer(run, state) as ckpt:
            ckpt.save(1)
        tk.sync(run, copy)
        restored = {name: torch.zeros_like(tensor) for name, tensor in state.items()}
        with tk.Checkpointer(copy, restored) as ckpt:
            assert ckpt.resume().step == 1
    assert all(torch.equal(restored[name], state[name]) for name in state)


def test_a_deleted_file_is_read_while_it_is_open_and_never_mistaken_afterwards(tmp_path):
    deleted, replaced, untouched, *_, recent = readers_of_new_files(tmp_path, 300)
    before = (tmp_path / "1").stat()
    for name in ("1", "0", "299"):
        (tmp_path / name).unlink()
    (tmp_path / "1").write_text("else")
    os.utime(tmp_path / "1", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (read_bytes(recent), read_bytes(untouched)) == (b"0299", b"0002")
    for reader in (deleted, replaced):
        with pytest.raises(tk.NotFoundError, match="while it was being read"):
            read_bytes(reader)


@pytest.mark.parametrize("is_replaced", [False, True], ids=["deleted", "replaced"])
def test_a_long_stretch_is_read_from_the_file_that_was_opened(tmp_path, is_replaced):
    size = 20 << 20
    (tmp_path / "file").write_bytes(b"a" * size)
    opened = store_at(tmp_path).open("file")
    (tmp_path / "file").unlink()
    if is_replaced:
        (tmp_path / "file").write_bytes(b"b" * size)
    with reading_in_order(opened, 0, size, is_last_time=True) as reader:
        assert read_bytes(reader).count(b"a") == size


def test_a_long_stretch_takes_no_descriptor_from_another_reader(tmp_path):
    size = 20 << 20
    (tmp_path / "long").write_bytes(bytes(size))
    [other] = readers_of_new_files(tmp_path, 1)
    opened = store_at(tmp_path).open("long")
    (tmp_path / "0").unlink()
    with room_for(5), ExitStack() as taken:
        with suppress(OSError):
            while True:
                taken.callback(os.close, os.dup(0))
        with reading_in_order(opened, 0, size, is_last_time=True) as reader:
            assert len(read_bytes(reader)) == size
    assert read_bytes(other) == b"0000"


def test_threads_that_close_each_others_files_read_the_right_bytes(tmp_path):
    with room_for(40), ThreadPoolExecutor(8) as threads:
        readers = readers_of_new_files(tmp_path, 200)
        order = random.Random(0).choices(range(200), k=4000)
        assert list(threads.map(lambda number: int(read_bytes(readers[number])), order)) == order


def test_readers_make_do_with_the_few_descriptors_that_are_left(tmp_path):
    others = [os.open(os.devnull, os.O_RDONLY) for _ in range(100)]
    try:
        with room_for(4):
            assert [int(read_bytes(reader)) for reader in readers_of_new_files(tmp_path, 50)] == list(range(50))
    finally:
        for descriptor in others:
            os.close(descriptor)


def test_errors_that_are_kept_keep_no_more_files_open(tmp_path):
    errors = []
    with room_for(40):
        for _ in range(100):
            with pytest.raises(tk.StorageError) as caught:
                store_at(tmp_path).open("").read_into(0, memoryview(bytearray(1)))
            errors.append(caught.value)
    assert {error.errno for error in errors} == {errno.EISDIR}


def test_files_are_closed_when_their_readers_are_dropped(tmp_path):
    bucket = store_at(f"memory://{uuid.uuid4().hex}")
    bucket.publish("large", bytes(SPOOLED))
    before = open_now()
    readers = [*readers_of_new_files(tmp_path, 400), *(bucket.open("large") for _ in range(100))]
    assert [len(read_bytes(reader, 0, 4)) for reader in readers] == [4] * 500
    assert open_now() <= before + 256 + 16
    readers.clear()
    assert open_now() <= before
