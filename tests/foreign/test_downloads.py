import errno
import hashlib
import io
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPResponse
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save

import torchkeep as tk
from tests.foreign.test_folders import WEIGHTS, put, sharded

FIRST, SECOND = (save({"a": torch.tensor(number)}) for number in (1, 2))


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        site = self.server
        tag = f'"{hashlib.sha256(site.body).hexdigest()}"'
        status = site.status or (304 if self.headers["If-None-Match"] == tag else 200)
        status = 302 if self.path == "/moved" else status
        site.answers.append(status)
        site.authorization = self.headers["Authorization"]
        self.send_response(status)
        self.send_header("ETag", tag)
        self.send_header("Location", "/model.pt")
        self.send_header("Content-Length", len(site.body) + site.withheld if status == 200 else 0)
        self.end_headers()
        if status == 200:
            self.wfile.write(site.body)

    def log_message(self, *_):
        pass


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        vars(server).update(body=FIRST, status=None, withheld=0, answers=[], host=f"127.0.0.1:{server.server_port}")
        server.url = f"http://{server.host}/model.pt"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def cached(folder):
    return [path for path in folder.rglob("*") if path.is_file() and path.name != ".validators"]


def test_a_file_is_downloaded_again_only_when_it_has_changed(site, tmp_path, capsys):
    assert [tk.read(site.url)["a"] for _ in range(2)] == [1, 1]
    site.body = SECOND
    assert tk.read(site.url)["a"] == 2
    assert site.answers == [200, 304, 200]
    assert [path.name for path in cached(tmp_path / "torchkeep")] == ["model.pt"]
    assert capsys.readouterr() == ("", "")


def test_a_cached_file_that_was_changed_is_replaced(site, tmp_path):
    tk.read(site.url)
    cached(tmp_path)[0].write_bytes(FIRST[:20])
    assert tk.read(site.url)["a"] == 1


@pytest.mark.parametrize("fault", [{"status": 503}, {"body": b"<html>Log in</html>"}, {"body": SECOND, "withheld": 9}])
def test_the_cached_copy_serves_when_the_server_fails(site, fault):
    tk.read(site.url)
    vars(site).update(fault)
    with pytest.warns(tk.TorchkeepWarning, match="downloaded earlier"):
        assert tk.read(site.url)["a"] == 1


def test_the_cached_copy_serves_offline(site):
    tk.read(site.url)
    site.shutdown()
    site.server_close()
    with pytest.warns(tk.TorchkeepWarning, match="downloaded earlier"):
        assert tk.read(site.url)["a"] == 1


@pytest.mark.parametrize(
    ("fault", "error", "fact"),
    [
        ({"status": 404}, tk.NotFoundError, "does not exist"),
        ({"status": 403}, tk.StorageError, "403"),
        ({"withheld": 9}, tk.StorageError, "ended after"),
        ({"body": b"<html>Log in</html>"}, tk.UnsupportedError, "HTML page"),
    ],
)
def test_a_failure_caches_nothing_and_tells_no_secret(site, tmp_path, fault, error, fact):
    vars(site).update(fault)
    with pytest.raises(error, match=f"{site.url}.*{fact}") as caught:
        tk.read(f"http://me:hush@{site.host}/model.pt?token=hush")
    assert "hush" not in str(caught.value)
    assert not cached(tmp_path)
    assert not list(tmp_path.glob("torchkeep/*"))


def test_a_connection_that_breaks_is_not_blamed_on_the_disk(site, tmp_path, monkeypatch):
    def reset(*_):
        raise ConnectionResetError(errno.ECONNRESET, "Connection reset by peer")

    monkeypatch.setattr(HTTPResponse, "read", reset)
    with pytest.raises(tk.StorageError, match=r"Could not download .*reset by peer"):
        tk.read(site.url)
    assert not list(tmp_path.glob("torchkeep/*"))


def test_a_full_disk_is_not_blamed_on_the_connection_and_spares_the_cached_copy(site, tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    tk.read(site.url)
    site.body = SECOND
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(tk.StorageError, match="Free some space"):
        tk.read(site.url)
    assert [path.read_bytes() for path in cached(tmp_path)] == [FIRST]


def test_one_file_can_be_downloaded_several_times_at_once(site, tmp_path):
    site.status = 200
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(tk.read, [site.url] * 8))
    assert [result["a"] for result in results] == [1] * 8
    assert [path.name for path in cached(tmp_path)] == ["model.pt"]


def test_a_draft_is_deleted_once_it_has_been_left_alone_for_a_day(site, tmp_path):
    tk.read(site.url)
    folder = cached(tmp_path)[0].parent
    abandoned = [".torchkeep-killed/model.pt", ".killed.part"]
    in_use = [".torchkeep-slow/model.pt", ".slow.part"]
    put(folder, dict.fromkeys(abandoned + in_use, "half"))
    long_ago = time.time() - 25 * 3600
    for name in [*abandoned, ".torchkeep-killed", ".torchkeep-slow"]:
        os.utime(folder / name, (long_ago, long_ago))
    site.body = SECOND
    tk.read(site.url)
    assert {path.name for path in folder.iterdir()} == {"model.pt", ".validators", ".torchkeep-slow", ".slow.part"}


def test_a_password_follows_a_redirect_within_the_site(site):
    assert tk.read(f"http://me:hush@{site.host}/moved")["a"] == 1
    assert (site.answers, site.authorization) == ([302, 200], "Basic bWU6aHVzaA==")


@pytest.mark.parametrize("name", ["..%2F..%2Fout.pt", "%2E%2E", "", "é b.pt", "x" * 400])
def test_any_name_stays_in_the_cache(site, tmp_path, name):
    assert tk.read(f"http://{site.host}/{name}")["a"] == 1
    assert [path.parent.parent for path in cached(tmp_path)] == [tmp_path / "torchkeep"]


def test_a_terminal_shows_progress(site, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", Terminal())
    tk.read(site.url)
    assert "model.pt" in sys.stderr.getvalue()


@pytest.mark.parametrize("source", ["hf://name", "hf://a/b/../c", "https://", "http://127.0.0.1:port/a"])
def test_a_malformed_url(source):
    with pytest.raises(tk.UsageError):
        tk.read(source)


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(tk.TorchkeepError, match=r'pip install "torchkeep\[hub\]"'):
        tk.read("hf://owner/name")


def test_only_the_needed_files_of_a_repository_are_fetched(tmp_path, monkeypatch):
    huggingface_hub = pytest.importorskip("huggingface_hub")

    repository, fetched = tmp_path / "repository", []
    sharded(repository)
    needed = sorted(path.name for path in repository.iterdir())
    sharded(repository, "pytorch_model", "bin")
    others = ["optimizer.pt", "tf_model.h5", "step5/model.safetensors", "step5/optimizer.pt", "all/a.pt", "all/b.pt"]
    put(repository, dict.fromkeys(others, WEIGHTS))
    names = [path.relative_to(repository).as_posix() for path in repository.rglob("*.*")]

    def fetch(_, name, revision):
        fetched.append(name)
        copy = tmp_path / revision / name
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes((repository / name).read_bytes())
        return str(copy)

    listing = SimpleNamespace(siblings=[SimpleNamespace(rfilename=name) for name in names])
    monkeypatch.setattr(huggingface_hub.HfApi, "model_info", lambda *_, **__: listing)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fetch)
    torch.testing.assert_close(tk.read("hf://a/b@v1"), WEIGHTS)
    assert sorted(fetched) == needed
    assert set(tk.read("hf://a/b@v1/step5")) == {"model", "optimizer"}
    with pytest.raises(tk.UsageError, match=r"such as hf://a/b@v1/all/a\.pt"):
        tk.read("hf://a/b@v1/all")
    with pytest.raises(tk.NotFoundError):
        tk.read("hf://a/b@v1/absent")


@pytest.mark.slow
def test_one_format_of_weights_comes_from_the_hub(tmp_path, monkeypatch):
    huggingface_hub = pytest.importorskip("huggingface_hub")

    name = "timm/resnet18.a1_in1k"
    try:
        huggingface_hub.model_info(name, timeout=10)
    except Exception as error:
        pytest.skip(f"the Hub cannot be reached: {type(error).__name__}")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    read = tk.read(f"hf://{name}")
    (file,) = Path(tmp_path).glob("*/snapshots/*/*")
    assert file.name == "model.safetensors"
    torch.testing.assert_close(read, load_file(file))

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    torch.testing.assert_close(tk.read(f"hf://{name}@main/model.safetensors"), read)
