"""Turns a pickle's opcodes into a graph of what they would have done. Nothing from the file is called or hashed."""

import codecs
import pickletools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from torchkeep.errors import TorchkeepError, UnsupportedError
from torchkeep.foreign.parsing import damaged, ends_early
from torchkeep.storage.store import Reader

MAX_OPCODES = 50_000_000
_MAX_NAME = 1000
_PYTHON_2_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}


@dataclass(eq=False, repr=False, slots=True)
class Name:
    """A node for a class, function or constant that the pickle names, as "package.module.name"."""

    text: str


@dataclass(eq=False, repr=False, slots=True)
class Call:
    """A node for the object that `maker(*args)` would return, with what the pickle then puts into it.

    Dicts and sets are `Call`s too, so that their keys need not be hashed.
    """

    maker: Any
    args: tuple[Any, ...] = ()
    state: Any = None
    items: list[Any] = field(default_factory=list)
    pairs: list[Any] = field(default_factory=list)
    """Keys and values in turn."""


@dataclass(eq=False, repr=False)
class Deferred:
    """A node whose value is not known until the whole pickle has been read."""

    make_value: Callable[[], Any]


@dataclass(frozen=True, repr=False)
class PickleGraph:
    """One pickle. Its nodes are the classes above, lists, tuples and plain values, and they may form cycles."""

    root: Any
    names: frozenset[str]
    """The text of every `Name` in it."""
    size: int
    """The length of the pickle, in bytes."""


DICT = Name("builtins.dict")
_SET = Name("builtins.set")
_FROZENSET = Name("builtins.frozenset")


def read_graph(file: BinaryIO, reader: Reader, resolve: Callable[[Any], Any] | None = None) -> PickleGraph:
    """Read one pickle from `file`, which wraps `reader`, and leave the file's position just after it.

    A pickle refers to data outside itself by persistent ids. `resolve` returns the node for such an id.
    """
    start = file.tell()
    machine = _Machine(resolve or _unresolved)
    try:
        finished = machine.run(file)
    except TorchkeepError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, Warning):
        # joblib puts each array's bytes between the opcodes.
        if "joblib.numpy_pickle.NumpyArrayWrapper" in machine.names:
            raise UnsupportedError(
                f"{reader.location} was written by joblib, which torchkeep does not read. "
                "If you trust it, load it with joblib and save it again with torch.save."
            ) from None
        if file.tell() >= reader.size:
            raise ends_early(reader.location) from None
        raise damaged(reader.location, f"its pickle makes no sense at byte {file.tell():,}") from None
    if not finished:
        raise UnsupportedError(
            f"{reader.location} has a pickle of more than {MAX_OPCODES:,} steps. Save long lists as tensors."
        )
    return PickleGraph(machine.result, frozenset(machine.names), file.tell() - start)


def _unresolved(persistent_id: Any) -> Call:
    return Call(Name("pickle.PersistentId"), (persistent_id,))


def _decode_python_2_string(data: bytes) -> str:
    # It may be text or bytes. This reads text rightly, and gives bytes back exactly when encoded the same way.
    return data.decode("utf-8", "surrogateescape")


def _read_quoted_string(file: BinaryIO) -> str:
    between_quotes = file.readline().rstrip()[1:-1]
    unescaped, _ = codecs.escape_decode(between_quotes)
    return _decode_python_2_string(unescaped)  # type: ignore[arg-type, unused-ignore]


def _read_long_string(file: BinaryIO) -> str:
    return _decode_python_2_string(pickletools.read_string4(file).encode("latin-1"))


def _read_short_string(file: BinaryIO) -> str:
    return _decode_python_2_string(pickletools.read_bytes1(file))


def _read_module_and_name(file: BinaryIO) -> tuple[str, str]:
    module = file.readline(_MAX_NAME)[:-1].decode()
    name = file.readline(_MAX_NAME)[:-1].decode()
    return module, name


_OWN_ARGUMENT_READERS: dict[str, Callable[[BinaryIO], Any]] = {
    "STRING": _read_quoted_string,
    "BINSTRING": _read_long_string,
    "SHORT_BINSTRING": _read_short_string,
    "GLOBAL": _read_module_and_name,
    "INST": _read_module_and_name,
}
_LITERALS = (
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"),
    *("STRING", "BINSTRING", "SHORT_BINSTRING", "BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"),
    *("UNICODE", "SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8"),
)
_TREATED_AS = {
    **dict.fromkeys(_LITERALS, "LITERAL"),
    "BINPUT": "PUT",
    "LONG_BINPUT": "PUT",
    "BINGET": "GET",
    "LONG_BINGET": "GET",
    "NEWOBJ": "REDUCE",
}
"""Opcodes that do the same to the graph, once their argument has been read, share a name."""


def _opcode_table() -> dict[bytes, tuple[str, Any]]:
    """Map each opcode's byte to its name, and to the function that reads its argument if it has one."""
    table = {}
    for opcode in pickletools.opcodes:
        read_argument = None
        if opcode.arg is not None:
            read_argument = _OWN_ARGUMENT_READERS.get(opcode.name, opcode.arg.reader)
        table[opcode.code.encode("latin-1")] = _TREATED_AS.get(opcode.name, opcode.name), read_argument
    return table


_OPCODES = _opcode_table()
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_TUPLE_LENGTHS = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


class _Machine:
    """Pickle's stack machine, working on nodes. Opcodes that make no sense raise one of Python's own errors."""

    def __init__(self, resolve: Callable[[Any], Any]) -> None:
        self.result: Any = None
        self.names: set[str] = set()
        self._resolve = resolve
        self._stack: list[Any] = []
        self._marks: list[int] = []

    def run(self, file: BinaryIO) -> bool:
        """Follow the opcodes, and return whether the pickle ended within `MAX_OPCODES`.

        Most of the time of reading a pickle is spent in this loop, so the commonest opcodes are handled without a call.
        """
        stack = self._stack
        memo: dict[int, Any] = {}
        for _ in range(MAX_OPCODES):
            opcode, read_argument = _OPCODES[file.read(1)]
            argument: Any = read_argument(file) if read_argument else None
            if opcode == "LITERAL":
                stack.append(argument)
            elif opcode == "PUT":
                memo[argument] = stack[-1]
            elif opcode == "GET":
                stack.append(memo[argument])
            elif opcode == "MEMOIZE":
                memo[len(memo)] = stack[-1]
            elif opcode == "MARK":
                self._marks.append(len(stack))
            elif opcode in _CONSTANTS:
                stack.append(_CONSTANTS[opcode])
            elif opcode == "STOP":
                self.result = stack.pop()
                return True
            else:
                self._apply(opcode, argument)
        return False

    def _apply(self, opcode: str, argument: Any) -> None:
        """Carry out any other opcode. The cases are tried in turn, so the commonest come first."""
        stack = self._stack
        match opcode:
            case "TUPLE":
                stack.append(tuple(self._pop_to_mark()))
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(self._pop(_TUPLE_LENGTHS[opcode])))
            case "REDUCE":
                maker, args = self._pop(2)
                stack.append(_call_node(maker, args))
            case "BINPERSID":
                stack.append(self._resolve(stack.pop()))
            case "SETITEM":
                pair = self._pop(2)
                stack[-1].pairs.extend(pair)
            case "SETITEMS":
                pairs = self._pop_to_mark()
                stack[-1].pairs.extend(pairs)
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = self._pop(1) if opcode == "APPEND" else self._pop_to_mark()
                if type(stack[-1]) is list:
                    stack[-1].extend(items)
                else:
                    stack[-1].items.extend(items)
            case "EMPTY_DICT":
                stack.append(Call(DICT))
            case "DICT":
                stack.append(Call(DICT, pairs=self._pop_to_mark()))
            case "EMPTY_LIST":
                stack.append([])
            case "LIST":
                stack.append(self._pop_to_mark())
            case "BUILD":
                state = stack.pop()
                if type(stack[-1]) is not Call:
                    raise TypeError
                stack[-1].state = state
            case "GLOBAL":
                stack.append(self._name_node(*argument))
            case "STACK_GLOBAL":
                stack.append(self._name_node(*self._pop(2)))
            case "EMPTY_SET":
                stack.append(Call(_SET))
            case "FROZENSET":
                stack.append(Call(_FROZENSET, items=self._pop_to_mark()))
            case "NEWOBJ_EX":
                maker, args, keywords = self._pop(3)
                stack.append(_call_node(maker, args))
                stack[-1].state = keywords
            case "INST":
                stack.append(Call(self._name_node(*argument), tuple(self._pop_to_mark())))
            case "OBJ":
                maker, *args = self._pop_to_mark()
                stack.append(Call(maker, tuple(args)))
            case "PERSID":
                stack.append(self._resolve(argument))
            case "EXT1" | "EXT2" | "EXT4":
                stack.append(self._name_node("copyreg", f"extension_{argument}"))
            case "POP":
                mark_is_on_top = self._marks and self._marks[-1] == len(stack)
                if mark_is_on_top:
                    self._marks.pop()
                else:
                    stack.pop()
            case "POP_MARK":
                self._pop_to_mark()
            case "DUP":
                stack.append(stack[-1])
            case "PROTO" | "FRAME" | "READONLY_BUFFER":
                pass
            case _:
                raise ValueError

    def _pop_to_mark(self) -> list[Any]:
        return self._pop(len(self._stack) - self._marks.pop())

    def _pop(self, count: int) -> list[Any]:
        """Take nodes off the stack, and return them in the order in which they were pushed."""
        if not 0 <= count <= len(self._stack):
            raise IndexError
        start = len(self._stack) - count
        nodes = self._stack[start:]
        del self._stack[start:]
        return nodes

    def _name_node(self, module: Any, name: Any) -> Name:
        if not all(type(part) is str and 0 < len(part) < _MAX_NAME for part in (module, name)):
            raise ValueError
        text = f"{_PYTHON_2_MODULES.get(module, module)}.{name}"
        self.names.add(text)
        return Name(text)


def _call_node(maker: Any, args: Any) -> Call:
    if type(args) is not tuple:
        raise TypeError
    # Older protocols spell "an instance of this class" as a call to one of these two functions.
    if type(maker) is Name and maker.text == "copyreg.__newobj__":
        return Call(args[0], args[1:])
    if type(maker) is Name and maker.text == "copyreg._reconstructor":
        kind, _base, contents = args
        return _reconstructed_node(kind, contents)
    return Call(maker, args)


def _reconstructed_node(kind: Any, contents: Any) -> Call:
    """Make the node for an instance of `kind`. `contents` is its value as the built-in type that it derives from."""
    if contents is None:
        return Call(kind)
    if type(contents) is Call and contents.maker is DICT:
        return Call(kind, pairs=list(contents.pairs))
    if type(contents) is list:
        return Call(kind, items=list(contents))
    if type(contents) is tuple:
        return Call(kind, contents)
    return Call(kind, (contents,))
