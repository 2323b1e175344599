"""How large a checkpoint's JSON may be. Nothing past a limit is written, and nothing past one is parsed."""

from typing import NamedTuple


class Limits(NamedTuple):
    size: int
    containers: int
    """An empty list takes twenty times more memory than text, so they are counted before they are made."""

    def excess(self, data: bytes | bytearray) -> str | None:
        """What it has too much of."""
        if len(data) > self.size:
            return f"over {self.size >> 20:,} MiB"
        if len(data) > self.containers and data.count(b"[") + data.count(b"{") > self.containers:
            return f"over {self.containers:,} lists and objects"
        return None


MANIFEST = Limits(64 << 20, 3_000_000)
INDEX = Limits(1 << 30, 50_000_000)
"""A chunk takes three lists, and a tensor four more."""
