"""One file, recognised by its content."""

from collections.abc import Callable

from torchkeep.foreign import not_a_checkpoint, npz, safetensors, torch_files
from torchkeep.foreign.parsed import Parsed
from torchkeep.storage.store import Reader


def recognises(reader: Reader) -> bool:
    return _parser(reader) is not None


def parse(reader: Reader) -> Parsed:
    parser = _parser(reader)
    if parser is None:
        raise not_a_checkpoint.refusal(reader)
    return parser(reader)


def _parser(reader: Reader) -> Callable[[Reader], Parsed] | None:
    # Pickles come last: they have no signature, and the length that starts a safetensors file can look like one.
    if safetensors.recognises(reader):
        return safetensors.parse
    if npz.recognises(reader):
        return npz.parse
    if not not_a_checkpoint.recognises(reader) and torch_files.recognises(reader):
        return torch_files.parse
    return None
