"""Tells from a file's content which reader it needs or, if it is no checkpoint, what it is instead."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from torchkeep.errors import DamagedError, TorchkeepError, UnsupportedError
from torchkeep.foreign import archives, lone_shards, npz, safetensors, torch_files
from torchkeep.foreign.parsing import Parsed, first_bytes
from torchkeep.storage.store import Reader

_HEAD_BYTES = 4096
_USE_ITS_SOURCE = "Use the PyTorch or safetensors weights that it was made from."
_FIND_A_PORT = "Look for a PyTorch or safetensors version of these weights."
_UNPACK = "Unpack it, and give the checkpoint inside."
_GET_IT_AGAIN = "Its download or its save did not finish. Get it again."


class _OtherFormat(NamedTuple):
    """A kind of file that people take for a checkpoint, or get in place of one."""

    signature: bytes
    """A regular expression for how such a file starts."""
    description: str
    advice: str


_OTHER_FORMATS = [
    _OtherFormat(
        rb"version https://(git-lfs|hawser)",
        "a Git LFS pointer",
        "Run `git lfs pull` in its repository, or download the file itself.",
    ),
    _OtherFormat(rb"(\.\./)*/?(\.git/)?annex/objects/", "a git-annex pointer", "Run `git annex get` on it."),
    _OtherFormat(
        rb"(?i)(\xef\xbb\xbf)?\s*(<\?xml[^>]*>\s*)?<(!doctype html|html|head|body|script|meta|title|!--)",
        "an HTML page",
        "The link led to a web page, such as a preview or a sign-in form. Download the raw file.",
    ),
    _OtherFormat(rb"\s*<(\?xml|Error>)", "an XML document", "It may be a server's error. Download the file again."),
    _OtherFormat(rb"\x1f\x8b\x08", "a gzip archive", _UNPACK),
    _OtherFormat(rb"BZh[1-9]1AY", "a bzip2 archive", _UNPACK),
    _OtherFormat(rb"\xfd7zXZ\x00", "an xz archive", _UNPACK),
    _OtherFormat(rb"\x28\xb5\x2f\xfd", "a zstd archive", _UNPACK),
    _OtherFormat(rb"\x04\x22\x4d\x18", "an lz4 archive", _UNPACK),
    _OtherFormat(rb"7z\xbc\xaf\x27\x1c", "a 7z archive", _UNPACK),
    _OtherFormat(rb"Rar!\x1a\x07", "a RAR archive", _UNPACK),
    _OtherFormat(rb"GGUF", "a GGUF model", _USE_ITS_SOURCE),
    _OtherFormat(rb"\x89HDF\r\n", "an HDF5 file, as Keras writes", _FIND_A_PORT),
    _OtherFormat(rb"....TFL3", "a TensorFlow Lite model", _FIND_A_PORT),
    _OtherFormat(rb"\x08[\x01-\x14](\x12.[ -~]{2}|\x12\x00|\x3a)", "an ONNX model", _USE_ITS_SOURCE),
    _OtherFormat(rb"\x89PNG\r\n|\xff\xd8\xff", "an image", "Check the path."),
    _OtherFormat(rb"%PDF-", "a PDF document", "Check the path."),
]
_TAR_START = re.compile(rb".{257}ustar", re.DOTALL)
_LEGACY_TORCH_MAGIC = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"
_CHECKPOINT_MAGICS = (archives.ZIP_MAGIC, npz.MAGIC, _LEGACY_TORCH_MAGIC)


def recognises(reader: Reader) -> bool:
    """Whether the file starts as a checkpoint in one of the formats that can be read."""
    return _parser_for(reader) is not None


def parse(reader: Reader) -> Parsed:
    lone_shards.refuse_distributed_shard(reader)
    parser = _parser_for(reader)
    if parser is None:
        raise not_a_checkpoint(reader)
    parsed = parser(reader)
    fact = lone_shards.deepspeed_part(parsed.tree)
    if fact is not None:
        return replace(parsed, why_not_whole=f"{reader.location} {fact}")
    return parsed


def not_a_checkpoint(reader: Reader) -> TorchkeepError:
    """Return the error for a file that no reader recognises. It says what the file is, and what to do about it."""
    path = reader.location
    head = first_bytes(reader, _HEAD_BYTES)
    if not head:
        return DamagedError(f"{path} is empty. {_GET_IT_AGAIN}")
    if not any(head):
        return DamagedError(f"{path} is damaged: it starts with nothing but zeros. {_GET_IT_AGAIN}")
    other = _other_format(head)
    if other is not None:
        return UnsupportedError(f"{path} is {other.description}, not a checkpoint that torchkeep reads. {other.advice}")
    if _TAR_START.match(head):
        return UnsupportedError(f"{path} is a tar archive, not a checkpoint. {_UNPACK}")
    if head.startswith(archives.ZIP_MAGIC):
        try:
            inside = ", ".join(list(archives.zip_members(reader))[:3])
        except (DamagedError, UnsupportedError) as error:
            return error
        return UnsupportedError(f"{path} is a zip archive of other files ({inside:.200}), not a checkpoint. {_UNPACK}")
    if any(head.startswith(magic) or magic.startswith(head) for magic in _CHECKPOINT_MAGICS):
        return DamagedError(f"{path} is damaged: it is cut short, at {reader.size:,} bytes. {_GET_IT_AGAIN}")
    text = _as_one_line_of_text(head)
    if text is not None:
        kind = "JSON" if text.startswith(("{", "[")) else "text"
        return UnsupportedError(
            f"{path} is {kind}, not a checkpoint. It starts: {text[:120]!r}. "
            "If that is a server's answer, download the file again."
        )
    if reader.size <= 8:  # This may be the start of a safetensors file, whose signature is longer.
        return DamagedError(f"{path} is damaged: it is cut short, at {reader.size} bytes. {_GET_IT_AGAIN}")
    return UnsupportedError(
        f"{path} is not a checkpoint in any format that torchkeep reads: it starts with {head[:8].hex(' ')}. "
        "Save its weights with torch.save or safetensors."
    )


def _parser_for(reader: Reader) -> Callable[[Reader], Parsed] | None:
    if safetensors.recognises(reader):
        return safetensors.parse
    if npz.recognises(reader):
        return npz.parse
    # Pickles come last: they have no signature, and the length that starts a safetensors file can look like one.
    head = first_bytes(reader, _HEAD_BYTES)
    is_surely_something_else = not any(head) or _other_format(head) is not None
    if not is_surely_something_else and torch_files.recognises(reader):
        return torch_files.parse
    return None


def _other_format(head: bytes) -> _OtherFormat | None:
    for other in _OTHER_FORMATS:
        if re.match(other.signature, head, re.DOTALL):
            return other
    return None


def _as_one_line_of_text(head: bytes) -> str | None:
    """Return the start of a text file on one line, or `None` if these bytes are not text."""
    # The end is dropped, because the last character may have been cut in two.
    text = head.decode(errors="replace")[: _HEAD_BYTES // 2].lstrip("\ufeff")
    line = " ".join(text.split())
    if not line.isprintable() or "\ufffd" in line:
        return None
    return line
