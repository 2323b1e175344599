"""Reading from an object's code which attributes it saves, loads, reads and writes.

Only the bytecode is read. Running `load_state_dict` to find out would change the object, and a save must not.
"""

import dis
import inspect
import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from torch import nn
from torch.optim import Optimizer

from torchkeep.state.instances import attributes_of
from torchkeep.state.unsaved_marks import PLAIN

_SAVING = ("state_dict", "_save_to_state_dict", "get_extra_state", "on_save_checkpoint")
_LOADING = ("load_state_dict", "_load_from_state_dict", "set_extra_state", "on_load_checkpoint", "__setstate__")
_NO_PART_OF_A_STEP = frozenset({"__init__", "__repr__", "extra_repr", *_SAVING, *_LOADING})
_MOST_CALLS_DEEP = 4
_SETS_BY_NAME = frozenset({"__dict__", "__setattr__", "setattr", "vars"})
_FORM = frozenset({"device", "dim", "dtype", "ndim", "numel", "shape", "size"})
_CASTS = frozenset({"to", "type", "type_as"})
_PUTS = frozenset({"__setitem__", "add", "append", "extend", "setdefault", "update"})
_MAKES_A_TABLE = re.compile("arange|eye|linspace|tri[lu]_?|generate_square_subsequent_mask")
_DRAWS = re.compile("rand(n|int|perm)?(_like)?|(normal|uniform|bernoulli)_?|multinomial")
_IS_NOT_REPEATABLE = re.compile("rand|normal|uniform|bernoulli|multinomial|dropout|empty")
_PURE_GLOBALS = frozenset({"torch", "nn", "math", "bool", "float", "int", "len", "max", "min", "range"})

_KINDS = {
    "attribute": "LOAD_(SUPER_)?(ATTR|METHOD)",
    "local": "LOAD_(FAST|DEREF).*",
    "global": "LOAD_GLOBAL",
    "constant": "LOAD_(CONST|SMALL_INT)",
    "item": "BINARY_SUBSCR",
    "call": "CALL(_FUNCTION.*|_METHOD|_KW)?",
    "set attribute": "STORE_ATTR",
    "set local": "STORE_(FAST|DEREF).*",
    "set item": "STORE_SUBSCR",
    "discard": "POP_TOP",
    "test for None": "POP_JUMP.*NONE",
    "jump": ".*JUMP.*|FOR_ITER",
    "return": "RETURN_(VALUE|CONST)",
    "": "COPY|DUP_TOP|EXTENDED_ARG|KW_NAMES|NOP|NOT_TAKEN|PRECALL|PUSH_NULL|TO_BOOL",
}
"""The instructions that matter, under names that hold for every version of Python. The last are left out."""
_JUMPS = ("jump", "test for None")
_ENDS = ("set attribute", "set local", "set item", "discard", "return", *_JUMPS)


class _Operation(NamedTuple):
    kind: str
    argument: Any
    offset: int
    stack_effect: int
    is_on_self: bool
    """Whether it follows a load of the function's first argument."""

    def is_attribute(self, names: Collection[str]) -> bool:
        return self.kind == "attribute" and self.argument in names


_NOTHING = _Operation("other", None, 0, 0, False)


class SavingCode:
    """The code that saves and loads some objects, each of which holds the next.

    Args:
        stored_names: The keys of what the first object has just stored, at any depth.
        is_under_lightning: Whether the hooks of a `LightningModule` are called too.
    """

    def __init__(self, objects: Sequence[object], stored_names: Collection[str], is_under_lightning: bool) -> None:
        saving, loading = set(_SAVING), set(_LOADING)
        if not is_under_lightning:
            saving.remove("on_save_checkpoint")
            loading.remove("on_load_checkpoint")
        self._classes = classes = [type(each) for each in objects]
        self._saving = _reachable(classes, saving, _hooks(objects, lambda it: "state_dict" in it and "load" not in it))
        self._loading = _reachable(classes, loading, _hooks(objects, lambda it: "load" in it and "state_dict" in it))
        self._stored_names = stored_names
        self._saved_names = {*stored_names, *(name for each in self._saving for name in _names_in(each.__code__))}

    def saves_and_loads(self, owner: object, name: str) -> bool:
        """Tell whether both sides use the attribute. If it holds an object, they may take only a part of that."""
        is_saved = name in self._stored_names or name in self._names_about(owner, self._saving)
        return is_saved and name in self._names_about(owner, self._loading)

    def restores_whole(self, owner: object, name: str) -> bool:
        """Tell whether loading sets the attribute, to what was saved of it or to something worked out from that."""
        if name in self._stored_names and self._names_about(owner, self._loading) & _SETS_BY_NAME:
            return True
        for function in self._loading:
            is_anothers = self._is_method_of_another(function, owner)
            for statement in _statements(function.__code__):
                stores = [each for each in statement if each.kind == "set attribute" and each.argument == name]
                is_set = any(not (is_anothers and each.is_on_self) for each in stores)
                if is_set and self._comes_from_the_file(statement):
                    return True
        return False

    def only_keys_saved(self, name: str) -> set[object] | None:
        """Return the keys that saving takes from a dict, or `None` unless it takes single keys and nothing else."""
        keys = set()
        for function in self._saving:
            for operation, second, third in _with_next_two(_operations(function.__code__)):
                if operation.is_attribute([name]):
                    if (second.kind, third.kind) != ("constant", "item"):
                        return None
                    keys.add(second.argument)
        return keys or None

    def keys_worked_out(self, name: str) -> set[object]:
        """Return the keys of a dict that loading sets from what was saved."""
        keys = set()
        for statement in (each for function in self._loading for each in _statements(function.__code__)):
            target, key, store = [_NOTHING, _NOTHING, *statement][-3:]
            if target.is_attribute([name]) and store.kind == "set item" and self._comes_from_the_file(statement[:-3]):
                keys.add(key.argument)
        return keys

    def _names_about(self, owner: object, functions: Iterable[FunctionType]) -> set[str]:
        """Return the names that may mean an attribute of this object, and not one that its holder calls the same."""
        names: set[str] = set()
        for function in functions:
            mentioned = _names_in(function.__code__)
            if self._is_method_of_another(function, owner):
                operations = [each for each in _operations(function.__code__) if not each.is_on_self]
                of_others = {each.argument for each in operations if each.kind.endswith(("attribute", "global"))}
                if not of_others & {"getattr", *_SETS_BY_NAME}:  # so its strings are only keys
                    mentioned = of_others
            names |= mentioned
        return names

    def _is_method_of_another(self, function: FunctionType, owner: object) -> bool:
        is_method = function in _members(self._classes, function.__name__)
        return is_method and function not in _members([type(owner)], function.__name__)

    def _comes_from_the_file(self, statement: Sequence[_Operation]) -> bool:
        """It does not if it resets the attribute, as `self.window = []` does, or asks for a key that is never saved."""
        keys = [
            operation.argument
            for before, operation, after in _with_next_two(statement)
            if operation.kind == "constant" and (before.is_attribute(["get", "pop"]) or after.kind == "item")
        ]
        texts = [key.rpartition(".")[2] for key in keys if isinstance(key, str)]
        if texts and self._saved_names.isdisjoint(texts):
            return False
        if any(each.kind == "local" and not after.is_on_self for each, after in pairwise(statement)):
            return True
        used = [each.argument for each in statement if each.kind == "attribute"]
        return any(name in self._saved_names or _members(self._classes, name) for name in used)


@dataclass
class Usage:
    """What one call of a function, with the methods that it calls, does with one attribute."""

    reads_earlier: bool = False
    """It may use the value that an earlier call left."""
    tests_earlier: bool = False
    """It may ask whether there is such a value, or for its shape."""
    writes: bool = False
    appends: bool = False
    always_replaces: bool = False
    replaces_in_training: bool = False
    """It always does, unless a test of `training` skips that."""
    carries_on: bool = False
    """It reads the earlier value, and then writes."""
    accumulates: bool = False
    """One statement works the new value out from the earlier one."""


class AttributeUse:
    """How an object's methods and forward hooks use one of its attributes.

    Args:
        is_hook: Whether the object is behind a hook, so that any of its methods may be what a forward pass calls.
    """

    def __init__(self, owner: object, name: str, is_hook: bool) -> None:
        self._owner, self._name = owner, name
        classes = [type(owner)]
        hooks = _hooks([owner], lambda hooks_name: hooks_name.startswith("_forward"))
        names = {method for base in _own_bases(type(owner)) for method in vars(base)} - _NO_PART_OF_A_STEP
        self._functions = _members(classes, *names) + hooks
        self._called: set[FunctionType] = set()
        self._helpers: dict[FunctionType, set[FunctionType]] = {}
        forward = []
        if is_hook:
            forward = self._functions
        elif isinstance(owner, nn.Module):
            forward = _members(classes, "forward", "training_step") + hooks
        self.in_forward = [self._usage(function, ()) for function in forward]
        self._in_forward_pass = set(self._called)
        others = [function for function in self._functions if function not in self._called]
        self.anywhere = self.in_forward + [self._usage(function, ()) for function in others]

    def is_a_table_built_on_demand(self) -> bool:
        """Tell whether it is made when it is missing or too small, from nothing but sizes and settings."""
        writers = [usage for usage in self.anywhere if usage.writes]
        are_tables = [is_table for function in self._functions for is_table in self._writes_of_tables(function)]
        return bool(are_tables) and all(are_tables) and all(usage.tests_earlier for usage in writers)

    def keeps_data(self) -> bool:
        """Tell whether a forward pass stores its input or a random draw there, which no later pass could make again."""
        return any(self._stores_data(function) for function in self._in_forward_pass)

    def _usage(self, function: FunctionType, callers: tuple[FunctionType, ...]) -> Usage:
        reached = self._reached_from(function, _MOST_CALLS_DEEP - len(callers))
        if not any(self._name in _mentions(each.__code__) for each in reached):  # as most of a model's methods do not
            self._called |= reached
            return Usage()
        self._called.add(function)
        usage, name = Usage(), self._name
        branch_ends: dict[float, bool] = {}  # for each, whether its branch tests anything but `training`
        replaced_until: float = 0
        calls: list[Usage] = []
        has_just_read = False
        before = _NOTHING
        for operation, second, third in _with_next_two(_operations(function.__code__)):
            is_earlier = operation.offset >= replaced_until
            done = []
            is_form_of_another = name in _FORM and operation.kind == "attribute" and not operation.is_on_self
            if isinstance(operation.argument, str) and operation.argument == name and not is_form_of_another:
                done = [_usage_at(operation, second, third)]
                has_just_read |= is_earlier and done[0].reads_earlier and not second.is_attribute(_CASTS)
            elif operation.kind in ("attribute", "global") and len(callers) < _MOST_CALLS_DEEP:
                helpers = set(self._helpers_named_by(operation, function)) - {function, *callers}
                calls += [self._usage(helper, (*callers, function)) for helper in helpers]
            if operation.kind in _ENDS:  # a call comes after its arguments, and before its result is stored
                done, calls = calls + done, []
            for each in done:
                branch_ends = {end: is_test for end, is_test in branch_ends.items() if end > operation.offset}
                if operation.offset >= replaced_until:
                    usage.reads_earlier |= each.reads_earlier
                    usage.tests_earlier |= each.tests_earlier
                    usage.carries_on |= each.carries_on or (usage.reads_earlier and each.writes)
                    usage.accumulates |= each.accumulates or (has_just_read and each.writes)
                usage.writes |= each.writes
                usage.appends |= each.appends
                usage.always_replaces |= each.always_replaces and not branch_ends
                usage.replaces_in_training |= each.replaces_in_training and not any(branch_ends.values())
                if each.always_replaces:
                    replaced_until = max(replaced_until, min(branch_ends, default=math.inf))
            if operation.kind in _JUMPS:
                branch_ends[operation.argument] = not before.is_attribute(["training"])
            elif operation.kind == "return":
                branch_ends[math.inf] = True
            has_just_read &= operation.kind not in _ENDS
            before = operation
        return usage

    def _reached_from(self, function: FunctionType, most_calls: int) -> set[FunctionType]:
        """Return the function, and those that it leads to in so many calls."""
        reached = latest = {function}
        for _ in range(most_calls):
            latest = {helper for each in latest for helper in self._helpers_of(each)} - reached
            reached = reached | latest
        return reached

    def _helpers_of(self, function: FunctionType) -> set[FunctionType]:
        if function not in self._helpers:
            operations = _operations(function.__code__)
            self._helpers[function] = {
                helper for each in operations for helper in self._helpers_named_by(each, function)
            }
        return self._helpers[function]

    def _helpers_named_by(self, operation: _Operation, caller: FunctionType) -> list[FunctionType]:
        """Return the owner's methods of that name, or the global function if it mentions the attribute."""
        if operation.kind == "attribute" and operation.is_on_self and operation.argument not in _NO_PART_OF_A_STEP:
            return _members([type(self._owner)], operation.argument)
        if operation.kind == "global" and self._name not in _FORM:
            function = caller.__globals__.get(operation.argument)
            if isinstance(function, FunctionType):
                return [each for each in _functions_in(function) if self._name in each.__code__.co_names]
        return []

    def _stores_data(self, function: FunctionType) -> bool:
        from_input = set(inspect.getargs(function.__code__).args[1:2])
        kept: set[str] = set()
        for statement in _statements(function.__code__):
            used = {
                each.argument
                for each, after, _ in _with_next_two(statement)
                if each.kind == "local" and not after.is_attribute(_FORM)
            }
            methods = [each.argument for each in statement if each.kind == "attribute"]
            is_data = bool(used & kept or (used & from_input and "detach" in methods))
            is_data |= any(map(_DRAWS.fullmatch, methods))
            # What is put under a key that varies may well be the one answer for that key.
            target, key, store = [_NOTHING, _NOTHING, *statement][-3:]
            is_put = target.is_attribute([self._name]) and (key.kind, store.kind) == ("constant", "set item")
            if is_data and (is_put or _sets(statement, self._name)):
                return True
            changed = {each.argument for each in statement if each.kind == "set local"}
            if is_data:
                kept |= changed
            elif used & from_input:
                from_input |= changed
        return False

    def _writes_of_tables(self, function: FunctionType) -> Iterator[bool]:
        """For each assignment to the attribute, yield whether it is of a mask or a table that no data goes into."""
        code = function.__code__
        arguments = inspect.getargs(code)
        from_data = {*arguments.args[1:], arguments.varargs, arguments.varkw, *code.co_freevars}
        for statement, is_table in self._tables_in(code, from_data, may_call=True):
            if _sets(statement, self._name):
                yield is_table

    def _returns_a_table(self, method: str) -> bool:
        """Tell whether a method of the owner's makes one, given that no data goes into its arguments."""
        returned = [
            is_table
            for function in _members([type(self._owner)], method)
            for statement, is_table in self._tables_in(function.__code__, {*function.__code__.co_freevars})
            if statement[-1].kind == "return"
        ]
        return bool(returned) and all(returned)

    def _tables_in(
        self, code: CodeType, from_data: set[str | None], may_call: bool = False
    ) -> Iterator[tuple[list[_Operation], bool]]:
        """Yield each statement, and whether it makes a table that nothing of the variables `from_data` goes into."""
        settings = attributes_of(self._owner)
        tables: set[str] = set()
        for statement in _statements(code):
            uses_data = is_table = False
            for before, (kind, argument, _, _, is_on_self), after in _with_next_two([_NOTHING, *statement]):
                is_only_measured = after.is_attribute(_FORM) or (before.kind, before.argument) == ("global", "len")
                if kind == "local":
                    uses_data |= argument in from_data and not is_only_measured
                    is_table |= argument in tables
                elif kind == "global":
                    uses_data |= argument not in _PURE_GLOBALS
                elif kind == "attribute" and is_on_self and may_call and self._returns_a_table(argument):
                    is_table = True
                elif kind == "attribute" and is_on_self:
                    is_setting = argument in settings and type(settings[argument]) in PLAIN
                    uses_data |= not (is_setting or is_only_measured or _is_test_for_none(after))
                elif kind == "attribute":
                    uses_data |= bool(_IS_NOT_REPEATABLE.search(argument))
                    is_table |= bool(_MAKES_A_TABLE.fullmatch(argument))
            changed = {each.argument for each in statement if each.kind == "set local"}
            if statement[-1].kind in ("set item", "discard"):  # it may change any of its variables in place
                changed = {each.argument for each in statement if each.kind == "local"} - {*code.co_varnames[:1]}
            if uses_data:
                from_data |= changed
            elif is_table:
                tables |= changed
            yield statement, is_table and not uses_data


def _sets(statement: Iterable[_Operation], name: str) -> bool:
    return any(each.kind == "set attribute" and each.argument == name for each in statement)


def _usage_at(operation: _Operation, second: _Operation, third: _Operation) -> Usage:
    """Return what an operation that names an attribute does with it, going by the two that follow."""
    if operation.kind == "set attribute" or (operation.kind == "attribute" and second.is_attribute(["clear"])):
        return Usage(writes=True, always_replaces=True, replaces_in_training=True)
    if operation.kind == "constant" and operation.is_on_self:  # as for `getattr` and `hasattr`
        return Usage(reads_earlier=True, tests_earlier=True)
    if operation.kind == "constant":  # it may be a key of `vars(self)`
        return Usage(reads_earlier=second.kind == "item")
    if operation.kind != "attribute":
        return Usage()
    if second.is_attribute(_PUTS) or (second.kind in ("constant", "local") and third.kind == "set item"):
        return Usage(writes=True, appends=second.is_attribute(_PUTS - {"__setitem__"}))
    if second.is_attribute(_FORM) or _is_test_for_none(second):
        return Usage(tests_earlier=True)
    return Usage(reads_earlier=True)


def _is_test_for_none(operation: _Operation) -> bool:
    return operation.kind == "test for None" or (operation.kind == "constant" and operation.argument is None)


def first_use_by_holder(holder: object, way: str, name: str) -> str | None:
    """Say what a forward pass does first with the object under `way`: "read" or "set" its attribute, or "called"."""
    for function in _members([type(holder)], "forward", "training_step"):
        if use := _first_use(function, type(holder), way, name, ()):
            return use
    return None


def _first_use(function: FunctionType, owner: type, way: str, name: str, callers: tuple[object, ...]) -> str | None:
    depth = None  # of the stack, above the place at which the held object was loaded
    for operation, after, _ in _with_next_two(_operations(function.__code__)):
        if depth is not None:
            depth += operation.stack_effect
            if operation.kind.endswith("attribute") and operation.argument == name and not operation.is_on_self:
                return {"attribute": "read", "set attribute": "set"}[operation.kind]
            if operation.kind == "call" and (depth <= 0 or after.kind in _ENDS):
                return "called"
        elif operation.is_on_self and (operation.is_attribute([way]) or way.isdigit()):
            depth = 0
        if operation.kind == "attribute" and operation.is_on_self:
            for helper in set(_members([owner], operation.argument)) - {function, *callers}:
                if use := _first_use(helper, owner, way, name, (*callers, function)):
                    return use
    return None


def names_used_by(owner: object, *methods: str) -> set[str]:
    """Return the attributes, globals and strings that these methods mention, or any that they call."""
    return {name for function in _reachable([type(owner)], methods, []) for name in _names_in(function.__code__)}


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


def _reachable(classes: Sequence[type], methods: Collection[str], hooks: list[FunctionType]) -> set[FunctionType]:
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


@lru_cache(maxsize=1024)
def _statements(code: CodeType, self_name: str | None = None) -> list[list[_Operation]]:
    """Return the code's operations, statement by statement. Those of a comprehension stand where it is made."""
    self_name = self_name or next(iter(code.co_varnames), None)
    line_starts = dict(dis.findlinestarts(code))
    statements: list[list[_Operation]] = [[]]
    last, effect = _NOTHING, 0
    for instruction in dis.get_instructions(code):
        is_complete = last.kind.startswith("set") and sum(each.stack_effect for each in statements[-1]) <= 0
        if is_complete or (last.kind in _ENDS and instruction.offset in line_starts):
            statements.append([])
        effect += dis.stack_effect(instruction.opcode, instruction.arg, jump=False)
        for kind, argument in _meanings(instruction):
            is_on_self = last.kind == "local" and last.argument == self_name
            last, effect = _Operation(kind, argument, instruction.offset, effect, is_on_self), 0
            statements[-1].append(last)
            if isinstance(argument, CodeType):
                inner = [each for part in _statements(argument, self_name) for each in part]
                wanted = [each for each in inner if each.kind not in ("return", *_JUMPS)]
                statements[-1] += [each._replace(offset=last.offset, stack_effect=0) for each in wanted]
    return [statement for statement in statements if statement]


def _meanings(instruction: dis.Instruction) -> list[tuple[str, Any]]:
    name, argument = instruction.opname, instruction.argval
    if name == "BINARY_OP" and instruction.argrepr == "[]":
        return [("item", None)]
    if "_FAST" in name and isinstance(argument, tuple):  # from Python 3.13, one instruction may do two things
        kinds = [{"LOAD": "local", "STORE": "set local"}[word] for word in re.findall("LOAD|STORE", name)]
        return list(zip(kinds, argument, strict=True))
    kind = _kind_of_instruction(name)
    if not kind:
        return []
    return [(kind, argument)]


@lru_cache(maxsize=256)
def _kind_of_instruction(name: str) -> str:
    return next((kind for kind, pattern in _KINDS.items() if re.fullmatch(pattern, name)), "other")


def _operations(code: CodeType) -> list[_Operation]:
    return [operation for statement in _statements(code) for operation in statement]


@lru_cache(maxsize=1024)
def _mentions(code: CodeType) -> frozenset[str]:
    """Return the names and strings that the code's operations have."""
    return frozenset(each.argument for each in _operations(code) if isinstance(each.argument, str))


def _with_next_two(operations: Sequence[_Operation]) -> Iterator[tuple[_Operation, _Operation, _Operation]]:
    padded = [*operations, _NOTHING, _NOTHING]
    return zip(padded, padded[1:], padded[2:], strict=False)
