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
FOR_LIGHTNING = [name for name in PUBLIC if name.startswith("lightning.")]


def run_example(name, directory):
    """Returns the number of statements, and the report on those that failed."""
    os.chdir(directory)
    thing = reduce(getattr, name.split("."), tk)
    names = {"torch": torch, "nn": nn, "tk": tk}
    if name in FOR_LIGHTNING:
        names |= {public: getattr(torchkeep.lightning, public) for public in torchkeep.lightning.__all__}
    example = doctest.DocTestParser().get_doctest(inspect.cleandoc(thing.__doc__), names, name, None, 0)
    report = io.StringIO()
    outcome = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example, out=report.write)
    return outcome.attempted, report.getvalue()


def assert_examples_run(names, directory):
    for name in names:
        (directory / name).mkdir()
        statements, failures = run_example(name, directory / name)
        assert statements > 0, name
        assert not failures, failures


@pytest.mark.parametrize("name", [name for name in PUBLIC if name not in FOR_LIGHTNING])
def test_a_public_name_has_an_example_that_runs(name, tmp_path):
    in_new_process(assert_examples_run, [name], tmp_path)


def test_each_public_name_for_lightning_has_an_example_that_runs(tmp_path):
    """They share a process, since importing Lightning takes longer than all of them."""
    assert FOR_LIGHTNING
    in_new_process(assert_examples_run, FOR_LIGHTNING, tmp_path)
