"""Lets several ranks agree, share out the writing of a checkpoint, and join what each wrote."""

from torchkeep.distributed import repeats  # noqa: F401  Importing it is what puts it to work.
