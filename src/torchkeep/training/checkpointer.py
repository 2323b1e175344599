"""`Checkpointer`, the face that a training loop sees. It checks its arguments and leaves the work to a `Session`."""

from collections.abc import Iterable, Mapping
from datetime import timedelta
from types import TracebackType
from typing import TYPE_CHECKING, Any

from torchkeep.catalog.listing import Source
from torchkeep.catalog.retention import Rule, check_mode
from torchkeep.distributed.communicator import TIMEOUT
from torchkeep.manifest.manifest import Extreme
from torchkeep.storage.locate import PathLike
from torchkeep.training.resuming import Initial, Resumed
from torchkeep.training.session import Session
from torchkeep.training.settings import checked_settings
from torchkeep.training.signals import DEFAULT_SIGNALS, Signals
from torchkeep.training.writer import Timing

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class Checkpointer:
    """Saves and resumes one run. Use it as a context manager, or call `close`.

    Args:
        directory: Where the run's checkpoints are.
        state: Names for the things to save, which `resume` restores in place. The mapping is consulted at each call.
            The global random generators are always saved too, as the entry "rng".
        keep: Retention rules. A checkpoint stays if any of them wants it. `None` keeps all.
        every: The number of steps, or the time, between the saves of `maybe_save`.
        background: Whether `save` copies the state and writes behind training. Otherwise, and whenever memory is too
            short for the copy, it writes from the live tensors and returns when they are safely stored.
        overlap: Whether parameters and optimizer state are copied behind the next forward and backward pass, and the
            next optimizer step waits for that. It has not been run on a real GPU.
        spare: A second directory, for the saves that `directory` cannot take.
        mirror: A place, such as a bucket, to which checkpoints are uploaded behind training.
        mirror_every: The number of steps, or the time, between uploads. The job's last checkpoint is always uploaded.
        replicas: Lets `directory` be a disk of each machine's own. That many other machines get a copy of each file.
        storage_options: For fsspec, wherever a place is a URL.
        config: A mapping, `Namespace`, dataclass or OmegaConf to store with each checkpoint.
        collective: Whether all ranks make each call together. `False` is for a script that saves on one rank alone.
        group: The ranks that share the run, if not all.
        timeout: How long a rank waits for the others, and `close` for the mirror.
        signals: For each signal, whether it asks `maybe_save` to "save", or to save and "stop". `None` for none.

    Example:
        >>> model = nn.Linear(2, 1)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> with tk.Checkpointer("run", {"model": model, "optimizer": optimizer}, every=5) as ckpt:
        ...     for step in range(ckpt.resume().step + 1, 11):
        ...         model(torch.randn(8, 2)).square().mean().backward()
        ...         optimizer.step()
        ...         optimizer.zero_grad()
        ...         saved = ckpt.maybe_save(step)
        >>> [checkpoint.step for checkpoint in tk.checkpoints("run")]
        [5, 10]
    """

    def __init__(
        self,
        directory: PathLike,
        state: Mapping[str, Any],
        *,
        keep: Rule | Iterable[Rule] | None = None,
        every: int | timedelta | None = None,
        background: bool = True,
        overlap: bool = False,
        spare: PathLike | None = None,
        mirror: PathLike | None = None,
        mirror_every: int | timedelta | None = None,
        replicas: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
        config: object = None,
        collective: bool = True,
        group: "ProcessGroup | None" = None,
        timeout: timedelta | float = TIMEOUT,
        signals: Signals = DEFAULT_SIGNALS,
    ) -> None:
        settings = checked_settings(
            directory,
            keep=keep,
            every=every,
            background=background,
            overlap=overlap,
            spare=spare,
            mirror=mirror,
            mirror_every=mirror_every,
            replicas=replicas,
            storage_options=storage_options,
            config=config,
            collective=collective,
            group=group,
            timeout=timeout,
            signals=signals,
        )
        self._session = Session(settings, state)

    def resume(
        self,
        source: Source | None = None,
        *,
        initial: Initial | None = None,
        without: Iterable[str] = (),
        parts: Mapping[str, str] | None = None,
        strict: bool = True,
        step: int | None = None,
        epoch: int | None = None,
    ) -> Resumed:
        """Restore the newest good checkpoint; if the run has none, `initial`; otherwise start afresh.

        Args:
            source: "last", "best", a step or a path. It must exist, and the run rewinds to it every time.
            initial: A checkpoint to start from while the run has none of its own, or a mapping from entries to the
                checkpoints that they start from. With it, `without`, `parts`, `step` and `epoch` apply to that start
                alone.
            without: Entries to leave alone.
            parts: For an entry, the name that it has in the file.
            strict: Whether anything that does not fit is an error. Otherwise what fits is restored, with a warning.
            step: The steps that are completed, in place of those found in `initial` or in another tool's `source`.
            epoch: The same for the epochs that are completed.

        Example:
            >>> for start in ("first", "second"):
            ...     with tk.Checkpointer("run", {"model": nn.Linear(2, 2)}) as ckpt:
            ...         print(start, ckpt.resume().step)
            ...         ckpt.save(100)
            first 0
            second 100
        """
        return self._session.resume(
            source, initial=initial, without=without, parts=parts, strict=strict, step=step, epoch=epoch
        )

    def save(self, step: int, *, epoch: int | None = None, metrics: Mapping[str, Any] | None = None) -> None:
        """Save now. It returns once the state is copied, and the write goes on behind training.

        A second save at a step replaces the first.

        Example:
            >>> with tk.Checkpointer("run", {"model": nn.Linear(2, 2)}) as ckpt:
            ...     ckpt.save(100, epoch=1, metrics={"val_loss": 0.3})
            >>> tk.find("run").metrics
            {'val_loss': 0.3}
        """
        self._session.save(step, epoch, metrics)

    def maybe_save(self, step: int, *, epoch: int | None = None, metrics: Mapping[str, Any] | None = None) -> bool:
        """Save if `every` is due, a `Best` rule would keep it, or a signal asks, and say whether it did.

        After a signal to stop, it raises `Preempted` once the checkpoint is safely stored.

        Example:
            >>> with tk.Checkpointer("run", {"model": nn.Linear(2, 2)}, every=2) as ckpt:
            ...     [ckpt.maybe_save(step) for step in (1, 2, 3, 4)]
            [False, True, False, True]
        """
        return self._session.maybe_save(step, epoch, metrics)

    def best(self, metric: str, *, mode: str) -> Extreme | None:
        """The best `value` ever reported for a metric, with its `step` and `epoch`; `None` if there is none.

        Example:
            >>> with tk.Checkpointer("run", {"model": nn.Linear(2, 2)}) as ckpt:
            ...     ckpt.save(1, metrics={"accuracy": 0.8})
            ...     ckpt.save(2, metrics={"accuracy": 0.7})
            ...     best = ckpt.best("accuracy", mode="max")
            >>> best.value, best.step
            (0.8, 1)
        """
        check_mode(mode)
        return self._session.best(metric, mode)

    @property
    def timings(self) -> list[Timing]:
        """For each of this process's last thousand saves: `step`, seconds `blocked` and until `durable`, and `size`.

        Example:
            >>> with tk.Checkpointer("run", {"model": nn.Linear(2, 2)}) as ckpt:
            ...     ckpt.save(1)
            >>> [timing.step for timing in ckpt.timings]
            [1]
        """
        return list(self._session.timings)

    def wait(self) -> None:
        """Return when everything saved would survive a power cut. Raises what the write in the background hit.

        Example:
            >>> with tk.Checkpointer("run", {"model": nn.Linear(2, 2)}) as ckpt:
            ...     ckpt.save(1)
            ...     ckpt.wait()
            ...     tk.find("run").step
            1
        """
        self._session.wait()

    def close(self) -> None:
        """`wait`, also for the mirror; then restore the signal handlers and free the copy. Nothing more is saved.

        Example:
            >>> ckpt = tk.Checkpointer("run", {"model": nn.Linear(2, 2)})
            >>> ckpt.save(1)
            >>> ckpt.close()
        """
        self._session.close()

    def __enter__(self) -> "Checkpointer":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._session.__exit__(kind, error, trace)
