"""The private parts of torch that reading other tools' checkpoints relies on."""

from typing import Any


def set_state_dict_metadata(state_dict: Any, metadata: dict[Any, Any]) -> None:
    """Attach the versions of the modules, which `load_state_dict` looks for on a state dict."""
    state_dict._metadata = metadata
