"""Reads other tools' checkpoints into saved trees. No code that a file names is imported or run.

`formats.parse` is the way in. It tells the kinds of folder apart, and `single_file` the kinds of file. Each format has
a reader of its own, which returns a `Parsed`.

A pickle is read in two steps: `pickle_machine` turns its opcodes into an inert graph, and `pickle_tree` turns that
graph into values. A name in a file only ever selects one of the functions in `pickle_values` and `pickle_tensors`.
"""
