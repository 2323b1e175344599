"""Run the examples of a page of the manual as a reader would, and compare what they print with what the page shows.

`transcripts` does this in a real shell, which costs seconds for each command. Here the libraries are imported once for
a page, and each command is a fork. The blocks run in order, in one folder, with nothing supplied from outside:

- A block whose first line names a file, as `# train.py` does, is written to that file.
- In a `console` block, each `$ python`, `$ torchrun` or `$ torchkeep` line runs in a process of its own, and `$ rm -r`
  removes a folder. The lines below a command are its output.
- Any other `python` block is executed, after the page's earlier ones. If the next block is `text`, that is its output.
- Other blocks are not run. Use `sh` for such a command, and `py` for a fragment of Python.

Output includes torchkeep's warnings and errors. In a page, `...` stands for any text. Line breaks, decimals, times,
sizes and random names are not compared. `python -m tests.page_examples docs/guide.md` renews the output in a page.
"""

import ast
import io
import os
import re
import runpy
import shlex
import shutil
import socket
import sys
import tempfile
import textwrap
import types
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple

import torchkeep as tk
from tests import processes
from tests.ranks import LOOPBACK
from tests.transcripts import FENCE

FILE_NAME = re.compile(r"# ([\w-]+\.(?:py|yaml))\n")
COMMAND = re.compile(r"^\$ (?P<command>.*)\n(?P<output>(?:(?!\$ ).*\n)*)", re.MULTILINE)
VARYING = re.compile(
    r"(?<=step-\d{8}-)\w+"  # random names; first, since one that is all digits could pass for a size
    r"|\b\d+(\.\d+)?\s(s|min|B|kB|MB)\b"  # ages and sizes
    r"|\d{4}-\d\d-\d\d \d\d:\d\d(:[\d,]+)?"  # times
    r"|\d+\.\d+(e-?\d+)?"  # decimals, whose last digits depend on the processor
    r"|[\u2580-\u259f\u2800-\u28ff]"  # bars and curves
)
WIDTH = 116


class Output(NamedTuple):
    """What an example has printed, and the part of the page's text that shows it."""

    printed: str
    start: int
    end: int


def run_examples(page, directory):
    text = page.read_text(encoding="utf-8")
    for printed, start, end in outputs_of(page, directory):
        line = text.count("\n", 0, start) + 1
        assert shows(text[start:end], printed), f"{page}:{line} does not show what its example prints:\n{printed}"


def shows(shown, printed):
    def steady(text):
        return "".join(VARYING.sub("", text).split())

    pattern = ".*".join(re.escape(steady(part)) for part in shown.split("..."))
    return re.fullmatch(pattern, steady(printed)) is not None


def outputs_of(page, directory) -> Iterator[Output]:
    """Run the page. This takes over the process, so call it in a new one."""
    os.chdir(directory)
    os.environ["HF_HUB_OFFLINE"] = "1"
    processes.fork_from_here()
    # A real `__main__`, as in a script: dataclasses and enums are looked up through their module.
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    text = page.read_text(encoding="utf-8")
    blocks = list(FENCE.finditer(text))
    for block, following in zip(blocks, [*blocks[1:], None], strict=False):
        code, start = textwrap.dedent(block["code"]), block.start("code")
        if name := FILE_NAME.match(code):
            Path(name[1]).write_text(code, encoding="utf-8")
        elif block["language"] == "console":
            for line in COMMAND.finditer(block["code"]):
                yield Output(_run_command(line["command"]), start + line.start("output"), start + line.end("output"))
        elif block["language"] == "python":
            padded = "\n" * text.count("\n", 0, start) + code  # so that a traceback gives the line in the page
            _import_for(code)
            with _captured() as output:
                exec(compile(padded, str(page), "exec"), vars(main))
            if following is not None and following["language"] == "text":
                yield Output(_read(output), *following.span("code"))
            else:
                assert not _read(output), f"{page} does not show what this prints:\n{code}\n{_read(output)}"


def _run_command(command):
    """Return what a command prints; for torchrun, what its ranks print, one after the other."""
    program, *arguments = shlex.split(command, comments=True)
    if program == "rm":
        shutil.rmtree(arguments[-1])
        return ""
    if program == "torchkeep":
        _import_for("import torchkeep.cli.app")
        return processes.in_new_process(_run_program, ["torchkeep", *arguments], {})
    environments = [{}]
    if program == "torchrun":
        count, *arguments = arguments[arguments.index("--nproc-per-node") + 1 :]
        environments = _environments_of_ranks(int(count))
    else:
        assert program == "python", f"A console block cannot run {program}. Use an sh block."
    _import_for(Path(arguments[0]).read_text(encoding="utf-8"))
    children = [processes.Child(_run_program, arguments, environment) for environment in environments]
    return "".join(child.result() for child in children)


def _environments_of_ranks(count):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": LOOPBACK}
    shared |= {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
    return [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)]


def _import_for(code):
    """Import a script's libraries here, once, and not in each process that runs it."""
    imports = [node for node in ast.parse(code).body if isinstance(node, ast.Import | ast.ImportFrom)]
    exec(compile(ast.Module(imports, []), "imports", "exec"), {})


def _run_program(arguments, environment):
    sys.argv = arguments
    os.environ.update(environment)
    with _captured() as output, redirect_stderr(output):
        try:
            if arguments[0] == "torchkeep":
                runpy.run_module("torchkeep", run_name="__main__")
            else:
                runpy.run_path(arguments[0], run_name="__main__")
        except SystemExit as stop:
            assert stop.code in (None, 0, 1), output.getvalue()  # 1 is for a difference or damage found
    return _read(output)


@contextmanager
def _captured():
    """Collect what is printed, with torchkeep's warnings and errors in the short form that the pages show."""
    output = io.StringIO()

    def show(problem, *_):
        print(f"{type(problem).__name__}: {problem}", file=output)

    with warnings.catch_warnings(), redirect_stdout(output):
        warnings.simplefilter("ignore")
        warnings.simplefilter("default", tk.TorchkeepWarning)
        warnings.showwarning = show
        try:
            yield output
        except tk.TorchkeepError as error:
            show(error)


def _read(output):
    return output.getvalue().replace(os.getcwd() + os.sep, "")


def renew(page):
    """Write what each example prints into the page, wherever that shows something else."""
    text = page.read_text(encoding="utf-8")
    with tempfile.TemporaryDirectory() as directory:
        outputs = list(outputs_of(page, directory))
    for printed, start, end in reversed(outputs):
        if not shows(text[start:end], printed):
            lines = [textwrap.fill(line, WIDTH, break_on_hyphens=False) for line in printed.splitlines()]
            text = text[:start] + "".join(f"{line}\n" for line in lines) + text[end:]
    page.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    from tests import page_examples  # a page replaces `__main__`, so the new process must find this by its name

    for argument in sys.argv[1:]:
        processes.in_new_process(page_examples.renew, Path(argument).resolve())
