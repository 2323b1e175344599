"""What `torch.save`, `torch.jit.save` and `pickle.dump` write."""

import re
from collections.abc import Callable

from torchkeep.errors import DamagedError, UnsupportedError
from torchkeep.foreign import archives
from torchkeep.foreign.parsed import Parsed
from torchkeep.foreign.torch_files import legacy, tarred, zipped
from torchkeep.storage.store import Reader, read_bytes

# Not one of a long integer: that is the older container with its magic number damaged.
_PICKLE = re.compile(rb"\x80[\x02-\x05][\x95(c}\])XUTBCKMJGN\x88\x89]|\([dl]p\d|[}\]]q[\0\1]|\(?c[\w.]+\n\w+\n")
_FIRST_IN_ZIP = re.compile(rb"[^/]*/(data\.pkl|data/|\.data/|code/|version|byteorder|\.format_version)")
_FIRST_IN_TAR = re.compile(rb"(\./\./@PaxHeader|(\./)?(sys_info|pickle|tensors|storages))\0")


def recognises(reader: Reader) -> bool:
    """Whether it is such a file, or the start of one."""
    head = _head(reader)
    if not head.startswith(archives.ZIP_MAGIC):
        return _parser(head) is not None
    if _FIRST_IN_ZIP.match(head, 30, 30 + int.from_bytes(head[26:28], "little")):
        return True
    try:
        return zipped.folder(archives.zip_members(reader)) is not None
    except (DamagedError, UnsupportedError):
        return False


def parse(reader: Reader) -> Parsed:
    parser = _parser(_head(reader))
    if parser is None:
        raise UnsupportedError(f"{reader.location} was not written by torch.save. Check that it is the right file.")
    return parser(reader)


def _head(reader: Reader) -> bytes:
    return bytes(read_bytes(reader, 0, min(reader.size, 512)))


def _parser(head: bytes) -> Callable[[Reader], Parsed] | None:
    if head.startswith(archives.ZIP_MAGIC):
        return zipped.parse
    if legacy.MAGIC.match(head):
        return legacy.parse
    if b"ustar".startswith(head[257:262]) and _FIRST_IN_TAR.match(head):
        return tarred.parse
    # A safetensors file starts with a length, which can look like a pickle's first bytes.
    if _PICKLE.match(head) and head[4:9] != b"\0\0\0\0{":
        return legacy.parse_plain
    return None
