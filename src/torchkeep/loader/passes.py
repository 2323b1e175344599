"""One pass over the user's loader, through whatever wraps its `DataLoader`."""

from collections.abc import Iterator, Mapping
from typing import Any

from torchkeep.errors import warn
from torchkeep.loader.feed import Feed, must_reread, order_of
from torchkeep.loader.prefetchers import StandIn, inner_loader, is_wrapped
from torchkeep.loader.sources import Snapshot, Sources, parts
from torchkeep.loader.tape import SamplerRecording, plain_replay
from torchkeep.loader.workers import Workers


class Pipeline:
    """The user's loader, and what outlasts a pass over it."""

    def __init__(self, source: Any) -> None:
        self.source = source
        self.loader = inner_loader(source)
        self.wrapped = self.loader is not None and is_wrapped(source, self.loader)
        self.sources = self.find_sources()
        self.reloaded = False
        """A state has been loaded, and no pass has begun since."""
        self._persistent: Workers | None = None
        self._saved_persistent: Mapping[str, Any] | None = None

    def find_sources(self) -> Sources:
        loader = self.source if self.loader is None else self.loader
        roots = {"order": self._order()} | {name: getattr(loader, name, None) for name in ("dataset", "collate_fn")}
        return Sources(roots, {"loader": loader} | ({} if loader is self.source else {"wrapper": self.source}))

    def epoch_takers(self) -> dict[str, Any]:
        wrapper = {"wrapper": self.source} if self.wrapped else {}
        return wrapper | dict(parts({"order": self._order()}))

    def _order(self) -> Any:
        source = self.source if self.loader is None else self.loader
        return order_of(source) if hasattr(source, "batch_sampler") and hasattr(source, "sampler") else None

    def feed(self, saved: Mapping[str, Any] | None, *, aside: bool) -> Feed:
        """A feed that has not begun. One `aside` leaves persistent workers to the pass that is using them."""
        loader = self.loader
        assert loader is not None
        keeps = loader.persistent_workers and loader.num_workers > 0 and not aside
        workers = self._persistent if keeps and saved is None else None
        if workers is None:
            known = saved or (self._saved_persistent if keeps else None)
            workers = Workers(loader) if known is None else Workers(loader, known["seed"], known["workers"])
        if keeps:
            self._persistent = workers
        reloaded, self.reloaded = self.reloaded, False
        return Feed(loader, workers, wrapped=self.wrapped, reloaded=reloaded)

    def persistent_state(self) -> Mapping[str, Any] | None:
        if self._persistent is None:
            return self._saved_persistent
        return {"seed": self._persistent.seed, "workers": self._persistent.states()}

    def reload(self, own: Snapshot, persistent: Mapping[str, Any] | None) -> None:
        self._persistent, self._saved_persistent, self.reloaded = None, persistent, True
        self.sources = self.find_sources()
        self.sources.restore(own)


class Pass:
    """Counts the batches that training has taken, which is fewer than a wrapper may have read."""

    def __init__(self, pipeline: Pipeline, epoch: int, *, aside: bool) -> None:
        self.epoch, self.position = epoch, 0
        self.taken = 0
        """Batches taken in this process."""
        self.looped = False
        """A loop is taking them."""
        self.tentative = True
        """It may yet turn out to be a preview."""
        self.previews_before = 0
        self.in_handler = False
        """It began inside an `except` block, so an exception says nothing of how it was left."""
        self.undo: tuple[Mapping[str, Any], Snapshot] | None = None
        """For the first pass after a resume: the loaded state, and the generators before the pass."""
        self._pipeline, self._aside = pipeline, aside
        self._batches: Iterator[Any] = iter(())
        self._feed: Feed | None = None
        self._tape: SamplerRecording | None = None
        self._stand_in: StandIn | None = None
        self._start: Snapshot = {}

    def begin(self) -> None:
        pipeline = self._pipeline
        if pipeline.loader is None:
            self._batches = self._tape = SamplerRecording(pipeline.source, pipeline.sources, indices=False)
            self._tape.open()
        elif pipeline.wrapped:
            self._start = pipeline.sources.snapshot()
            self._open_wrapper()
        else:
            self._batches = self._open_feed()

    def resume(self, saved: Mapping[str, Any], position: int) -> None:
        """Come to where `saved` was. The caller puts the generators back, and then calls `go_on`."""
        pipeline = self._pipeline
        self.position = position
        if "replay" in saved or (pipeline.loader is not None and must_reread(pipeline.loader)):
            _warn_of_rereading(position, known="replay" not in saved)
        if "replay" in saved:
            self._batches = self._tape = SamplerRecording(pipeline.source, pipeline.sources, indices=False)
            self._tape.replay(saved["replay"], position)
            return
        self._start = saved.get("start", {})
        self._batches = self._feed = pipeline.feed(saved["feed"], aside=False)
        self._feed.resume(saved["feed"], position)

    def go_on(self) -> None:
        # Many wrappers assume a first batch, so one is not started on an empty remainder.
        if self._pipeline.wrapped and self._feed is not None and not self._feed.spent:
            self._open_wrapper()

    def _open_feed(self) -> Feed:
        if self._feed is None:
            self._feed = self._pipeline.feed(None, aside=self._aside)
            self._feed.begin()
        return self._feed

    def _open_wrapper(self) -> None:
        assert self._pipeline.loader is not None
        self._stand_in = StandIn(self._pipeline.loader, self._open_feed)
        try:
            self._batches = iter(self._pipeline.source)
        except BaseException:
            self._withdraw()
            raise

    def take(self) -> Any:
        try:
            batch = next(self._batches)
        finally:
            self._withdraw()
        if self._feed is not None and not self._feed.consume():
            self._feed = None  # The wrapper's batches are not the loader's, so its place says nothing.
        self.position += 1
        self.taken += 1
        self.tentative = self.tentative and self.taken == 1
        return batch

    def state(self) -> dict[str, Any]:
        if self._tape is not None:
            return {"replay": self._tape.state()}
        if self._feed is None:
            return {"replay": plain_replay(self._start, self.position)}
        return {"feed": self._feed.state(), "start": self._start}

    def close(self) -> None:
        self._withdraw()
        self._batches, self._feed, self._tape = iter(()), None, None

    def _withdraw(self) -> None:
        if self._stand_in is not None:
            self._stand_in.withdraw()
            self._stand_in = None


def _warn_of_rereading(position: int, *, known: bool) -> None:
    if not position:
        return
    reason, advice = (
        ("The iterable dataset has no `state_dict`", "Give it `state_dict` and `load_state_dict` to resume at once.")
        if known
        else ("The loader's place cannot be set directly", "A single, unchanged DataLoader resumes at once.")
    )
    warn(
        f"{reason}, so its first {position} batches are replayed: read again and dropped. That costs as much as "
        f"reading them did, and is exact only if they come out the same. {advice}"
    )
