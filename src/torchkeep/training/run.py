"""An experiment's workspace: its checkpoints, configs and logs in one directory."""

import errno
import itertools
import logging
import os
import re
import secrets
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch.distributed as dist
import yaml

from torchkeep.catalog.identify import WORKSPACE_CHECKPOINTS
from torchkeep.catalog.listing import scan
from torchkeep.distributed.communicator import is_distributed
from torchkeep.errors import StorageError, UsageError, warn
from torchkeep.manifest.hashing import digest
from torchkeep.storage.atomic import written_whole
from torchkeep.storage.local_files import explain, explained
from torchkeep.storage.locate import PathLike, store_at
from torchkeep.training.checkpointer import Checkpointer
from torchkeep.training.provenance import as_plain

_ID_FILE = "run-id.txt"
_FULL_OR_READ_ONLY = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EPERM)


class Run:
    """A directory with `checkpoints/`, `configs/` and `logs/`. All ranks may create it at once, and open it again.

    If the disk is full or read-only, what cannot be written is a warning, so that a run can still be resumed from it.

    Args:
        directory: A local or mounted directory.
        config: A mapping, `Namespace`, dataclass or OmegaConf. It goes to `configs/config.yaml` and into checkpoints.

    Attributes:
        directory: The workspace, as an absolute path.
        checkpoints: Where `checkpointer` saves: `checkpoints/`, or the directory itself if the run is there already.
        log: Appends to `logs/rank<n>.log`, as torchkeep's own lines and warnings do. Rank 0 also prints each line;
            the other ranks print only warnings and errors.

    Example:
        >>> run = tk.Run("experiment", config={"lr": 0.1})
        >>> run.log.info("Starting")
        >>> sorted(path.name for path in run.directory.iterdir())
        ['checkpoints', 'configs', 'logs', 'run-id.txt']
    """

    def __init__(self, directory: PathLike, *, config: Any = None) -> None:
        if isinstance(directory, str) and re.match(r"[a-zA-Z][a-zA-Z0-9+]+://", directory):
            raise UsageError(
                f"{directory} is a URL, and a Run's workspace is local. "
                "Give a directory, and pass the URL to run.checkpointer() as mirror=."
            )
        self.directory = Path(store_at(directory).location())
        self.checkpoints = _folder_of_checkpoints(self.directory)
        self._config = config
        self._rank = _rank()
        self._log_file = self.directory / "logs" / f"rank{self._rank}.log"
        _route_logging(self._log_file, self._rank)
        self.log = _FILES.logger_for(self._log_file)
        self._create_folders_and_log()
        self._stored_id()
        self.save_config("config", config)

    @property
    def id(self) -> str:
        """A random name that is the same at every restart and on every rank, so that a tracker can continue one run.

        Example:
            >>> tk.Run("experiment").id == tk.Run("experiment").id
            True
            >>> tk.Run("experiment").id == tk.Run("another").id
            False
        """
        stored = self._stored_id()
        if stored:
            return stored
        warn(
            f"{self.directory / _ID_FILE} is empty or cannot be written, so the run's id is made from its path for "
            "now, and will change once that is mended."
        )
        return digest(os.fsencode(self.directory.resolve()))

    def _stored_id(self) -> str | None:
        """Read the id, after making one if there is none. Of ranks that make one at once, the first's stays."""
        path = self.directory / _ID_FILE
        with suppress(OSError):
            if not path.exists():
                _create(path, f"{secrets.token_hex(8)}\n")
            return path.read_text(encoding="utf-8", errors="replace").strip()
        return None

    def _create_folders_and_log(self) -> None:
        try:
            for folder in (self.checkpoints, self.directory / "configs", self._log_file.parent):
                with explained("create", folder):
                    folder.mkdir(parents=True, exist_ok=True)
            with explained("write", self._log_file):
                self._log_file.open("a").close()
        except StorageError as error:
            if error.errno not in _FULL_OR_READ_ONLY:  # a wrong path stays an error
                raise
            _FILES.unwritable.add(self._log_file)
            warn(f"{error} Until that is mended, the lines for {self._log_file} are lost.")

    def checkpointer(self, state: Mapping[str, Any], **options: Any) -> Checkpointer:
        """A `Checkpointer` on `checkpoints`, with this run's config. torchkeep's lines now go to this run's log.

        Example:
            >>> with tk.Run("experiment", config={"lr": 0.1}).checkpointer({"model": nn.Linear(2, 2)}) as ckpt:
            ...     ckpt.save(1)
            >>> tk.find("experiment").config
            {'lr': 0.1}
        """
        _route_logging(self._log_file, self._rank)
        return Checkpointer(self.checkpoints, state, **{"config": self._config, **options})

    def save_config(self, name: str, config: Any) -> None:
        r"""Write `configs/<name>.yaml`; if that holds another config, `<name>.2.yaml` and so on. Secrets are masked.

        A config that is there already is not written again. Only rank 0 writes, since configs often hold the rank.

        Example:
            >>> run = tk.Run("experiment")
            >>> run.save_config("model", {"width": 8})
            >>> (run.directory / "configs" / "model.yaml").read_text()
            'width: 8\n'
        """
        if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*", name):
            raise UsageError(f'A config takes a plain name, such as "model"; got {name!r:.80}.')
        plain = as_plain(config)
        if plain is None or self._rank != 0:
            return
        name = name.removesuffix(".yaml")
        text = yaml.safe_dump(plain, sort_keys=False, allow_unicode=True)
        try:
            for number in itertools.count(1):
                path = self.directory / "configs" / (f"{name}.yaml" if number == 1 else f"{name}.{number}.yaml")
                with explained("write", path):
                    if _create(path, text) or _holds(path, plain):
                        break
        except StorageError as error:
            if error.errno not in _FULL_OR_READ_ONLY:
                raise
            warn(f"{error} The run goes on without {path}.")
            return
        if number > 1:
            self.log.info("This start's config differs from %s.yaml, and is in %s", name, path)

    def __repr__(self) -> str:
        return f"Run({str(self.directory)!r})"


def _folder_of_checkpoints(workspace: Path) -> Path:
    """Return `checkpoints/`, unless the run lies in the workspace itself, as a plain `Checkpointer` leaves it."""
    usual = workspace / WORKSPACE_CHECKPOINTS
    in_workspace = scan(store_at(workspace))
    if not in_workspace.has_checkpoints and not in_workspace.leftovers:
        return usual
    in_usual = scan(store_at(usual))
    if in_usual.has_checkpoints and in_workspace.has_checkpoints:
        warn(
            f"Both {workspace} and {usual} hold checkpoints. This Run continues those in {usual}. "
            "Move the step folders that you do not want somewhere else."
        )
    if in_usual.has_checkpoints or (in_usual.leftovers and not in_workspace.has_checkpoints):
        return usual
    return workspace


def _rank() -> int:
    if is_distributed():
        return dist.get_rank()
    # RANK first: under SLURM, all the processes of one torchrun share a SLURM_PROCID.
    for name in ("RANK", "SLURM_PROCID"):
        text = os.environ.get(name)
        if text:
            if not text.isdecimal():
                raise UsageError(f"{name} is {text!r}, which is no rank. Correct it, or unset it.")
            return int(text)
    return 0


def _create(path: Path, text: str) -> bool:
    """Write the file, unless the name is taken."""
    try:
        with written_whole(path) as draft:
            draft.write_text(text, encoding="utf-8")
    except UsageError:
        return False
    return True


def _holds(path: Path, plain: Any) -> bool:
    # Compared as sorted text, where NaN equals itself and 1 is not True.
    try:
        return yaml.safe_dump(yaml.safe_load(path.read_bytes())) == yaml.safe_dump(plain)
    except (yaml.YAMLError, ValueError):
        return False


class _FileHandler(logging.Handler):
    """Appends a run's lines to its own file, and torchkeep's to that of the run in use.

    A file is open only while a line is written, so a Run has nothing to close.

    Attributes:
        in_use: The file for torchkeep's own lines.
        unwritable: The files that have lost lines. The user has been told once, and each new line is still tried.
    """

    def __init__(self) -> None:
        super().__init__()
        self.in_use = Path(os.devnull)
        self.unwritable: set[Path] = set()
        self._paths: dict[str, Path] = {}

    def logger_for(self, path: Path) -> logging.Logger:
        """The first run's logger is "torchkeep.run", and the next ones are "torchkeep.run2" and so on."""
        name = next((name for name, known in self._paths.items() if known == path), None)
        if name is None:
            name = f"torchkeep.run{len(self._paths) + 1}" if self._paths else "torchkeep.run"
            self._paths[name] = path
        logger = logging.getLogger(name)
        if logger.level == logging.NOTSET:
            logger.setLevel(logging.INFO)
        return logger

    def emit(self, record: logging.LogRecord) -> None:
        run_logger = ".".join(record.name.split(".")[:2])  # a child of a run's logger writes to the same file
        path = self._paths.get(run_logger, self.in_use)
        try:
            if path in self.unwritable:
                path.parent.mkdir(exist_ok=True)
            with path.open("a", encoding="utf-8", errors="backslashreplace") as file:
                file.write(self.format(record) + "\n")
        except FileNotFoundError:
            pass  # the workspace has been removed, and this handler outlives it
        except OSError as error:
            if path not in self.unwritable:
                self.unwritable.add(path)
                # Not `warn`: a filter may make that an error, which must not come out of a call that logs.
                notice = f"{explain('write', path, error)} Until that is mended, the lines for it are lost."
                logging.getLogger("torchkeep").warning("%s", notice)
        except Exception:
            self.handleError(record)


class _ConsoleHandler(logging.Handler):
    """Prints what no handler of the user's will. That is decided per line, since `basicConfig` may come later."""

    def emit(self, record: logging.LogRecord) -> None:
        logger: logging.Logger | None = logging.getLogger(record.name)
        while logger is not None:
            if any(_prints(handler) and record.levelno >= handler.level for handler in logger.handlers):
                return
            logger = logger.parent if logger.propagate else None
        try:
            sys.stderr.write(self.format(record) + "\n")
            sys.stderr.flush()
        except Exception:
            self.handleError(record)


def _prints(handler: logging.Handler) -> bool:
    terminals = (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
    # rich's handler has a console in place of a stream.
    return getattr(handler, "stream", handler) in terminals or hasattr(handler, "console")


# One of each per process, and a logger ignores a handler that it has: nothing can be doubled.
_FILES, _CONSOLE = _FileHandler(), _ConsoleHandler()


def _route_logging(path: Path, rank: int) -> None:
    """Send torchkeep's own lines and warnings to this file, and to the console."""
    prefix = f"[rank {rank}] " if rank else ""
    layout = logging.Formatter(f"%(asctime)s %(levelname)s {prefix}%(message)s")
    _FILES.in_use = path
    _CONSOLE.setLevel(logging.WARNING if rank else logging.NOTSET)
    library = logging.getLogger("torchkeep")
    for handler in (_FILES, _CONSOLE):
        handler.setFormatter(layout)
        library.addHandler(handler)
    if library.level == logging.NOTSET and not library.isEnabledFor(logging.INFO):
        library.setLevel(logging.INFO)
    # Otherwise the handler of `basicConfig` would print each line once per rank.
    library.propagate = rank == 0
    # The warnings module prints these itself.
    logging.getLogger("torchkeep.warnings").addHandler(_FILES)
