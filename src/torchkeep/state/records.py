"""What to put into a live object where another tool's file has a pickled object, which was read as a `Record`.

A record does nothing, so it never goes there itself. The object is made again from its fields if its class is already
imported and keeps its data in them. Otherwise the script's own value stays, and a warning names the place.
"""

import enum
from collections import UserDict
from collections.abc import Mapping
from typing import Any

import torch

from torchkeep.record import Record
from torchkeep.state import instances
from torchkeep.state.handlers.protocol import PlanContext
from torchkeep.state.libraries import is_imported
from torchkeep.state.live import kind_of
from torchkeep.state.plan import live_or_absent
from torchkeep.state.stored_names import class_name
from torchkeep.state.unread_tensors import is_unread_tensor, why_no_tensor
from torchkeep.tree import DICTS, SEQUENCES, Instance, Live, Saved, children, dotted, key_text, same_kind


def plan_record(saved: Record, live: Any, path: str, context: PlanContext, in_place: bool) -> Any:
    """Return the value to put where `live` is."""
    plan = context.plan
    if isinstance(live, torch.Tensor) or is_unread_tensor(saved):
        plan.report.mismatched[path] = why_no_tensor(saved)
        return live_or_absent(live)
    if _is_name_of(saved, live) or _is_restored_as_an_entry(live, plan.entries):
        return live
    if kind_of(live) == "object" and _is_name_of_class(saved, type(live)):  # such as the scheduler after a warm-up
        state = {key: saved.fields[key] for key in live.state_dict() if key in saved.fields}
        return context.value(Saved("object", "", state), live, path, in_place=False)
    if saved in plan.built:
        return plan.built[saved]

    instance = as_instance(saved, live)
    if instance is not None:
        plan.built[saved] = context.value(instance, live, path, in_place=in_place)
        return plan.built[saved]
    outcome = "It is left out." if live is None else "It keeps the value that the script gave it."
    plan.inexact.append(
        f"{path} is a pickled {saved.class_name} in {plan.report.source}, which cannot be made again without running "
        f"code that the file names. {outcome} If training had changed it, set it yourself from torchkeep.read()."
    )
    return live_or_absent(live)


def as_instance(record: Record, live: object = None) -> Instance | None:
    """Return the record as torchkeep would have stored the object, or `None` if that would lose any of it."""
    if record.class_name.startswith("omegaconf."):
        return _omegaconf(record)
    value_class = imported_class(record, live)
    if value_class is None or issubclass(value_class, Mapping):
        return _mapping(record, value_class, live)
    name = class_name(value_class)
    if issubclass(value_class, enum.Enum):
        members = [member for member in value_class if _are_plain(record.args) and (member.value,) == record.args]
        return Instance("enum", name, instances.contents(members[0])) if members else None
    if issubclass(value_class, tuple):
        fields = getattr(value_class, "_fields", ())
        is_whole = bool(fields) and len(fields) == len(record.args)
        return Instance("namedtuple", name, dict(zip(fields, record.args, strict=True))) if is_whole else None
    has_own_format = hasattr(value_class, "__setstate__") or bool(record.args)
    if has_own_format or not instances.is_rebuildable_class(value_class) or not _has_named_fields(record):
        return None
    return Instance(instances.PLAIN, name, dict(record.fields))


def imported_class(record: Record, live: object = None) -> type | None:
    if _is_name_of_class(record, type(live)):
        return type(live)
    module, _, name = record.class_name.rpartition(".")
    if not is_imported(module):
        return None
    return instances.find_class(f"{module}:{name}", None, lambda _: True)


def without_records(node: Any, path: str, left_out: list[str]) -> Any:
    """Return a saved tree in a form to store, with no live object to go by.

    What could not be made again is left for the script to build, and its path is added to `left_out`. The record of
    a tensor stays, for the caller to refuse.
    """
    if type(node) in DICTS:
        items = [(key, without_records(item, dotted(path, key_text(key)), left_out)) for key, item in node.items()]
        return node if all(item is node[key] for key, item in items) else same_kind(node, items)
    if type(node) in SEQUENCES:
        items = [without_records(item, dotted(path, key_text(key)), left_out) for key, item in children(node).items()]
        return same_kind(node, items)
    if type(node) is not Record or is_unread_tensor(node):
        return node
    instance = as_instance(node)
    if instance is None or instance.kind == instances.PLAIN:
        left_out.append(path)
        return Live(f"a pickled {node.class_name}")
    return Instance(instance.kind, instance.class_name, without_records(instance.contents, path, left_out))


def _is_name_of_class(record: Record, value_class: type) -> bool:
    """The module is not compared, since the script that wrote the file was `__main__` then and may not be now."""
    return record.class_name.endswith(f".{value_class.__qualname__}")


def _is_name_of(record: Record, live: object) -> bool:
    """Tell whether the record only names a function or a class, and the live value is that one."""
    if not callable(live):
        return False
    if record.class_name == "builtins.getattr":  # this is how a method is pickled
        return _are_plain(record.args[1:]) and record.args[1:] == (getattr(live, "__name__", ""),)
    name = getattr(live, "__qualname__", None)
    return not record.fields and not record.args and record.class_name.endswith(f".{name}")


def _is_restored_as_an_entry(live: object, entries: Mapping[str, Any] | None) -> bool:
    """A scheduler's state may hold a copy of its optimizer, which the script has under a name of its own."""
    return kind_of(live) in ("module", "optimizer") and any(live is entry for entry in (entries or {}).values())


def _are_plain(values: tuple[Any, ...]) -> bool:
    return all(isinstance(value, str | int | float | None) for value in values)


def _has_named_fields(record: Record) -> bool:
    return all(type(name) is str for name in record.fields)


def _mapping(record: Record, value_class: type | None, live: object) -> Instance | None:
    """A mapping's items are its one argument, as mmengine's are, or else its fields."""
    if value_class is None and not isinstance(live, Mapping) and not record.class_name.endswith("Dict"):
        return None
    name = class_name(value_class) if value_class else ":".join(record.class_name.rsplit(".", 1))
    if len(record.args) == 1 and isinstance(record.args[0], dict):
        return Instance("mapping", name, dict(record.args[0]))
    if value_class and issubclass(value_class, UserDict) and isinstance(record.fields.get("data"), dict):
        return Instance("mapping", name, dict(record.fields["data"]))
    keeps_items_elsewhere = value_class is not None and not issubclass(value_class, dict)
    if keeps_items_elsewhere or list(record.fields) == ["state"] or (record.args and not record.fields):
        return None
    # The fields have its attributes as well as its items, and only the live one can tell them apart.
    attributes = set()
    if isinstance(live, Mapping):
        attributes = {key for key in instances.fields_of(live) if key not in live}
    return Instance("mapping", name, {key: item for key, item in record.fields.items() if key not in attributes})


def _omegaconf(record: Record) -> Instance | None:
    try:
        contents = _omegaconf_contents(record)
    except (KeyError, ValueError):
        return None
    return Instance("omegaconf", ":".join(record.class_name.rsplit(".", 1)), contents)


def _omegaconf_contents(node: Any) -> Any:
    if not isinstance(node, Record):
        raise ValueError("it is no node of a config")
    contents = node.fields["_content"] if "_content" in node.fields else node.fields["_val"]
    if isinstance(contents, dict):
        return {key: _omegaconf_contents(item) for key, item in contents.items()}
    if isinstance(contents, list):
        return [_omegaconf_contents(item) for item in contents]
    if not _are_plain((contents,)) or "${" in str(contents):
        raise ValueError("it refers to another part of its config, or is an object")
    return contents
