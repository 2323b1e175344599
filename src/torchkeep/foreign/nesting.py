"""Where other tools nest a run's state, as Composer does under "state" and Detectron2 under "trainer"."""

import re
from collections import deque
from collections.abc import Mapping
from typing import Any

from torchkeep.tree import Saved, children, dotted

_GROUP = re.compile(
    r"(train(er|ing)?_|extra_|client_)?states?|_?trainer|train(ing)?|checkpoint|ckpt|app|"
    r"models|modules|nets|networks|optimizers|(lr_)?schedulers|scalers",
    re.IGNORECASE,
)
_SETTINGS = re.compile(r"(.*_)?(config|cfg|args|options|hparams|hyper_parameters)", re.IGNORECASE)
_DEEPEST = 4


def is_group(path: str) -> bool:
    """Tell whether each key of a path only groups entries, so that those inside count as the file's own."""
    return not path or all(map(_GROUP.fullmatch, path.split(".")))


def places(tree: Any) -> dict[str, Any]:
    """Return, by path and outermost first, the nodes that may be an entry's state.

    They are the whole, all that it and its groups hold, and the dicts further inside.
    """
    found = {"": tree}
    waiting = deque([("", tree, 1)])
    while waiting:
        path, node, depth = waiting.popleft()
        takes_all = is_group(path)
        for key, member in children(node).items():
            if member is None or not isinstance(key, str | int):
                continue
            inner_path = dotted(path, str(key))
            if takes_all or isinstance(member, dict | Saved):
                found[inner_path] = member
            if depth < _DEEPEST and _may_hold_state(str(key), member):
                waiting.append((inner_path, member, depth + 1))
    return found


def _may_hold_state(key: str, node: Any) -> bool:
    if _SETTINGS.fullmatch(key) or isinstance(node, set | frozenset | deque):
        return False
    if isinstance(node, list | tuple):  # a long list of numbers is not gone through
        return bool(node) and isinstance(node[0], Mapping)
    inside = children(node)
    return bool(inside) and "param_groups" not in inside
