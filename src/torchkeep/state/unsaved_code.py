"""Reading from an object's code which attributes it saves, loads, reads and writes.

Only the bytecode is read. Running `load_state_dict` to find out would change the object, and a save must not.
"""

import dis
import inspect
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from torch import nn
from torch.optim import Optimizer

from torchkeep.state.unsaved_marks import attributes_of

_SAVING = ("state_dict", "_save_to_state_dict", "get_extra_state", "on_save_checkpoint")
_LOADING = ("load_state_dict", "_load_from_state_dict", "set_extra_state", "on_load_checkpoint", "__setstate__")
_SETS_BY_NAME = frozenset({"__dict__", "__setattr__", "setattr", "vars"})
_A_LOCAL = "<a local variable>"
_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)


class SavingCode:
    """The code that saves and loads some objects, each of which holds the next.

    Args:
        stored_names: The keys of what the first object has just stored, at any depth.
    """

    def __init__(self, objects: Sequence[object], stored_names: Collection[str]) -> None:
        classes = [type(each) for each in objects]
        saving = _reachable(classes, _SAVING, _hooks(objects, lambda name: "state_dict" in name and "load" not in name))
        loading = _reachable(classes, _LOADING, _hooks(objects, lambda name: "load" in name and "state_dict" in name))
        self._classes = classes
        self._stored_names = stored_names
        self._named_in_saving = {name for function in saving for name in _names_in(function.__code__)}
        self._named_in_loading = {name for function in loading for name in _names_in(function.__code__)}
        self._assignments = [each for function in loading for each in _assignments_in(function.__code__)]

    def saves_and_loads(self, name: str) -> bool:
        """Tell whether both sides use the attribute. If it holds an object, they may take only a part of that."""
        return self._saves(name) and name in self._named_in_loading

    def restores_whole(self, name: str) -> bool:
        """Tell whether loading sets the attribute, to what was saved of it or to something worked out from that."""
        if name in self._stored_names and self._named_in_loading & _SETS_BY_NAME:
            return True
        return any(assigned == name and self._comes_from_the_file(uses) for assigned, uses in self._assignments)

    def _saves(self, name: str) -> bool:
        return name in self._named_in_saving or name in self._stored_names

    def _comes_from_the_file(self, uses: set[str]) -> bool:
        """An assignment that uses none of these only resets the attribute, as `self.window = []` does."""
        return _A_LOCAL in uses or any(self._saves(name) or _members(self._classes, name) for name in uses)


class _Access(NamedTuple):
    """What one function does with one attribute."""

    reads_first: bool
    writes: bool
    always_writes: bool


class AttributeUse:
    """How an object's methods and forward hooks use one of its attributes."""

    def __init__(self, owner: object, name: str) -> None:
        classes = [type(owner)]
        hooks = _hooks([owner], lambda hooks_name: hooks_name.startswith("_forward"))
        # Making, saving and loading an object are no part of a step.
        others = {"__init__", "__repr__", "extra_repr", *_SAVING, *_LOADING}
        methods = {method for base in _own_bases(type(owner)) for method in vars(base)} - others
        self._in_any = [_access(function.__code__, name) for function in _members(classes, *methods) + hooks]
        self._in_forward = [_access(function.__code__, name) for function in _members(classes, "forward") + hooks]

    def is_carried_on(self) -> bool:
        """Tell whether some method reads the value of an earlier call, and then replaces it."""
        return any(access.reads_first and access.writes for access in self._in_any)

    def is_carried_on_at_every_call(self) -> bool:
        """A cache is not, since it is written only when it does not have the answer."""
        return any(access.reads_first and access.always_writes for access in self._in_any)

    def is_only_an_output(self) -> bool:
        """Tell whether each forward pass writes it, and nothing reads the value of an earlier pass."""
        is_read = any(access.reads_first for access in self._in_any)
        return not is_read and any(access.always_writes for access in self._in_forward)


def _own_bases(owner_class: type) -> list[type]:
    """Leave out the bases whose saving the handlers know already."""
    return [base for base in owner_class.__mro__ if base not in (object, nn.Module, Optimizer)]


def _members(classes: Iterable[type], *names: str) -> list[FunctionType]:
    """Return the functions behind these methods and properties, overridden ones included."""
    bases = [base for each in classes for base in _own_bases(each)]
    return [function for base in bases for name in names for function in _functions_in(vars(base).get(name))]


def _hooks(objects: Iterable[object], is_wanted: Callable[[str], bool]) -> list[FunctionType]:
    """Return the functions in some attributes of the objects. An attribute holds a table of hooks, or one function."""
    functions = []
    for each in objects:
        for name, value in attributes_of(each).items():
            if not is_wanted(name):
                continue
            hooks = [value]
            if isinstance(value, dict):
                hooks = list(value.values())
            functions += [function for hook in hooks for function in _functions_in(hook)]
    return functions


def _functions_in(member: Any) -> list[FunctionType]:
    """See through properties, bound methods, partial functions, decorators and torch's wrapper of a hook."""
    if isinstance(member, FunctionType):
        return [function for function in {member, inspect.unwrap(member)} if isinstance(function, FunctionType)]
    if not (callable(member) or isinstance(member, property | classmethod)) or isinstance(member, type | nn.Module):
        return []
    inner = [getattr(member, name, None) for name in ("fget", "fset", "__func__", "func", "hook")]
    inner += [vars(base).get("__call__") for base in type(member).__mro__]
    functions = [getattr(each, "__func__", each) for each in inner]
    return [function for each in functions if isinstance(each, FunctionType) for function in _functions_in(each)]


def _reachable(classes: Sequence[type], methods: Sequence[str], hooks: list[FunctionType]) -> set[FunctionType]:
    """Return the methods and hooks, with the other methods and the functions of the same file that they name."""
    found: set[FunctionType] = set()
    waiting = _members(classes, *methods) + hooks
    while waiting:
        function = waiting.pop()
        if function in found:
            continue
        found.add(function)
        # Loading may well call `state_dict`, but that says nothing of what it loads.
        names = _names_in(function.__code__) - {"__init__", *_SAVING, *_LOADING}
        waiting += _members(classes, *names)
        for name in names:
            helper = function.__globals__.get(name)
            if isinstance(helper, FunctionType) and helper.__module__ == function.__module__:
                waiting.append(helper)
    return found


def _names_in(code: CodeType) -> set[str]:
    """Return the attributes, globals and strings that the code mentions."""
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names |= _names_in(constant)
        elif isinstance(constant, tuple | frozenset):
            names.update(item for item in constant if isinstance(item, str))
        elif isinstance(constant, str):
            names.add(constant)
    return names


def _assignments_in(code: CodeType) -> Iterator[tuple[str, set[str]]]:
    """Yield each attribute that the code assigns, with the attributes and variables that the statement uses."""
    line_starts = dict(dis.findlinestarts(code))
    uses: set[str] = set()
    may_have_ended = False
    for instruction in dis.get_instructions(code):
        operation, argument = instruction.opname, instruction.argval
        if may_have_ended and instruction.offset in line_starts:
            uses = set()
        may_have_ended = operation.startswith(("STORE_", "POP_"))
        if operation == "STORE_ATTR":
            yield argument, uses
        elif operation in ("LOAD_ATTR", "LOAD_METHOD"):
            uses.add(argument)
        elif "LOAD_FAST" in operation or operation == "LOAD_DEREF":
            variables = argument
            if isinstance(argument, str):  # from Python 3.13, one instruction may load two
                variables = (argument,)
            if set(variables) - set(code.co_varnames[:1]):
                uses.add(_A_LOCAL)


def _access(code: CodeType, name: str) -> _Access:
    reads_first = writes = always_writes = False
    if name not in code.co_names and name not in code.co_consts:
        return _Access(reads_first, writes, always_writes)
    optional_until: float = 0
    for instruction in dis.get_instructions(code):
        if instruction.opcode in _JUMPS:
            optional_until = max(optional_until, instruction.argval)
        elif instruction.opname.startswith("RETURN"):
            optional_until = float("inf")
        elif not isinstance(instruction.argval, str) or instruction.argval != name:
            continue
        elif instruction.opname == "STORE_ATTR":
            writes = True
            always_writes = always_writes or instruction.offset >= optional_until
        elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_CONST"):  # a constant, as for `getattr`
            reads_first = reads_first or not always_writes
    return _Access(reads_first, writes, always_writes)
