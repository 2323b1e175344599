"""Saying what a file is, when it is no checkpoint."""

import re

from torchkeep.errors import DamagedError, TorchkeepError, UnsupportedError
from torchkeep.foreign import archives
from torchkeep.storage.store import Reader, read_bytes

_HEAD = 4096
_EXPORT = "Use the PyTorch or safetensors weights that it was made from."
_OTHER = "Look for a PyTorch or safetensors version of these weights."
_UNPACK = "Unpack it, and give the checkpoint inside."

_SIGNATURES = [
    (re.compile(pattern, re.DOTALL), what, advice)
    for pattern, what, advice in [
        (
            rb"version https://(git-lfs|hawser)",
            "a Git LFS pointer",
            "Run `git lfs pull` in its repository, or download the file itself.",
        ),
        (rb"(\.\./)*/?(\.git/)?annex/objects/", "a git-annex pointer", "Run `git annex get` on it."),
        (
            rb"(?i)(\xef\xbb\xbf)?\s*(<\?xml[^>]*>\s*)?<(!doctype html|html|head|body|script|meta|title|!--)",
            "an HTML page",
            "The link led to a web page, such as a preview or a sign-in form. Download the raw file.",
        ),
        (rb"\s*<(\?xml|Error>)", "an XML document", "It may be a server's error. Download the file again."),
        (rb"\x1f\x8b\x08", "a gzip archive", _UNPACK),
        (rb"BZh[1-9]1AY", "a bzip2 archive", _UNPACK),
        (rb"\xfd7zXZ\x00", "an xz archive", _UNPACK),
        (rb"\x28\xb5\x2f\xfd", "a zstd archive", _UNPACK),
        (rb"\x04\x22\x4d\x18", "an lz4 archive", _UNPACK),
        (rb"7z\xbc\xaf\x27\x1c", "a 7z archive", _UNPACK),
        (rb"Rar!\x1a\x07", "a RAR archive", _UNPACK),
        (rb"GGUF", "a GGUF model", _EXPORT),
        (rb"\x89HDF\r\n", "an HDF5 file, as Keras writes", _OTHER),
        (rb"....TFL3", "a TensorFlow Lite model", _OTHER),
        (rb"\x08[\x01-\x14](\x12.[ -~]{2}|\x12\x00|\x3a)", "an ONNX model", _EXPORT),
        (rb"\x89PNG\r\n|\xff\xd8\xff", "an image", "Check the path."),
        (rb"%PDF-", "a PDF document", "Check the path."),
    ]
]
_TAR = re.compile(rb".{257}ustar", re.DOTALL)
_NEMO = re.compile(rb"model_config\.yaml\x00|model_weights(\.ckpt|/)\x00")
_STARTS = (b"PK\x03\x04", b"\x93NUMPY", b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19")


def recognises(reader: Reader) -> bool:
    """Whether it is surely something else, so that no reader need try."""
    head = _head(reader)
    return not any(head) or _by_signature(head) is not None


def refusal(reader: Reader) -> TorchkeepError:
    """The error for a file that no reader knows."""
    head, path = _head(reader), reader.location
    again = "Its download or its save did not finish. Get it again."
    if not head:
        return DamagedError(f"{path} is empty. {again}")
    if not any(head):
        return DamagedError(f"{path} is damaged: it starts with nothing but zeros. {again}")
    if known := _by_signature(head):
        return UnsupportedError(f"{path} is {known[0]}, not a checkpoint that torchkeep reads. {known[1]}")
    if _TAR.match(head):
        return UnsupportedError(f"{path} is a tar archive, not a checkpoint. {_UNPACK}")
    if head.startswith(archives.ZIP_MAGIC):
        try:
            inside = ", ".join(list(archives.zip_members(reader))[:3])
        except (DamagedError, UnsupportedError) as error:
            return error
        return UnsupportedError(f"{path} is a zip archive of other files ({inside:.200}), not a checkpoint. {_UNPACK}")
    if head.startswith(_STARTS) or any(start.startswith(head) for start in _STARTS):
        return DamagedError(f"{path} is damaged: it is cut short, at {reader.size:,} bytes. {again}")
    text = head.decode(errors="replace")[: _HEAD // 2].lstrip("\ufeff")
    line = " ".join(text.split())
    if line.isprintable() and "\ufffd" not in line:
        kind = "JSON" if line.startswith(("{", "[")) else "text"
        return UnsupportedError(
            f"{path} is {kind}, not a checkpoint. It starts: {line[:120]!r}. "
            "If that is a server's answer, download the file again."
        )
    if reader.size <= 8:
        return DamagedError(f"{path} is damaged: it is cut short, at {reader.size} bytes. {again}")
    return UnsupportedError(
        f"{path} is not a checkpoint in any format that torchkeep reads: it starts with {head[:8].hex(' ')}. "
        "Save its weights with torch.save or safetensors."
    )


def _head(reader: Reader) -> bytes:
    return bytes(read_bytes(reader, 0, min(reader.size, _HEAD)))


def _by_signature(head: bytes) -> tuple[str, str] | None:
    if _TAR.match(head) and _NEMO.search(head):
        return "a NeMo archive", "Unpack it with tar, and give the model_weights inside."
    return next(((what, advice) for pattern, what, advice in _SIGNATURES if pattern.match(head)), None)
