"""The log of metrics where files cannot grow, and its copies."""

import json
import random
import uuid

import pytest

import torchkeep as tk
from tests.runs import save_steps
from torchkeep.catalog import metrics_log
from torchkeep.storage.local import LocalStore
from torchkeep.storage.locate import store_at
from torchkeep.storage.logs import append_to_log, read_log
from torchkeep.storage.remote import RemoteStore

NAME = metrics_log.NAME


def new_bucket():
    return store_at(f"memory://{uuid.uuid4().hex}")


@pytest.fixture(params=["bucket", "disk"])
def destination(request, tmp_path):
    return new_bucket() if request.param == "bucket" else store_at(tmp_path / "copy")


def lines(steps, loss=0.5):
    return "".join(json.dumps({"step": step, "metrics": {"loss": loss}}) + "\n" for step in steps).encode()


def test_bytes_written_and_files_kept_grow_no_faster_than_the_log(monkeypatch):
    def publish(store, path, data, publish=RemoteStore.publish):
        written.append(len(data))
        publish(store, path, data)

    written, bucket, mirror = [], new_bucket(), new_bucket()
    monkeypatch.setattr(RemoteStore, "publish", publish)
    for first in range(0, 20_000, 100):
        append_to_log(bucket, NAME, lines(range(first, first + 100)))
        metrics_log.copy(bucket, mirror)
    text = lines(range(20_000))
    assert read_log(bucket, NAME) == read_log(mirror, NAME) == text
    assert sum(written) < 2 * 6 * len(text)  # writing all of it each time would be 100 times its size, in each place
    assert len(bucket.names()) <= 8


def test_a_copy_adds_whole_lines_and_replaces_a_log_that_went_another_way(run, destination):
    run.mkdir()
    for text in (lines(range(500)), lines(range(510)) + b'{"st', lines(range(520)), lines(range(600), loss=0.25)):
        (run / NAME).write_bytes(text)
        metrics_log.copy(store_at(run), destination)
        assert read_log(destination, NAME) == text.removesuffix(b'{"st')
    assert destination.names() == [NAME]


def test_a_mount_that_cannot_append_gets_the_whole_log(run, tmp_path, monkeypatch):
    def refuse(*_):
        raise tk.StorageError("Operation not permitted")

    run.mkdir()
    monkeypatch.setattr(LocalStore, "append_lines", refuse)
    for count in (1, 2):
        (run / NAME).write_bytes(lines(range(count)))
        metrics_log.copy(store_at(run), store_at(tmp_path / "mount"))
    assert (tmp_path / "mount" / NAME).read_bytes() == lines(range(2))


def test_a_run_goes_on_from_a_long_log_in_one_object_and_comes_back_as_one_file(run):
    bucket = new_bucket()
    bucket.publish(NAME, lines(range(1000)))
    log = metrics_log.MetricsLog(bucket)
    log.add(1000, None, {"loss": 0.25})
    log.flush()
    assert bucket.sizes()[NAME] == len(lines(range(1000)))
    assert save_steps(bucket.location(), [1001]) == 0
    tk.sync(bucket.location(), run)
    assert [path.name for path in run.glob("metrics*")] == [NAME]
    assert list(metrics_log.read(store_at(run))) == list(metrics_log.read(bucket)) == list(range(1001))


def test_joins_that_are_interrupted_lose_and_repeat_nothing(monkeypatch):
    chance, bucket, step = random.Random(0), new_bucket(), 0

    def delete(store, path, delete=RemoteStore.delete):
        if chance.random() < 0.7:
            delete(store, path)

    monkeypatch.setattr(RemoteStore, "delete", delete)
    for _ in range(40):
        count = chance.choice([1, 50, 200])
        append_to_log(bucket, NAME, lines(range(step, step + count)))
        step += count
        assert read_log(bucket, NAME) == lines(range(step))


def test_a_reader_starts_again_when_parts_are_joined_under_it(monkeypatch):
    def open_late(store, path):
        monkeypatch.undo()
        append_to_log(bucket, NAME, lines(range(510, 2000)))
        return store.open(path)

    bucket = new_bucket()
    append_to_log(bucket, NAME, lines(range(500)))
    append_to_log(bucket, NAME, lines(range(500, 510)))
    monkeypatch.setattr(RemoteStore, "open", open_late)
    assert read_log(bucket, NAME) == lines(range(2000))
