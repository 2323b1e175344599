"""A model's own pictures of its training, to TensorBoard or to files."""

import io
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from torchkeep.catalog.retention import whole_number
from torchkeep.errors import UsageError, warn
from torchkeep.lightning import lightning_private
from torchkeep.lightning.packages import Callback, accepts, package_of
from torchkeep.state.randomness import generators_kept
from torchkeep.storage.local_files import explain
from torchkeep.storage.locate import PathLike


class ImageLogger(Callback):
    """Writes what the model's `log_images(batch)` returns, and leaves the random state and the model's mode alone.

    That is a mapping of names to captions, images (N, C, H, W) or videos (N, C, T, H, W). A model without the method
    is passed over.

    Args:
        batch_frequency: The number of training batches between calls, counted across epochs. -1 is off.
        max_images: How many of each batch to show.
        clamp: Whether values out of range are cut off. Otherwise such a batch is scaled to fit.
        rescale: Whether the range is -1 to 1, rather than 0 to 1.
        save_dir: Files go to `images/train/` in it. By default, the trainer's root directory.
        to_local: Whether to write PNG, GIF and text files even though there is a TensorBoard logger.
        log_images_kwargs: For `log_images`, which also gets `split="train"` if it takes that.

    Example:
        >>> from lightning.pytorch import Trainer
        >>> trainer = Trainer(callbacks=[ImageLogger(batch_frequency=500, max_images=8)])
    """

    def __init__(
        self,
        batch_frequency: int = 1000,
        max_images: int = 4,
        clamp: bool = True,
        rescale: bool = True,
        save_dir: PathLike | None = None,
        to_local: bool = False,
        log_images_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        self.batch_frequency = whole_number("batch_frequency", batch_frequency, least=-1)
        self.max_images = whole_number("max_images", max_images, least=0)
        self.clamp, self.rescale, self.save_dir, self.to_local = clamp, rescale, save_dir, to_local
        self.log_images_kwargs = dict(log_images_kwargs or {})

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        count, package = trainer.fit_loop.epoch_loop.total_batch_idx + 1, package_of(trainer)
        if self.batch_frequency < 1 or not self.max_images or count % self.batch_frequency:
            return
        if not hasattr(pl_module, "log_images"):
            return
        # Every rank calls the model, which may be sharded or talk to its peers.
        shown = self._call_log_images(trainer, pl_module, batch)
        if not trainer.is_global_zero:
            return
        boards = [each.experiment for each in trainer.loggers if isinstance(each, package.loggers.TensorBoardLogger)]
        for name, value in shown.items():
            kind, content = self._encode(name, value)
            if self.to_local or not boards:
                folder = Path(self.save_dir or trainer.default_root_dir) / "images" / "train"
                stem = re.sub(r"[^\w.-]", "_", str(name))
                try:
                    folder.mkdir(parents=True, exist_ok=True)
                    (folder / f"{stem}-step{trainer.global_step:08d}-batch{count}.{kind}").write_bytes(content)
                except OSError as error:
                    warn(f"{explain('write to', folder, error)} Training goes on without {name!r}.")
            else:
                for board in boards:
                    _to_board(board, f"train/{name}", kind, content, trainer.global_step)

    def _call_log_images(self, trainer: Any, model: Any, batch: Any) -> Mapping[str, Any]:
        arguments = dict(self.log_images_kwargs)
        if accepts(model.log_images, "split"):
            arguments.setdefault("split", "train")
        with generators_kept(), _evaluating(model), torch.no_grad(), trainer.precision_plugin.forward_context():
            shown = model.log_images(batch, **arguments)
        if not isinstance(shown, Mapping | None):
            raise UsageError(f"log_images must return a mapping of names to images, not a {type(shown).__name__}.")
        return shown or {}

    def _encode(self, name: str, value: Any) -> tuple[str, bytes]:
        """The file type and the contents for one of the things that `log_images` returned."""
        if isinstance(value, str):
            value = [value]
        if isinstance(value, list | tuple) and all(isinstance(line, str) for line in value):
            return "txt", "\n\n".join(value[: self.max_images]).encode()
        if not isinstance(value, torch.Tensor) or value.ndim not in (4, 5) or not value.numel():
            got = tuple(value.shape) if isinstance(value, torch.Tensor) else type(value).__name__
            raise UsageError(
                f"log_images gave {got} for {name!r}. Give captions, images (N, C, H, W) or videos (N, C, T, H, W)."
            )
        channels = 3 if value.shape[1] >= 3 else 1  # of a latent with many channels, the first three are shown
        pixels = self._as_bytes(value[: self.max_images, :channels].detach().cpu())
        file = io.BytesIO()
        if value.ndim == 4:
            _grid(pixels).save(file, "png")
            return "png", file.getvalue()
        first, *later = [_grid(frame) for frame in pixels.unbind(2)]
        first.save(file, "gif", save_all=True, append_images=later, duration=125, loop=0)
        return "gif", file.getvalue()

    def _as_bytes(self, values: torch.Tensor) -> torch.Tensor:
        if values.dtype == torch.uint8:
            return values
        values = values.float()
        if self.rescale:
            values = (values + 1) / 2
        values = values.nan_to_num(nan=0, posinf=1, neginf=0)
        if not self.clamp:
            low, high = values.min().clamp(max=0), values.max().clamp(min=1)
            values = (values - low) / (high - low)
        return (values.clamp(0, 1) * 255).round().byte()


@contextmanager
def _evaluating(model: torch.nn.Module) -> Iterator[None]:
    """Put the model in evaluation mode for the block, and then each of its modules back in the mode that it had."""
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        yield
    finally:
        model.train(modes[model])  # a model's own `train` may do more than set the flags
        for module, mode in modes.items():
            module.training = mode


def _grid(images: torch.Tensor) -> Image.Image:
    count, _, height, width = images.shape
    columns = min(count, 8)
    grid = Image.new("RGB", (columns * width, math.ceil(count / columns) * height))
    for index, image in enumerate(images.expand(-1, 3, -1, -1).permute(0, 2, 3, 1).contiguous()):
        grid.paste(Image.fromarray(image.numpy()), (index % columns * width, index // columns * height))
    return grid


def _to_board(board: Any, tag: str, kind: str, content: bytes, step: int) -> None:
    if kind == "txt":
        board.add_text(tag, content.decode(), step)
        return
    from tensorboard.compat.proto import summary_pb2

    # TensorBoard shows a video as a GIF. `add_video` would need moviepy to make one.
    summary = summary_pb2.Summary()
    image = summary.value.add(tag=tag).image
    image.width, image.height = Image.open(io.BytesIO(content)).size
    image.colorspace, image.encoded_image_string = 3, content
    lightning_private.add_summary(board, summary, step)
