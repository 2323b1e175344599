"""Every public name has a docstring with an example, and the examples run."""

import doctest
import inspect
import io
import os
from functools import reduce

import pytest
import torch
from torch import nn

import torchkeep as tk
import torchkeep.lightning
from tests.processes import in_new_process
from tests.test_package import SIGNATURES

PUBLIC = sorted({*tk.__all__, *SIGNATURES, "Checkpointer.timings"})


def run_example(name, directory):
    """Returns the number of statements, and the report on those that failed."""
    os.chdir(directory)
    thing = reduce(getattr, name.split("."), tk)
    names = {"torch": torch, "nn": nn, "tk": tk}
    if name.startswith("lightning."):
        names |= {public: getattr(torchkeep.lightning, public) for public in torchkeep.lightning.__all__}
    example = doctest.DocTestParser().get_doctest(inspect.cleandoc(thing.__doc__), names, name, None, 0)
    report = io.StringIO()
    outcome = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example, out=report.write)
    return outcome.attempted, report.getvalue()


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_has_an_example_that_runs(name, tmp_path):
    statements, failures = in_new_process(run_example, name, tmp_path)
    assert statements > 0
    assert not failures, failures
