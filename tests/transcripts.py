"""Follow a page as its reader would: save its scripts in an empty folder, type its commands, and compare the output.

A Python block that starts with a comment such as `# train.py` is a file. In a `console` block, a line that starts with
`$ ` is a command, and the lines below it are what it prints. This needs only the standard library, so it also tries an
installation that has nothing but torchkeep:

    clean-env/bin/python tests/transcripts.py README.md
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

FENCE = re.compile(r"^(?P<indent> *)```(?P<language>\w*)[^\n]*\n(?P<code>.*?)^ *```", re.MULTILINE | re.DOTALL)
FILE_NAME = re.compile(r"# (\w+\.py)\n")


def follow(page, directory):
    """Return the number of commands that ran."""
    count = 0
    for block in FENCE.finditer(page.read_text(encoding="utf-8")):
        if block["language"] == "python":
            name = FILE_NAME.match(block["code"])
            assert name, f"{page}: a script must start with its file's name, as in `# train.py`"
            (directory / name[1]).write_text(block["code"], encoding="utf-8")
        elif block["language"] == "console":
            for exchange in re.split(r"(?m)^\$ ", block["code"])[1:]:
                command, _, shown = exchange.partition("\n")
                printed = output_of(command, directory)
                assert agrees(shown, printed), f"$ {command}\n{page} shows:\n{shown}\nbut it printed:\n{printed}"
                count += 1
    return count


def output_of(command, directory):
    """Errors and warnings are part of it. The status is not, since a page may show a crash."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = {**os.environ, "PATH": path, "COLUMNS": "120", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        command, shell=True, cwd=directory, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    return done.stdout.decode()


def agrees(shown, printed):
    """Whether the two are the same but for spacing and numbers. In `shown`, `...` stands for any text."""
    pattern = ".*".join(re.escape(_without_what_varies(part)) for part in shown.split("..."))
    return re.fullmatch(pattern, _without_what_varies(printed)) is not None


def _without_what_varies(text):
    """Losses and ages differ between machines. A step of 0 is kept apart, so that a fresh start is not a resume."""
    text = re.sub(r"(?<!step )\d[\d.,]*|(?<=step )[1-9][\d.,]*", "#", text)
    return re.sub(r"\s+", "", text)


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as scratch:
            print(f"{argument}: all {follow(Path(argument), Path(scratch))} commands print what the page shows")
