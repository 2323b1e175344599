"""A whole Lightning trainer from a config: named defaults, amended by the user's YAML."""

import logging
import tempfile
from collections.abc import Iterable
from types import ModuleType
from typing import Any

from torchkeep.checkpoint.reading import load_weights
from torchkeep.errors import UsageError, warn
from torchkeep.lightning.callback import KeepCheckpoint
from torchkeep.lightning.images import ImageLogger
from torchkeep.lightning.packages import INSTALLED, Callback, package_of
from torchkeep.lightning.statistics import DeviceStats
from torchkeep.lightning.targets import Target, blamed_on, read_config, section
from torchkeep.lightning.translating import checkpoint_options, series_rule
from torchkeep.storage.local_files import explain
from torchkeep.storage.locate import PathLike
from torchkeep.training.run import Run

log = logging.getLogger("torchkeep")

_MAIN_SAVER, _SERIES_SAVER = "model_checkpoint", "metrics_over_trainsteps_checkpoint"
_NOT_ARGUMENTS = ("pretrained_checkpoint", "base_learning_rate", "scale_lr")
_SECTIONS = ("trainer", "callbacks", "logger", "strategy", "precision")
_BYTES_TO_TRY = 4096


def build_trainer(
    config: Any, run: Run | PathLike, *, overrides: Iterable[str] = (), package: ModuleType | None = None
) -> Any:
    """The `Trainer` of a config's `lightning` section. A fit that resumes nothing loads `pretrained_checkpoint`.

    Args:
        config: The path of a YAML file, a mapping or an OmegaConf. It runs the code that it names.
        run: The workspace, or its directory.
        overrides: As on a command line: `["lightning.trainer.max_epochs=3"]`.
        package: `lightning.pytorch` or `pytorch_lightning`. By default, that of the config's model.

    Example:
        >>> config = {"lightning": {"trainer": {"max_epochs": 3}, "logger": "csv"}}
        >>> build_trainer(config, "experiment", overrides=["lightning.trainer.max_epochs=5"]).max_epochs
        5
    """
    config = read_config(config, overrides)
    model, settings = _model_target(config), section(config.get("lightning"), "lightning")
    if package is None:
        package = INSTALLED[0] if model.path is None else package_of(model.locate())
    if package not in INSTALLED:
        raise UsageError(f"package= takes the module lightning.pytorch or pytorch_lightning, not {package!r:.60}.")
    unknown = [str(key) for key in settings if key not in _SECTIONS]
    if unknown:
        warn(f"lightning.{', '.join(unknown)} in the config is ignored. That section takes {', '.join(_SECTIONS)}.")
    if not isinstance(run, Run):
        run = Run(run)

    options = _trainer_options(settings, run, package)
    named = section(settings.get("callbacks"), "lightning.callbacks")
    saver = None
    if options.get("enable_checkpointing", True):
        saver = _saver(named, model.params.get("monitor"), config, run, package)
    options["enable_checkpointing"] = saver is not None
    pretrained = section(config.get("model"), "model").get("pretrained_checkpoint", config.get("pretrained_checkpoint"))
    options["callbacks"] = [
        _StartOfFit(run, pretrained),
        *_callbacks(named, run, package, has_logger=bool(options["logger"])),
        *(options.get("callbacks") or ()),
    ]
    if saver is not None:
        options["callbacks"].append(saver)
    with blamed_on("lightning.trainer"):
        trainer = package.Trainer(**options)
    for name, part in [("config", config), ("model", config.get("model")), ("lightning", settings)]:
        run.save_config(name, part)
    return trainer


def fit(config: Any, run: Run | PathLike, *, overrides: Iterable[str] = ()) -> Any:
    """Build a config's trainer, `model` and `data`, start or resume the run, and return the trainer.

    Example:
        >>> config = {
        ...     "model": {"target": "lightning.pytorch.demos.boring_classes.BoringModel"},
        ...     "lightning": {"trainer": {"max_steps": 4, "enable_progress_bar": False, "enable_model_summary": False}},
        ... }
        >>> trainer = fit(config, "experiment")
        >>> tk.find("experiment").step
        4
    """
    config = read_config(config, overrides)
    target = _model_target(config)
    package = package_of(target.locate())
    trainer = build_trainer(config, run, package=package)
    if config.get("seed") is not None:
        with blamed_on("seed"):
            package.seed_everything(config["seed"], verbose=False)
    model, extras = target.build(package), config["model"]
    data = None if config.get("data") is None else Target.at("data", config["data"])
    rate = extras.get("base_learning_rate")
    if rate is not None:
        if extras.get("scale_lr"):
            if data is None or "batch_size" not in data.params:
                raise UsageError("model.scale_lr in the config needs a batch_size among the arguments of data.")
            rate *= trainer.num_nodes * trainer.num_devices * data.params["batch_size"]
        model.learning_rate = rate
    loaders = None if data is None else data.build(package)
    saver = trainer.checkpoint_callback
    trainer.fit(model, loaders, ckpt_path=saver.resume_path() if isinstance(saver, KeepCheckpoint) else None)
    return trainer


def _model_target(config: dict[str, Any]) -> Target:
    model = section(config.get("model"), "model")
    return Target.at("model", {key: value for key, value in model.items() if key not in _NOT_ARGUMENTS})


def _trainer_options(settings: dict[str, Any], run: Run, package: ModuleType) -> dict[str, Any]:
    """The arguments of `Trainer`, but for the callbacks that are named beside them."""
    given = Target("lightning.trainer", None, section(settings.get("trainer"), "lightning.trainer"), is_hydra=True)
    given.params.setdefault("_convert_", "all")
    options = {"default_root_dir": run.directory, **given.arguments(package)}
    if settings.get("precision") is not None:
        options["precision"] = settings["precision"]
    if "logger" in settings or "logger" not in options:
        options["logger"] = _logger(settings.get("logger", {}), run, package)
    if settings.get("strategy") is not None:
        options["strategy"] = _strategy(settings["strategy"], package)
    return options


def _logger(value: Any, run: Run, package: ModuleType) -> Any:
    if value is None or value is False:
        return False
    if isinstance(value, str):
        kinds = {"tensorboard": "TensorBoardLogger", "csv": "CSVLogger"}
        if value.lower() not in kinds:
            raise UsageError(f"lightning.logger in the config is tensorboard, csv, null or a target, not {value!r}.")
        value = {"target": f"{package.__name__}.loggers.{kinds[value.lower()]}"}
    target = Target.at("lightning.logger", {} if value is True else value)
    folder = {}
    if target.name in (None, "TensorBoardLogger"):  # it joins the files of one folder into one curve
        folder = {"name": "tensorboard", "version": ""}
    elif target.name == "CSVLogger":  # it would overwrite its file, so each start gets a version of its own
        folder = {"name": "csv"}
    logger = target.build(package, package.loggers.TensorBoardLogger, save_dir=str(run.directory), **folder)
    writes_files = isinstance(logger, package.loggers.TensorBoardLogger | package.loggers.CSVLogger)
    if not writes_files or logger.save_dir != str(run.directory):
        return logger
    try:
        run.directory.mkdir(parents=True, exist_ok=True)  # the Run may have failed to, and this tells why
        with tempfile.TemporaryFile(dir=run.directory) as trial:  # only a real write finds a quota that is used up
            trial.write(bytes(_BYTES_TO_TRY))
    except OSError as error:
        warn(
            f"{explain('write to', run.directory, error)} "
            f"Training goes on without the {type(logger).__name__}, which would stop it."
        )
        return package.loggers.logger.DummyLogger()  # callbacks such as LearningRateMonitor need some logger
    return logger


def _strategy(value: Any, package: ModuleType) -> Any:
    target = None if isinstance(value, str) else Target.at("lightning.strategy", value)
    if (target.name if target else value) in ("ddp_sharded", "DDPShardedStrategy"):
        warn(
            "lightning.strategy in the config is sharded DDP, which Lightning no longer has. The default is used. "
            "To shard the model, name DeepSpeedStrategy or ModelParallelStrategy."
        )
        return "auto"
    if target:
        return target.build(package)
    if value != "auto" and value not in package.strategies.StrategyRegistry:
        raise UsageError(f"lightning.strategy in the config is {value!r}, which Lightning does not know. Try auto.")
    return value


def _saver(named: dict[str, Any], monitor: Any, config: Any, run: Run, package: ModuleType) -> Any:
    """Both checkpoint entries make one callback, since a run has one history."""
    main, series = named.get(_MAIN_SAVER, {}), named.get(_SERIES_SAVER)
    if main is None and series is None:
        return None
    target = Target.at(f"lightning.callbacks.{_MAIN_SAVER}", main)
    if target.name not in (None, "ModelCheckpoint", "KeepCheckpoint"):
        if series is not None:
            raise UsageError(f"{target.place} in the config is a {target.name}, which cannot keep {_SERIES_SAVER}.")
        return target.build(package)
    options = checkpoint_options(target.place, target.arguments(package), None if main is None else monitor)
    if series is not None:
        extra = Target.at(f"lightning.callbacks.{_SERIES_SAVER}", series)
        options["keep"].append(series_rule(extra.place, extra.params))
    with blamed_on(target.place):
        return KeepCheckpoint(**{"directory": run.checkpoints, "config": config, **options})


def _callbacks(named: dict[str, Any], run: Run, package: ModuleType, *, has_logger: bool) -> list[Any]:
    defaults: dict[str, tuple[Any, dict[str, Any]]] = {
        "batch_logger": (ImageLogger, {"save_dir": str(run.directory)}),
        "learning_rate_logger": (package.callbacks.LearningRateMonitor, {"logging_interval": "step"}),
        "cuda_callback": (DeviceStats, {}),
    }
    implied: dict[str, Any] = {name: {} for name in defaults if has_logger or name != "learning_rate_logger"}
    built = []
    for name, value in (implied | named).items():
        if value is None or name in (_MAIN_SAVER, _SERIES_SAVER):
            continue
        target = Target.at(f"lightning.callbacks.{name}", value)
        if (name, target.name) in (("batch_logger", "ImageLogger"), ("cuda_callback", "CUDACallback")):
            try:
                target.locate(package)
            except UsageError:
                log.info("%s cannot be imported, so %s is torchkeep's own", target.path, target.place)
                target.path = None
        kind, params = defaults.get(name, (None, {}))
        built.append(target.build(package, kind, **params))
    return built


class _StartOfFit(Callback):
    """Gives each rank its log, and loads the pretrained weights in a fit that resumes nothing."""

    def __init__(self, run: Run, pretrained: PathLike | None) -> None:
        self._directory, self._pretrained = run.directory, pretrained

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        # A process that Lightning launches learns its rank only now, and with it which log is its own.
        Run(self._directory)

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if not self._pretrained or trainer.ckpt_path or trainer.global_step:
            return
        # A sharded model is resumed after this hook, so `ckpt_path` is not set yet.
        saver = trainer.checkpoint_callback
        may_resume_later = trainer.strategy.restore_checkpoint_after_setup and isinstance(saver, KeepCheckpoint)
        if may_resume_later and saver.resume_path():
            return
        load_weights(pl_module, self._pretrained, strict=pl_module.strict_loading)
        log.info("Starting from the weights of %s", self._pretrained)
