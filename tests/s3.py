"""An S3 server on loopback: SeaweedFS, which `make test` installs, or else moto's imitation."""

import json
import logging
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
import warnings
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import pytest

BUCKET = "checkpoints"
KEY, SECRET = "made-up-key-7f3a", "made-up-secret-91c4"


def free_ports(count):
    """From below the range of outgoing connections, none of which can then take one while the server is down."""
    ports = []
    with ExitStack() as held:
        while len(ports) < count:
            port = 12000 + secrets.randbelow(20000)
            try:
                held.enter_context(socket.create_server(("127.0.0.1", port)))
            except OSError:
                continue
            ports.append(port)
    return ports


class Server:
    """What it holds outlasts `stop`. Stopping or starting it twice does nothing."""

    def __init__(self, port):
        self.port = port
        self.options = {"key": KEY, "secret": SECRET, "endpoint_url": f"http://127.0.0.1:{port}"}
        self._running = None

    def url(self, name):
        return f"s3://{BUCKET}/{name}"

    def client(self):
        """For looking at the bucket without torchkeep."""
        import boto3
        from botocore.config import Config

        return boto3.client(
            "s3",
            endpoint_url=self.options["endpoint_url"],
            aws_access_key_id=KEY,
            aws_secret_access_key=SECRET,
            region_name="us-east-1",
            config=Config(retries={"total_max_attempts": 1}, read_timeout=30),
        )

    def start(self):
        from botocore.exceptions import BotoCoreError, ClientError

        if self._running:
            return
        self._running = self._launch()
        client, deadline = self.client(), time.monotonic() + 90
        while True:
            try:
                if BUCKET not in [bucket["Name"] for bucket in client.list_buckets()["Buckets"]]:
                    client.create_bucket(Bucket=BUCKET)
                for _ in range(2):  # SeaweedFS lets the first write through, and then pauses
                    client.put_object(Bucket=BUCKET, Key="ready", Body=b"ready" * 1000)
                client.get_object(Bucket=BUCKET, Key="ready")["Body"].read()
                return
            except (BotoCoreError, ClientError):
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.1)

    def stop(self):
        if self._running:
            self._end(self._running)
            self._running = None

    def close(self):
        self.stop()


class SeaweedFS(Server):
    """`stop` kills the process that speaks S3. The one that holds the disk stays, as it takes 15 s to warm up."""

    name, real = "SeaweedFS", True

    def __init__(self, program, directory):
        parts = [f"{part}.port{kind}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")]
        port, grpc, *others = free_ports(2 + len(parts))
        super().__init__(port)
        ports = dict(zip(parts, others, strict=True))
        self._program, self._directory = program, directory
        users = [
            {"name": key, "credentials": [{"accessKey": key, "secretKey": SECRET}], "actions": actions}
            for key, actions in ((KEY, ["Admin"]), ("reader", ["Read", "List"]))
        ]
        (directory / "users.json").write_text(json.dumps({"identities": users}))
        self._settings = {
            "ip.bind": "127.0.0.1",
            "port": port,
            "port.grpc": grpc,
            "port.iceberg": 0,
            "localSocket": "s3.sock",
            "config": "users.json",
            "filer": f"127.0.0.1:{ports['filer.port']}.{ports['filer.port.grpc']}",
        }
        # It takes no option for where these go.
        self._sockets = [Path(f"/tmp/seaweedfs-{part.split('.')[0]}-grpc-{port}.sock") for part, port in ports.items()]
        settings = {
            "dir": ".",
            "ip": "127.0.0.1",
            "master.peers": "none",
            "master.telemetry": "false",
            "master.electionTimeout": "200ms",
            "master.heartbeatInterval": "50ms",
            "volume.max": 32,
            "filer": "true",
            "filer.localSocket": "filer.sock",
        }
        self._disk = self._weed("server", ports | settings)

    def close(self):
        super().close()
        self._end(self._disk)
        for socket_file in self._sockets:
            socket_file.unlink(missing_ok=True)

    def _launch(self):
        return self._weed("s3", self._settings)

    def _end(self, process):
        process.kill()
        process.wait()

    def _weed(self, part, settings):
        command = [self._program, "-logtostderr", part, *(f"-{name}={value}" for name, value in settings.items())]
        with open(self._directory / f"{part}.log", "ab") as log:
            return subprocess.Popen(command, cwd=self._directory, stdout=log, stderr=log)


class Moto(Server):
    """It runs in this process, and takes any key."""

    name, real = "moto", False

    def __init__(self):
        super().__init__(*free_ports(1))

    def _launch(self):
        from moto.server import ThreadedMotoServer

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        server = ThreadedMotoServer("127.0.0.1", self.port, verbose=False)
        server.start()
        return server

    def _end(self, server):
        server.stop()


@contextmanager
def _warming_up(directory):
    """A server that is yet to be started.

    TORCHKEEP_TEST_S3=moto chooses the imitation even where SeaweedFS is installed.
    """
    program = shutil.which("weed", path=Path(sys.prefix, "s3", "bin")) or shutil.which("weed")
    real = program and os.environ.get("TORCHKEEP_TEST_S3") != "moto"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        with closing(SeaweedFS(program, directory) if real else Moto()) as server:
            yield server


@contextmanager
def serving(directory):
    with _warming_up(directory) as server:
        server.start()
        yield server


@pytest.fixture(scope="session", autouse=True)
def _warm_up_early(request):
    """Let the first tests run during the 15 s in which a new SeaweedFS takes no writes."""
    if any("s3" in test.fixturenames for test in request.session.items):
        request.getfixturevalue("_unstarted_s3")


@pytest.fixture(scope="session")
def _unstarted_s3(tmp_path_factory):
    directory = tmp_path_factory.mktemp("s3")
    with _warming_up(directory) as server:
        yield server
    shutil.rmtree(directory)


@pytest.fixture(scope="session")
def s3(_unstarted_s3):
    """A test that stops it must start it again."""
    server = _unstarted_s3
    server.start()
    if not server.real:
        warnings.warn(
            "The S3 tests ran against moto's imitation. With micromamba, `make test` installs a real server.",
            stacklevel=1,
        )
    return server
