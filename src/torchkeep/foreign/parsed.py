"""What every reader returns."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Parsed:
    format: str
    """For people: "safetensors", "torch.save (zip)"."""
    tree: Any
    """A saved tree (see `torchkeep.tree`), nested as the writer nested it. It has no cycle, and may hold `Record`s."""
    checksums: bool = False
    """Whether reading its tensors verifies them."""
    classes: frozenset[str] = field(default_factory=frozenset)
    """All that its pickles name."""
