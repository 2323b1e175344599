"""Checkpoints at URLs: on an S3 server, and in fsspec's memory."""

import logging
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import traceback
import uuid
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import fsspec
import pytest
import safetensors.torch
import torch

import torchkeep as tk
from tests.processes import in_new_process
from tests.runs import (
    collected_warnings,
    contents,
    mark,
    mark_of,
    marked,
    network,
    save_steps,
    steps_in,
    train,
    training,
)
from tests.s3 import BUCKET, KEY, SECRET, free_ports
from tests.sameness import assert_same
from torchkeep.storage import remote_connection

pytestmark = pytest.mark.slow

MIB = 1 << 20


@pytest.fixture
def name():
    return uuid.uuid4().hex


@pytest.fixture(params=["s3", "memory", "file"])
def place(request, name, tmp_path):
    """A URL where nothing is yet, and its options."""
    if request.param == "s3":
        s3 = request.getfixturevalue("s3")
        return s3.url(name), s3.options
    return (f"memory://{name}" if request.param == "memory" else f"file://{tmp_path}/{name}"), {}


@pytest.fixture
def short_retries(monkeypatch):
    monkeypatch.setattr(remote_connection, "RETRY_SECONDS", 0.3)


def weights(mebibytes):
    return torch.randn(mebibytes * MIB // 4)


def files_at(url, options):
    system, path = fsspec.url_to_fs(url, **options, skip_instance_cache=True)
    return {found.removeprefix(path + "/"): facts["size"] for found, facts in system.find(path, detail=True).items()}


class Relay:
    """Stands before the server, counts the bytes each way, and lets a test act on each piece that passes."""

    def __init__(self, s3):
        self._target, self._listener = s3.port, socket.create_server(("127.0.0.1", 0))
        self.options = s3.options | {"endpoint_url": f"http://127.0.0.1:{self._listener.getsockname()[1]}"}
        self.sent, self.received = [], []
        self.on_request = self.on_answer = lambda data, client: None
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=self._listener.accept()[:1], daemon=True).start()

    def _serve(self, client):
        with client, suppress(OSError), socket.create_connection(("127.0.0.1", self._target)) as server:
            threading.Thread(target=self._pump, args=(server, client, False), daemon=True).start()
            self._pump(client, server, True)

    def _pump(self, source, sink, upwards):
        with suppress(OSError):
            while data := source.recv(MIB):
                (self.sent if upwards else self.received).append(len(data))
                (self.on_request if upwards else self.on_answer)(data, source if upwards else sink)
                sink.sendall(data)
        for end in (source, sink):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


@pytest.fixture
def relay(s3):
    relay = Relay(s3)
    yield relay
    relay.close()


def answer(client, status, code, message="No"):
    """In place of the server."""
    body = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"
    client.sendall(f"HTTP/1.1 {status} No\r\nConnection: close\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
    while client.recv(MIB):
        pass
    raise ConnectionError


@contextmanager
def refusal(error, match):
    with pytest.raises(error, match=match) as caught:
        yield
    assert SECRET not in "".join(traceback.format_exception(caught.value))


def test_a_run_continues_from_a_url(place):
    url, options = place
    state = training()
    train(state)
    with tk.Checkpointer(url, state, storage_options=options) as ckpt:
        assert ckpt.resume().step == 0
        ckpt.save(3)
    restored = training()
    with tk.Checkpointer(url, restored, storage_options=options) as ckpt:
        assert ckpt.resume().step == 3
    assert_same(contents(restored), contents(state))


def test_retention_deletes_every_file_of_what_it_drops(place):
    url, options = place
    save_steps(url, [1, 2, 3], keep=[tk.Last(2)], storage_options=options)
    assert save_steps(url, [4], keep=[tk.Last(2)], storage_options=options) == 3
    found = tk.checkpoints(url, storage_options=options)
    assert [info.step for info in found] == [3, 4]
    assert {path[:13] for path in files_at(url, options)} - {".lock"} == {"step-00000003", "step-00000004"}
    assert mark_of(tk.read(found[0])) == 3


def test_one_checkpoint_is_saved_read_and_never_overwritten(place):
    url, options = place
    model, other = network(), network()
    tk.save(url, model, storage_options=options)
    tk.load_weights(other, url, storage_options=options)
    assert_same(contents(other), contents(model))
    with pytest.raises(tk.UsageError, match="already exists"):
        tk.save(url, network(), storage_options=options)
    assert_same(dict(tk.read(url, storage_options=options)), dict(model.state_dict()))


def test_the_files_of_other_tools_are_read(place):
    url, options = place
    model = network()
    with fsspec.open(f"{url}/old.pt", "wb", **options) as file:
        torch.save(model.state_dict(), file)
    with fsspec.open(f"{url}/new/model.safetensors", "wb", **options) as file:
        file.write(safetensors.torch.save(model.state_dict()))
    for source in ("old.pt", "new/model.safetensors", "new", "new/"):
        other = network()
        tk.load_weights(other, f"{url}/{source}", storage_options=options)
        assert_same(contents(other), contents(model))


def test_a_place_that_holds_nothing_is_an_empty_run_and_stays_empty(place):
    url, options = place
    assert steps_in(url, storage_options=options) == []
    assert save_steps(url, [], storage_options=options) == 0
    assert files_at(url, options) == {}
    with pytest.raises(tk.NotFoundError):
        tk.read(url, storage_options=options)


def test_the_log_of_metrics_grows_from_job_to_job(place):
    url, options = place
    for step in (1, 2):
        with tk.Checkpointer(url, marked(), storage_options=options) as ckpt:
            ckpt.resume()
            ckpt.save(step, metrics={"loss": step / 4})
    with fsspec.open(f"{url}/metrics.jsonl", "r", **options, skip_instance_cache=True) as file:
        assert [line.rpartition(" ")[2] for line in file] == ["0.25}}\n", "0.5}}\n"]


def test_a_damaged_object_makes_resume_fall_back(s3, name):
    save_steps(s3.url(name), [1, 2], storage_options=s3.options)
    files = files_at(s3.url(name), s3.options)
    key = f"{name}/" + next(p for p in files if p.startswith("step-00000002") and p.endswith("weights.safetensors"))
    client = s3.client()
    data = client.get_object(Bucket=BUCKET, Key=key)["Body"].read()
    client.put_object(Bucket=BUCKET, Key=key, Body=data[:-1] + bytes([data[-1] ^ 1]))
    with pytest.warns(tk.TorchkeepWarning, match="damaged"):
        assert save_steps(s3.url(name), [], storage_options=s3.options) == 1


def test_each_byte_is_fetched_once_and_only_if_it_is_wanted(s3, relay, name):
    def layers():
        return torch.nn.Sequential(*(torch.nn.Linear(1000, 700) for _ in range(4)))

    def fetched(action):
        relay.received.clear()
        action()
        return sum(relay.received) / size

    def resume():
        with tk.Checkpointer(url, restored, storage_options=relay.options) as ckpt:
            ckpt.resume()

    url, state, restored = s3.url(name), {"model": layers(), "extra": weights(40)}, {"model": layers()}
    restored["extra"] = torch.zeros_like(state["extra"])
    size = sum(parameter.nbytes for parameter in state["model"].parameters())
    with tk.Checkpointer(url, state, storage_options=s3.options) as ckpt:
        ckpt.save(1)
    with fsspec.open(url + ".pt", "wb", **s3.options) as file:
        torch.save({"model": state["model"].state_dict(), "optimizer": {"moments": state["extra"]}}, file)

    assert fetched(resume) == pytest.approx(1 + 40 * MIB / size, rel=0.01)
    assert_same(contents(restored), contents(state))
    assert 1 <= fetched(lambda: tk.load_weights(layers(), url, storage_options=relay.options)) < 1.02
    assert 1 <= fetched(lambda: tk.load_weights(layers(), url + ".pt", storage_options=relay.options)) < 1.1


def _many_moments():
    """20 MB of weights in 128 tensors, with an optimizer that has taken no step."""
    model = torch.nn.Sequential(*(torch.nn.Linear(280, 280) for _ in range(64)))
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}


def _saved_with_moments(url, options, build=_many_moments):
    state = build()
    for parameter in state["model"].parameters():
        parameter.grad = torch.randn_like(parameter)
    state["optimizer"].step()
    state["optimizer"].zero_grad()
    with tk.Checkpointer(url, state, storage_options=options) as ckpt:
        ckpt.save(1)
    return state


def _resumed(url, options, build=_many_moments):
    state = build()
    with tk.Checkpointer(url, state, storage_options=options) as ckpt:
        assert ckpt.resume().step == 1
    return state


def test_tensors_of_all_sizes_come_back_from_long_stretches(place):
    url, options = place
    state = _saved_with_moments(url, options)
    assert_same(contents(_resumed(url, options)), contents(state))


def test_neighbouring_tensors_are_fetched_in_one_request(s3, relay, name):
    state, ranges = _saved_with_moments(s3.url(name), s3.options), []
    relay.on_request = lambda data, client: ranges.extend(re.findall(rb"Range: bytes=", data))
    assert_same(contents(_resumed(s3.url(name), relay.options)), contents(state))
    assert 0 < len(ranges) < 25, "there are 192 large tensors"


def test_a_download_that_breaks_off_goes_on_from_where_it_was(s3, relay, name):
    values, breaks = weights(240), [12 * MIB, 90 * MIB, 200 * MIB]

    def break_off(data, client):
        if breaks and sum(relay.received) > breaks[0]:
            del breaks[:1]
            raise ConnectionError

    tk.save(s3.url(name), {"values": values}, storage_options=s3.options)
    relay.on_answer = break_off
    assert torch.equal(tk.read(s3.url(name), storage_options=relay.options)["values"], values)
    assert not breaks
    assert sum(relay.received) < values.nbytes + 3 * 6 * MIB


@pytest.mark.usefixtures("short_retries")
def test_a_download_that_keeps_breaking_off_is_no_damage_and_changes_nothing(s3, relay, name):
    def break_off(data, client):
        if sum(relay.received) > 30 * MIB:
            raise ConnectionError

    _saved_with_moments(s3.url(name), s3.options)
    relay.on_answer, state = break_off, _many_moments()
    before = contents(state)
    with refusal(tk.StorageError, "Check the network"):
        tk.Checkpointer(s3.url(name), state, storage_options=relay.options).resume()
    assert_same(contents(state), before)


def test_a_server_that_ignores_a_range_gives_an_error_and_no_older_checkpoint(s3, relay, name):
    def send_everything(data, client):
        if re.search(rb"values.safetensors.*Range: bytes=[1-9]", data, re.DOTALL):
            client.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(whole), whole))
            raise ConnectionError

    url = s3.url(name)
    with tk.Checkpointer(url, {"values": {"new": weights(9)}}, storage_options=s3.options) as ckpt:
        ckpt.save(1)
    [path] = [path for path in files_at(url, s3.options) if path.endswith("values.safetensors")]
    whole = fsspec.filesystem("s3", **s3.options).cat_file(f"{url}/{path}")
    relay.on_request = send_everything
    with refusal(tk.StorageError, "does not send the range of bytes"):
        tk.Checkpointer(url, {"values": {}}, storage_options=relay.options).resume()


def _read_after_a_ctrl_c(url, options, port):
    def interrupt(data, client):
        if re.search(rb"Range: bytes=[1-9]", data):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            was_interrupted.wait()

    signal.signal(signal.SIGINT, signal.default_int_handler)
    relay, was_interrupted = Relay(SimpleNamespace(port=port, options=options)), threading.Event()
    one_connection = relay.options | {"config_kwargs": {"max_pool_connections": 1}}
    relay.on_request = interrupt
    with pytest.raises(KeyboardInterrupt):
        tk.read(url, storage_options=one_connection)
    relay.on_request = lambda data, client: None
    was_interrupted.set()
    signal.alarm(60)  # it would wait for the connection for ever
    return tk.read(url, storage_options=one_connection)["values"].sum().item()


def test_a_ctrl_c_while_an_answer_is_awaited_gives_its_connection_back(s3, name):
    tk.save(s3.url(name), {"values": torch.ones(7 * MIB // 4)}, storage_options=s3.options)
    assert in_new_process(_read_after_a_ctrl_c, s3.url(name), s3.options, s3.port) == 7 * MIB // 4


def _growth_of_memory_in_a_save(url, options):
    def kibibytes(field):
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) for line in status if line.startswith(field))

    tk.save(url + "-first", {"weights": weights(1)}, storage_options=options)
    state = {"weights": torch.ones(400 * MIB // 4)}
    before = kibibytes("VmRSS")
    tk.save(url, state, storage_options=options)
    return (kibibytes("VmHWM") - before) * 1024


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_an_upload_holds_only_a_few_parts(s3, name):
    assert in_new_process(_growth_of_memory_in_a_save, s3.url(name), s3.options) < 200 * MIB


def every_use(url, options):
    yield lambda: tk.checkpoints(url, storage_options=options)
    yield lambda: tk.find(url, storage_options=options)
    yield lambda: tk.read(url, storage_options=options)
    yield lambda: tk.save(url, network(), storage_options=options)
    yield lambda: save_steps(url, [], storage_options=options)


@pytest.mark.usefixtures("short_retries")
@pytest.mark.parametrize(
    ("fault", "advice"), [("down", "Check the network"), ("bucket", "bucket does not exist"), ("key", "credentials")]
)
def test_a_store_that_cannot_be_looked_at_is_never_an_empty_run(s3, name, fault, advice):
    url, options = s3.url(name), dict(s3.options)
    if fault == "down":
        options["endpoint_url"] = f"http://127.0.0.1:{free_ports(1)[0]}"
    elif fault == "bucket":
        url = f"s3://{name}/run"
    elif s3.real:
        options["secret"] = SECRET + "x"
    else:
        pytest.skip("moto takes any key")
    for use in every_use(url, options):
        with refusal(tk.StorageError, f"{url}.*{advice}"), collected_warnings():
            use()
    assert name not in [bucket["Name"] for bucket in s3.client().list_buckets()["Buckets"]]


def test_a_bucket_that_may_only_be_read_resumes_with_a_warning(s3, name):
    if not s3.real:
        pytest.skip("moto takes any key")
    save_steps(s3.url(name), [1], storage_options=s3.options)
    with pytest.warns(tk.TorchkeepWarning, match="credentials"):
        assert save_steps(s3.url(name), [], storage_options=s3.options | {"key": "reader"}) == 1


def test_a_passing_error_is_tried_again_and_a_refusal_is_not(s3, relay, name):
    def refuse(data, client):
        if answers:
            answer(client, *answers.pop(0))

    save_steps(s3.url(name), [1], storage_options=s3.options)
    relay.on_request = refuse
    answers = [(503, "SlowDown"), (500, "InternalError"), (400, "RequestTimeout")]
    assert steps_in(s3.url(name), storage_options=relay.options) == [1]
    assert answers == []
    answers = [(403, "AccessDenied", f"{SECRET} is not welcome")] * 2
    with refusal(tk.StorageError, "is not welcome"):
        steps_in(s3.url(name), storage_options=relay.options)
    assert len(answers) == 1


def test_credentials_in_a_url_work_and_are_shown_nowhere(s3, name, caplog):
    caplog.set_level(logging.DEBUG, "torchkeep")
    url, options = f"s3://{KEY}:{SECRET}@{BUCKET}/{name}", {"endpoint_url": s3.options["endpoint_url"]}
    save_steps(url, [1], storage_options=options)
    assert save_steps(url, [], storage_options=options) == 1
    info = tk.find(url, storage_options=options)
    assert info.path.startswith(s3.url(name) + "/step-")
    client = s3.client()
    keys = [f"{name}/{path}" for path in files_at(s3.url(name), s3.options)]
    shown = [client.get_object(Bucket=BUCKET, Key=key)["Body"].read() for key in keys] + [caplog.text, info]
    assert s3.url(name) in caplog.text
    assert SECRET not in repr(shown) and KEY not in repr(shown)
    for missing in (url + "/none", f"s3://{KEY}:{SECRET}/+@x@{BUCKET}/{name}/none"):
        with refusal(tk.NotFoundError, s3.url(name)):
            tk.read(missing, storage_options=s3.options)


@pytest.mark.parametrize(
    ("url", "error", "advice"),
    [
        ("s3://", tk.UsageError, "names no bucket"),
        (f"s3://bucket/run?secret={SECRET}", tk.UsageError, "storage_options"),
        (f"nosuch://me:{SECRET}@host/run", tk.UnsupportedError, "no kind of location"),
        ("simplecache::memory://run", tk.UnsupportedError, "Chained"),
        ("https://127.0.0.1/run", tk.UnsupportedError, "only be downloaded"),
    ],
)
def test_a_url_that_cannot_hold_a_run_is_refused(url, error, advice):
    with refusal(error, advice):
        tk.checkpoints(url)


def test_a_missing_extra_is_named_and_listing_imports_no_more_than_it_needs(tmp_path):
    script = """if True:
        import sys, torchkeep as tk
        tk.checkpoints(sys.argv[1])
        assert "fsspec" not in sys.modules
        tk.checkpoints("memory://run")
        assert "torch" not in sys.modules
        sys.modules["s3fs"] = sys.modules["gcsfs"] = None
        for url in ("s3://bucket/run", "gs://bucket/run"):
            try:
                tk.checkpoints(url)
            except tk.UnsupportedError as error:
                print(str(error).rpartition("Run: ")[2])
    """
    done = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert done.stdout.splitlines() == ['pip install "torchkeep[s3]"', 'pip install "torchkeep[gcs]"'], done.stderr


def test_an_upload_outlasts_a_restart_of_the_server(s3, relay, name):
    halfway, stopped = threading.Event(), threading.Event()

    def hold(data, client):
        if sum(relay.sent) > 24 * MIB:
            halfway.set()
            stopped.wait(60)

    relay.on_request = hold
    state = {"weights": weights(56)}
    with tk.Checkpointer(s3.url(name), state, storage_options=relay.options) as ckpt:
        ckpt.save(1)
        assert halfway.wait(60)
        assert steps_in(s3.url(name), storage_options=s3.options) == []
        try:
            s3.stop()
            stopped.set()
        finally:
            s3.start()
    assert torch.equal(tk.read(s3.url(name), storage_options=s3.options)["weights"], state["weights"])


@pytest.mark.usefixtures("short_retries")
def test_a_failed_upload_leaves_nothing_and_the_last_checkpoint_stands(s3, relay, name):
    def cut(data, client):
        if b"partNumber=2" in data[:500]:
            raise ConnectionError

    save_steps(s3.url(name), [1], storage_options=s3.options)
    before = files_at(s3.url(name), s3.options)
    relay.on_request = cut
    state = marked()
    with (
        refusal(tk.StorageError, "Cannot write"),
        tk.Checkpointer(s3.url(name), state, storage_options=relay.options) as ckpt,
    ):
        ckpt.resume()
        mark(state, 2)
        state["notes"]["large"] = weights(40)
        ckpt.save(2)
    assert files_at(s3.url(name), s3.options) == before
    assert s3.client().list_multipart_uploads(Bucket=BUCKET, Prefix=name).get("Uploads", []) == []
    assert save_steps(s3.url(name), [], storage_options=s3.options) == 1


def test_an_upload_succeeds_although_the_last_answer_is_lost(s3, relay, name):
    def lose(data, client):
        if b"<CompleteMultipartUploadResult" in data and not lost:
            lost.append(data)
            raise ConnectionError

    lost, state = [], {"weights": weights(17)}
    relay.on_answer = lose
    tk.save(s3.url(name), state, storage_options=relay.options)
    assert lost
    assert torch.equal(tk.read(s3.url(name), storage_options=s3.options)["weights"], state["weights"])


def _save_beside_forked_workers(url, options):
    class Steps(torch.utils.data.Dataset):
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return tk.find(url, storage_options=options).step

    state = {"weights": weights(17)}
    with tk.Checkpointer(url, state, storage_options=options) as ckpt:
        ckpt.save(1)
        ckpt.wait()
        ckpt.save(2)
        seen = list(torch.utils.data.DataLoader(Steps(), None, num_workers=2, multiprocessing_context="fork"))
        ckpt.save(3)
    return seen


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_loader_workers_forked_during_an_upload_can_use_the_store_too(s3, name):
    script = f"from {__name__} import *; from {__name__} import _save_beside_forked_workers as f; "
    script += f"print(set(f({s3.url(name)!r}, {s3.options!r})) <= {{1, 2}})"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert done.stdout == "True\n", done.stderr
    assert tk.find(s3.url(name), storage_options=s3.options).step == 3


def test_a_save_that_is_in_flight_at_exit_is_finished(s3, name):
    # A host name is looked up on a thread pool, which Python closes before it waits for the save.
    options = s3.options | {"endpoint_url": f"http://localhost:{s3.port}"}
    script = f"""if True:
        import torch, torchkeep as tk
        ckpt = tk.Checkpointer({s3.url(name)!r}, {{"weights": torch.ones(10 << 20)}}, storage_options={options!r})
        ckpt.save(1)
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    assert tk.read(s3.url(name), storage_options=s3.options)["weights"].eq(1).all()


@pytest.mark.parametrize("is_transposed", [False, True], ids=["read into place", "copied as for a GPU"])
def test_a_resume_keeps_no_local_copy_of_what_it_reads_only_once(s3, name, monkeypatch, is_transposed):
    def state_with_moments():
        model = torch.nn.Linear(2000, 1000)
        if is_transposed:
            model.weight = torch.nn.Parameter(torch.randn(2000, 1000).T)
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    state = _saved_with_moments(s3.url(name), s3.options, state_with_moments)
    kept, pwrite = [], os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda file, data, start: kept.append(len(data)) or pwrite(file, data, start))
    restored = _resumed(s3.url(name), s3.options, state_with_moments)
    assert_same(contents(restored), contents(state))
    assert 1 <= sum(kept) / state["model"].weight.nbytes < 1.2, "the weights, which are verified first, and no moments"
