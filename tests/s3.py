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
from contextlib import ExitStack, contextmanager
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
            config=Config(retries={"total_max_attempts": 1}, read_timeout=10),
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


class SeaweedFS(Server):
    name, real = "SeaweedFS", True

    def __init__(self, program, directory):
        parts = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
        ports = dict(zip(parts, free_ports(len(parts)), strict=True))
        super().__init__(ports["s3.port"])
        user = {"name": "tests", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
        reader = {"name": "reader", "credentials": [{"accessKey": "reader", "secretKey": SECRET}]}
        (directory / "users.json").write_text(
            json.dumps({"identities": [user, reader | {"actions": ["Read", "List"]}]})
        )
        settings = ports | {
            "dir": ".",
            "ip": "127.0.0.1",
            "master.dir": "master",
            "master.peers": "none",
            "master.telemetry": "false",
            "master.electionTimeout": "200ms",
            "master.heartbeatInterval": "50ms",
            "volume.max": 16,
            "filer.localSocket": "filer.sock",
            "s3.localSocket": "s3.sock",
            "s3.config": "users.json",
            "s3.port.iceberg": 0,
        }
        self._command = [program, "server", "-s3", *(f"-{name}={value}" for name, value in settings.items())]
        self._directory = directory
        self._sockets = [  # it takes no option for where these go
            Path(f"/tmp/seaweedfs-{part.partition('.')[0]}-grpc-{port}.sock") for part, port in ports.items()
        ]

    def _launch(self):
        # A master that finds its notes of an earlier life refuses writes for 15 s. It needs none of them.
        shutil.rmtree(self._directory / "master", ignore_errors=True)
        (self._directory / "master").mkdir()
        with open(self._directory / "server.log", "ab") as log:
            places = {"TMPDIR": str(self._directory)}
            return subprocess.Popen(self._command, cwd=self._directory, env=os.environ | places, stdout=log, stderr=log)

    def _end(self, process):
        process.kill()
        process.wait()
        for socket_file in self._sockets:
            socket_file.unlink(missing_ok=True)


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
def serving(directory):
    """TORCHKEEP_TEST_S3=moto chooses the imitation even where SeaweedFS is installed."""
    program = shutil.which("weed", path=Path(sys.prefix, "s3", "bin")) or shutil.which("weed")
    real = program and os.environ.get("TORCHKEEP_TEST_S3") != "moto"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        server = SeaweedFS(program, directory) if real else Moto()
        try:
            server.start()
            yield server
        finally:
            server.stop()


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    """A test that stops it must start it again."""
    directory = tmp_path_factory.mktemp("s3")
    with serving(directory) as server:
        if not server.real:
            warnings.warn(
                "The S3 tests ran against moto's imitation. With micromamba, `make test` installs a real server.",
                stacklevel=1,
            )
        yield server
    shutil.rmtree(directory)
