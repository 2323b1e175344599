"""Going over a tensor's elements in pieces, so that arithmetic on a large one takes little memory."""

from collections.abc import Iterator

import torch

_PIECE = 1 << 19


def pieces(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Flat, in row-major order."""
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)
    for start in range(0, len(flat), _PIECE):
        yield flat[start : start + _PIECE]


def as_bytes(piece: torch.Tensor) -> torch.Tensor:
    """A row for each element."""
    return piece.as_strided(piece.shape, (1,)).view(torch.uint8).view(len(piece), -1)


def as_numbers(piece: torch.Tensor) -> torch.Tensor | None:
    """In double precision; `None` for a packed dtype, which has no arithmetic."""
    try:
        return piece.to(torch.complex128 if piece.is_complex() else torch.float64)
    except RuntimeError:
        return None


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")
