"""Draw docs/command.svg from what the command prints for a real run."""

import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from rich.console import Console
from rich.text import Text

ROOT = Path(__file__).resolve().parent.parent
COMMANDS = [
    "ls run --plot accuracy",
    "convert run@best best.safetensors --dtype bfloat16",
    "inspect best.safetensors --stats",
]


def main():
    console = Console(record=True, width=100, force_terminal=True)
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, ROOT / "examples/last_and_best.py", "run"], cwd=folder, check=True)
        for command in COMMANDS:
            words = [sys.executable, "-m", "torchkeep", *shlex.split(command)]
            coloured = {**os.environ, "FORCE_COLOR": "1", "TERM": "xterm"}
            done = subprocess.run(words, cwd=folder, env=coloured, stdout=subprocess.PIPE, text=True)
            console.print(Text(f"$ torchkeep {command}", "bold yellow"))
            console.print(Text.from_ansi(done.stdout.replace(os.path.realpath(folder) + os.sep, "")))
    # A README may not load fonts from elsewhere.
    picture = re.sub(r"@font-face \{.*?\}", "", console.export_svg(title="torchkeep"), flags=re.DOTALL)
    (ROOT / "docs/command.svg").write_text(picture, encoding="utf-8")


if __name__ == "__main__":
    main()
