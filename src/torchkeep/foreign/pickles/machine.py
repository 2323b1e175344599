"""A pickle's opcodes as a graph of what they would have done. Nothing from the file is called or even hashed."""

import codecs
import pickletools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from torchkeep.errors import TorchkeepError, UnsupportedError
from torchkeep.foreign.spans import damaged, ends_early
from torchkeep.storage.store import Reader

MAX_OPCODES = 50_000_000
_MAX_NAME = 1000
_PYTHON_2 = {"__builtin__": "builtins", "copy_reg": "copyreg"}


@dataclass(eq=False, repr=False, slots=True)
class Name:
    """A class, function or constant, as "package.module.name"."""

    text: str


@dataclass(eq=False, repr=False, slots=True)
class Call:
    """An object: what it is made by and from, and what is then put into it. Dicts and sets are these too."""

    maker: Any
    args: tuple[Any, ...] = ()
    state: Any = None
    items: list[Any] = field(default_factory=list)
    pairs: list[Any] = field(default_factory=list)
    """Keys and values in turn."""


@dataclass(frozen=True, repr=False)
class Graph:
    root: Any
    names: frozenset[str]
    size: int
    """Of the pickle, in bytes."""


DICT, _SET, _FROZENSET = Name("builtins.dict"), Name("builtins.set"), Name("builtins.frozenset")


def run(file: BinaryIO, reader: Reader, resolve: Callable[[Any], Any] | None = None) -> Graph:
    """Read one pickle, and leave `file` after it. `resolve` gives the node for a persistent id."""
    start, machine = file.tell(), _Machine(resolve)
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
    return Graph(machine.result, frozenset(machine.names), file.tell() - start)


def _python_2_text(data: bytes) -> str:
    # It may be text or bytes. This reads text rightly, and gives bytes back exactly when encoded the same way.
    return data.decode("utf-8", "surrogateescape")


def _quoted(file: BinaryIO) -> str:
    return _python_2_text(codecs.escape_decode(file.readline().rstrip()[1:-1])[0])  # type: ignore[arg-type, unused-ignore]


def _argument_readers() -> dict[bytes, tuple[str, Any]]:
    readers: dict[str, Any] = {opcode.name: opcode.arg and opcode.arg.reader for opcode in pickletools.opcodes}
    readers["STRING"] = _quoted
    readers["BINSTRING"] = lambda file: _python_2_text(pickletools.read_string4(file).encode("latin-1"))
    readers["SHORT_BINSTRING"] = lambda file: _python_2_text(pickletools.read_bytes1(file))
    readers["GLOBAL"] = readers["INST"] = lambda file: [file.readline(_MAX_NAME)[:-1].decode() for _ in range(2)]
    literals = (
        *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"),
        *("STRING", "BINSTRING", "SHORT_BINSTRING", "BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"),
        *("UNICODE", "SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8"),
    )
    same = dict.fromkeys(literals, "LITERAL") | {"BINPUT": "PUT", "LONG_BINPUT": "PUT", "NEWOBJ": "REDUCE"}
    same |= {"BINGET": "GET", "LONG_BINGET": "GET"}
    return {op.code.encode("latin-1"): (same.get(op.name, op.name), readers[op.name]) for op in pickletools.opcodes}


_OPCODES = _argument_readers()
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_TUPLES = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


class _Machine:
    def __init__(self, resolve: Callable[[Any], Any] | None) -> None:
        self.result: Any = None
        self.names: set[str] = set()
        self._resolve = resolve or (lambda key: Call(Name("pickle.PersistentId"), (key,)))
        self._stack: list[Any] = []
        self._marks: list[int] = []

    def run(self, file: BinaryIO) -> bool:
        """Whether the pickle ended within the limit."""
        stack, memo = self._stack, dict[int, Any]()
        for _ in range(MAX_OPCODES):
            opcode, read_argument = _OPCODES[file.read(1)]
            argument = read_argument(file) if read_argument else None
            if opcode == "LITERAL":
                stack.append(argument)
            elif opcode == "PUT":
                memo[argument or 0] = stack[-1]
            elif opcode == "GET":
                stack.append(memo[argument or 0])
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
                self._step(opcode, argument)
        return False

    def _step(self, opcode: str, argument: Any) -> None:
        stack = self._stack
        match opcode:
            case "TUPLE":
                stack.append(tuple(self._marked()))
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(self._top(_TUPLES[opcode])))
            case "REDUCE":
                stack.append(_call(*self._top(2)))
            case "BINPERSID":
                stack.append(self._resolve(stack.pop()))
            case "SETITEM" | "SETITEMS":
                pairs = self._top(2) if opcode == "SETITEM" else self._marked()
                stack[-1].pairs.extend(pairs)
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = self._top(1) if opcode == "APPEND" else self._marked()
                (stack[-1] if type(stack[-1]) is list else stack[-1].items).extend(items)
            case "EMPTY_DICT" | "DICT":
                stack.append(Call(DICT, pairs=self._marked() if opcode == "DICT" else []))
            case "EMPTY_LIST" | "LIST":
                stack.append(self._marked() if opcode == "LIST" else [])
            case "BUILD":
                state = stack.pop()
                if type(stack[-1]) is not Call:
                    raise TypeError
                stack[-1].state = state
            case "GLOBAL" | "STACK_GLOBAL":
                stack.append(self._name(*(argument or self._top(2))))
            case "EMPTY_SET":
                stack.append(Call(_SET))
            case "FROZENSET":
                stack.append(Call(_FROZENSET, items=self._marked()))
            case "NEWOBJ_EX":
                maker, args, keywords = self._top(3)
                stack.append(_call(maker, args))
                stack[-1].state = keywords
            case "INST":
                stack.append(Call(self._name(*argument), tuple(self._marked())))
            case "OBJ":
                maker, *args = self._marked()
                stack.append(Call(maker, tuple(args)))
            case "PERSID":
                stack.append(self._resolve(argument))
            case "EXT1" | "EXT2" | "EXT4":
                stack.append(self._name("copyreg", f"extension_{argument}"))
            case "POP":
                (self._marks if self._marks and self._marks[-1] == len(stack) else stack).pop()
            case "POP_MARK":
                self._marked()
            case "DUP":
                stack.append(stack[-1])
            case "PROTO" | "FRAME" | "READONLY_BUFFER":
                pass
            case _:
                raise ValueError

    def _marked(self) -> list[Any]:
        return self._top(len(self._stack) - self._marks.pop())

    def _top(self, count: int) -> list[Any]:
        if not 0 <= count <= len(self._stack):
            raise IndexError
        start = len(self._stack) - count
        items = self._stack[start:]
        del self._stack[start:]
        return items

    def _name(self, module: Any, name: Any) -> Name:
        if not all(type(part) is str and 0 < len(part) < _MAX_NAME for part in (module, name)):
            raise ValueError
        text = f"{_PYTHON_2.get(module, module)}.{name}"
        self.names.add(text)
        return Name(text)


def _call(maker: Any, args: Any) -> Call:
    if type(args) is not tuple:
        raise TypeError
    # Older protocols spell "an instance of this class" as a call to one of these.
    if type(maker) is Name and maker.text == "copyreg.__newobj__":
        return Call(args[0], args[1:])
    if type(maker) is Name and maker.text == "copyreg._reconstructor":
        kind, _, contents = args
        if type(contents) is Call and contents.maker is DICT:
            return Call(kind, pairs=list(contents.pairs))
        if type(contents) is list:
            return Call(kind, items=list(contents))
        return Call(kind, () if contents is None else contents if type(contents) is tuple else (contents,))
    return Call(maker, args)
