"""Run train.py twice, killing the second run in the middle of a write, and compare the final weights.

Any arguments go to train.py. Exits with status 1 unless the weights are equal bit for bit.
"""

import hashlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import torchkeep as tk

TRAIN = Path(__file__).with_name("train.py")


class Training:
    """train.py and its loader workers, in a process group of their own, with their output shown and kept."""

    def __init__(self, directory, arguments):
        print(f"   $ python demo/train.py {' '.join([directory.name, *arguments])}")
        self.process = subprocess.Popen(
            [sys.executable, "-u", TRAIN, directory.name, *arguments],
            cwd=directory.parent,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        self.output = ""
        self._echo = threading.Thread(target=self._show)
        self._echo.start()

    def _show(self):
        with self.process.stdout as lines:
            for line in lines:
                self.output += line
                print(f"   {line}", end="")

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()

    def kill(self):
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self._echo.join()

    def finish(self):
        if self.process.wait():
            sys.exit(f"train.py failed with status {self.process.returncode}.")


def step_of(checkpoint):
    return int(checkpoint.name.split("-")[1])


def half_written(run, after):
    """Return a directory that has data and no manifest, is past step `after`, and follows a whole checkpoint."""
    try:
        directories = list(run.glob("step-*"))
        whole = [step_of(path) for path in directories if (path / "manifest.json").exists()]
        # An old checkpoint also lacks its manifest while it is being deleted, so only a newer step counts.
        newer = [path for path in directories if whole and step_of(path) > max(after, *whole)]
        return next((path for path in newer if any(file.stat().st_size for file in path.glob("*.safetensors"))), None)
    except FileNotFoundError:
        return None


def kill_during_a_write(run, arguments, after):
    """Train until a write is under way, kill the run, and return the directory that it left unfinished."""
    while True:
        with Training(run, arguments) as training:
            while not half_written(run, after):
                if training.process.poll() is not None:
                    training.finish()
                    sys.exit("The run ended before a write could be caught. Try more --epochs or a smaller --every.")
                time.sleep(0.001)
            training.kill()
        # Only what is on disk now that the process is dead proves where the kill landed.
        if torn := half_written(run, after):
            return torn
        print("   SIGKILL came just after the write finished. Trying again at the next save.")


def describe(run):
    for path in sorted(run.glob("step-*")):
        names = sorted(file.name for file in path.iterdir())
        verdict = "whole" if "manifest.json" in names else f"no manifest.json, only {', '.join(names)}"
        print(f"     {path.name}  {verdict}")


def weights_digest(run):
    digest = hashlib.sha256()
    for name, tensor in sorted(tk.read(tk.find(run).path)["model"].items()):
        digest.update(name.encode() + tensor.numpy().tobytes())
    return digest.hexdigest()


def compare(unbroken, killed):
    """Print the verdict on two finished runs, and return the exit status."""
    expected, actual = weights_digest(unbroken), weights_digest(killed)
    print(f"   unbroken  sha256 {expected}\n   killed    sha256 {actual}\n")
    print("The weights are identical, bit for bit." if actual == expected else "The weights DIFFER.")
    return int(actual != expected)


def main(arguments):
    with tempfile.TemporaryDirectory(prefix="torchkeep-demo-") as scratch:
        unbroken, killed = Path(scratch, "unbroken"), Path(scratch, "killed")

        print("1. Train a small transformer without a break.")
        with Training(unbroken, arguments) as training:
            training.finish()

        print("\n2. Train it again, and SIGKILL it in the middle of writing a checkpoint.")
        torn = kill_during_a_write(killed, arguments, after=tk.find(unbroken).step // 3)
        print(f"   Killed while writing step {step_of(torn)}. On disk:")
        describe(killed)
        newest = tk.find(killed).step

        print("\n3. Run the same command again.")
        with Training(killed, arguments) as training:
            training.finish()
        # A run that started over would reach the same weights, and prove nothing.
        if not re.search(rf"^starting from step {newest} ", training.output, re.MULTILINE):
            sys.exit(f"The run did not resume from step {newest}.")

        print("\n4. Compare the final weights.")
        return compare(unbroken, killed)


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    # Training is out of the terminal's reach, so leave through the `with` blocks that end it.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    sys.exit(main(sys.argv[1:]))
