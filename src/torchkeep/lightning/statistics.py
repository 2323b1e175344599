"""Each epoch's time and peak memory."""

import logging
import math
import sys
import time
from typing import Any

import torch

from torchkeep.lightning.packages import Callback

log = logging.getLogger("torchkeep")


class DeviceStats(Callback):
    """Logs `epoch_seconds` and `peak_memory_mib`, averaged over the ranks.

    The memory is the epoch's peak on a CUDA or XPU device, and elsewhere that of the process since it began.

    Example:
        >>> from lightning.pytorch import Trainer
        >>> trainer = Trainer(callbacks=[DeviceStats()])
    """

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        # A run that resumes within an epoch does not start that epoch again.
        self.on_train_epoch_start(trainer, pl_module)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        device = trainer.strategy.root_device
        if device.type in ("cuda", "xpu"):
            getattr(torch, device.type).synchronize(device)
            getattr(torch, device.type).reset_peak_memory_stats(device)
        self._began = time.perf_counter()

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        device = trainer.strategy.root_device
        if device.type in ("cuda", "xpu"):
            getattr(torch, device.type).synchronize(device)
            peak = getattr(torch, device.type).max_memory_allocated(device)
        elif sys.platform == "win32":
            peak = math.nan
        else:
            import resource

            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        own = torch.tensor([time.perf_counter() - self._began, peak / 2**20], dtype=torch.float32, device=device)
        seconds, memory = trainer.strategy.reduce(own, reduce_op="mean").tolist()
        if trainer.is_global_zero:
            log.info("Epoch %d took %.2f s, with a peak of %.0f MiB", trainer.current_epoch, seconds, memory)
            for logger in trainer.loggers:
                logger.log_metrics({"epoch_seconds": seconds, "peak_memory_mib": memory}, step=trainer.global_step)
