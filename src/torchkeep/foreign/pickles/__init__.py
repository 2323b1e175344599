"""Reading pickles without importing or calling anything that they name.

`machine` turns the opcodes into an inert graph, and `walk` turns that into a tree. A name in a file only ever
selects one of our own functions, in `values`, `arrays` and `tensors`.
"""

from torchkeep.foreign.parsed import Parsed
from torchkeep.foreign.pickles.machine import run
from torchkeep.foreign.pickles.walk import to_tree
from torchkeep.foreign.spans import as_file
from torchkeep.storage.store import Reader


def parse(reader: Reader) -> Parsed:
    graph = run(as_file(reader), reader)
    return Parsed("pickle", to_tree(graph, reader), classes=graph.names)
