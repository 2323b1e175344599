"""The names under which classes are written into checkpoints.

A class is stored as "module:Class", and readers match that text. torchkeep's own classes keep the names of format 1
wherever their code moves, so that every release writes the same names and finds the classes behind old ones.
"""

_FORMAT_1_MODULES = {
    # Entries of a state.
    "Attributes": "torchkeep.state.selections",
    "GlobalGenerators": "torchkeep.state.randomness",
    "Loops": "torchkeep.lightning.loops",
    "ResumableLoader": "torchkeep.state.loader.progress",
    "TrainerState": "torchkeep.lightning.files",
    # Values that torchkeep hands out, and that a script may keep in its state.
    "Best": "torchkeep.catalog.retention",
    "Every": "torchkeep.catalog.retention",
    "Extreme": "torchkeep.manifest.manifest",
    "Last": "torchkeep.catalog.retention",
    "LoadReport": "torchkeep.names.report",
    "ParameterCount": "torchkeep.training.models",
    "Record": "torchkeep.record",
    "Resumed": "torchkeep.training.resuming",
    "Timing": "torchkeep.training.persisting",
}


def class_name(kind: type) -> str:
    """Return the name under which a class is stored."""
    if kind.__module__.startswith("torchkeep.") and kind.__qualname__ in _FORMAT_1_MODULES:
        return own_class_name(kind.__qualname__)
    return f"{kind.__module__}:{kind.__qualname__}"


def own_class_name(name: str) -> str:
    """Return the stored name of one of torchkeep's classes, for code that must not import the class."""
    return f"{_FORMAT_1_MODULES[name]}:{name}"


def without_module(stored_name: str) -> str:
    """Return the "Class" of "module:Class"."""
    return stored_name.rpartition(":")[2]


def is_name_for(stored_name: str, value: object) -> bool:
    """Tell whether the value's class is the named one. It may have moved to another module since the save."""
    return without_module(stored_name) == type(value).__qualname__


def is_lightnings_loops(value: object) -> bool:
    """Tell whether it is the entry that only `KeepCheckpoint` makes, without importing Lightning."""
    return class_name(type(value)) == own_class_name("Loops")
