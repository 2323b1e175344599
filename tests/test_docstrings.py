"""Every public name has a docstring with an example, and the examples run."""

import doctest
import inspect
import io
import os
from functools import reduce
from importlib import import_module

import pytest
import torch
from torch import nn

import torchkeep as tk
from tests.processes import in_new_process
from tests.test_package import FRAMEWORKS, SIGNATURES

PUBLIC = sorted({*tk.__all__, *SIGNATURES, "Checkpointer.timings"})


def package_of(name):
    return name.partition(".")[0]


def run_example(name, directory):
    """Returns the number of statements, and the report on those that failed."""
    os.chdir(directory)
    names = {"torch": torch, "nn": nn, "tk": tk}
    if package_of(name) in FRAMEWORKS:
        package = import_module(f"torchkeep.{package_of(name)}")
        names |= {public: getattr(package, public) for public in package.__all__}
    thing = reduce(getattr, name.split("."), tk)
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


@pytest.mark.parametrize("name", [name for name in PUBLIC if package_of(name) not in FRAMEWORKS])
def test_a_public_name_has_an_example_that_runs(name, tmp_path):
    in_new_process(assert_examples_run, [name], tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_each_public_name_for_a_framework_has_an_example_that_runs(framework, tmp_path):
    """They share a process, since importing the framework takes longer than all of them."""
    names = [name for name in PUBLIC if package_of(name) == framework]
    assert names
    in_new_process(assert_examples_run, names, tmp_path)
