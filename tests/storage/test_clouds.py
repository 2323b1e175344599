"""What real clouds do and a plain S3 server does not: a relay before the server, or a folder, stands for them."""

import os
import re
import uuid

import fsspec
import pytest
import torch
from fsspec.implementations.local import LocalFileSystem

import torchkeep as tk
from tests.runs import marked, save_steps, steps_in
from tests.s3 import BUCKET, KEY, SECRET
from tests.storage.test_remote import Relay, answer
from torchkeep.storage import remote_connection, remote_uploads
from torchkeep.storage.locate import store_at

pytestmark = pytest.mark.slow

MIB, GIB = 1 << 20, 1 << 30


@pytest.fixture
def relay(s3):
    relay = Relay(s3)
    yield relay
    relay.close()


@pytest.fixture
def url(s3):
    return s3.url(uuid.uuid4().hex)


@pytest.mark.parametrize("size", [GIB, 78 * GIB, 157 * GIB, 1700 * GIB, 5 << 40])
def test_parts_are_equal_and_few_enough(size):
    sizes = {remote_uploads.part_size(number, size) for number in range(10_000)}
    assert len(sizes) == 1
    assert size / 10_000 <= sizes.pop() <= 5 * GIB


def test_a_file_of_unknown_size_has_equal_parts_for_long_and_can_be_huge():
    sizes = [remote_uploads.part_size(number, None) for number in range(10_000)]
    assert set(sizes[:5000]) == {16 * MIB}
    assert sum(sizes) > 1700 * GIB


def test_an_upload_sends_the_parts_that_its_size_asks_for(s3, relay, url, monkeypatch):
    def note(data, client):
        if found := re.search(rb"(?is)^PUT \S*partNumber=(\d+).*?content-length: (\d+)", data[:2000]):
            sizes[int(found[1])] = int(found[2])

    sizes, data = {}, os.urandom(25 * MIB)
    monkeypatch.setattr(remote_uploads, "_SMALLEST_PART", 5 * MIB)
    monkeypatch.setattr(remote_uploads, "_MOST_PARTS", 3)
    relay.on_request = note
    with store_at(url, relay.options).create("file", len(data)) as writer:
        writer.write(memoryview(data))
    assert sizes == {1: 10 * MIB, 2: 10 * MIB, 3: 5 * MIB}
    assert s3.client().get_object(Bucket=BUCKET, Key=f"{url.rpartition('/')[2]}/file")["Body"].read() == data


def test_all_that_botocore_takes_for_throttling_is_tried_again(relay, url):
    from botocore.retries.standard import ThrottledRetryableChecker

    def throttle(data, client):
        if answers:
            answer(client, *answers.pop())

    relay.on_request, answers = throttle, []
    codes = ThrottledRetryableChecker._THROTTLED_ERROR_CODES  # noqa: SLF001
    for refusal in [(509, "Unheard"), (403, "RequestThrottled"), *((400, code) for code in codes)]:
        answers.append(refusal)
        store_at(url, relay.options).publish("file", b"data")
        assert answers == []


def refuse(request, client, status, code):
    if not request.startswith(b"HEAD"):
        answer(client, status, code)
    client.sendall(f"HTTP/1.1 {status} No\r\nConnection: close\r\n\r\n".encode())  # this answer has no body
    raise ConnectionError


@pytest.fixture
def give_key(tmp_path, monkeypatch):
    """Write the file from which a client takes its key, as a program that renews it does."""
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_PROFILE"):
        monkeypatch.delenv(name, raising=False)

    def give(key):
        (tmp_path / "credentials").write_text(f"[default]\naws_access_key_id={key}\naws_secret_access_key={SECRET}\n")

    return give


@pytest.mark.parametrize(
    ("method", "refusal", "renewed_after"),
    [(b"PUT", (400, "ExpiredToken"), 3), (b"PUT", (403, "InvalidAccessKeyId"), 1), (b"HEAD", (400, "ExpiredToken"), 1)],
)
def test_a_save_goes_on_with_renewed_credentials(s3, relay, url, give_key, method, refusal, renewed_after):
    def refuse_the_old_key(data, client):
        if data.startswith(method) and b"Credential=reader/" in data[:2000]:
            refused.append(data)
            if len(refused) == renewed_after:
                give_key(KEY)
            refuse(data, client, *refusal)

    refused, options = [], {"endpoint_url": relay.options["endpoint_url"]}
    give_key("reader")
    assert steps_in(url, storage_options=options) == []
    relay.on_request = refuse_the_old_key
    tk.save(url, {"weights": torch.ones(3)}, storage_options=options)
    assert len(refused) >= renewed_after
    assert tk.read(url, storage_options=s3.options)["weights"].sum() == 3


def test_credentials_that_come_late_are_found_and_wrong_ones_are_an_error(relay, url, give_key, monkeypatch):
    monkeypatch.setattr(remote_connection, "RETRY_SECONDS", 2)
    options = {"endpoint_url": relay.options["endpoint_url"]}
    with pytest.raises(tk.StorageError, match="Check the credentials"):
        steps_in(url, storage_options=options)
    give_key(KEY)
    assert steps_in(url, storage_options=options) == []
    for refusal in [(403, "AccessDenied"), (400, "ExpiredToken")]:
        relay.on_request = lambda data, client, refusal=refusal: refuse(data, client, *refusal)
        with pytest.raises(tk.StorageError, match="Check the credentials"):
            steps_in(url, storage_options=options)


def test_pruning_leaves_no_folder_on_s3_and_spares_one_that_holds_a_users_file(s3, url):
    client, name = s3.client(), url.rpartition("/")[2]
    save_steps(url, [1, 2], storage_options=s3.options)
    first, second = (info.path.rpartition("/")[2] for info in tk.checkpoints(url, storage_options=s3.options))
    client.put_object(Bucket=BUCKET, Key=f"{name}/{first}/", Body=b"")  # as a console or a mount makes a folder
    client.put_object(Bucket=BUCKET, Key=f"{name}/{second}/notes/a.txt", Body=b"mine")
    save_steps(url, [3], keep=[tk.Last(1)], storage_options=s3.options)
    folders = client.list_objects_v2(Bucket=BUCKET, Prefix=f"{name}/", Delimiter="/")["CommonPrefixes"]
    assert [folder["Prefix"].split("/")[1][:13] for folder in folders] == ["step-00000002", "step-00000003"]
    assert client.get_object(Bucket=BUCKET, Key=f"{name}/{second}/notes/a.txt")["Body"].read() == b"mine"


@pytest.mark.parametrize("scheme", ["gs", "abfs"])
def test_pruning_leaves_no_folder_on_a_hierarchical_bucket(tmp_path, monkeypatch, scheme):
    class Hierarchical(LocalFileSystem):
        """Folders appear by themselves, and stay until they are deleted in the way that this cloud's client has."""

        def __init__(self, **options):
            super().__init__(auto_mkdir=True, **options)

        @classmethod
        def _strip_protocol(cls, path):
            return path.removeprefix(f"{scheme}://")

        def rmdir(self, path):
            if scheme == "gs":
                os.rmdir(path)

        def rm_file(self, path):
            if scheme == "abfs" and os.path.isdir(path):
                os.rmdir(path)
            else:
                os.unlink(path)

    (tmp_path / "bucket").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(fsspec, "get_filesystem_class", lambda _: Hierarchical)
    monkeypatch.setattr(remote_connection, "_systems", {})
    with tk.Checkpointer(f"{scheme}://bucket", marked(), keep=[tk.Last(1)]) as ckpt:
        for step in (1, 2, 3):
            ckpt.save(step)
    assert [path.name[:13] for path in (tmp_path / "bucket").glob("step-*")] == ["step-00000003"]
