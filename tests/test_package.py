import inspect
import pickle
import re
import subprocess
import sys
from functools import reduce
from importlib import import_module
from importlib.resources import files
from pathlib import Path

import pytest

import torchkeep as tk
from tests.runs import save_steps

FRAMEWORKS = ("lightning", "transformers")
ERRORS = {
    "DamagedError": ValueError,
    "MismatchError": ValueError,
    "NotFoundError": FileNotFoundError,
    "StorageError": OSError,
    "UnsupportedError": TypeError,
    "UsageError": ValueError,
}


def test_the_public_names_are_these_and_all_resolve():
    assert set(tk.__all__) == {
        *ERRORS,
        *("TorchkeepError", "TorchkeepWarning", "CheckpointInfo", "Checkpointer", "Last", "LoadReport", "Resumed"),
        *("attributes", "checkpoints", "find", "read", "resumable", "save", "subset", "Record"),
        *("count_parameters", "load_weights", "prepare_model", "per_rank", "sync"),
        *("Best", "Every", "Preempted", "Run", "average", "convert", "InexactWarning"),
        *("report", "rewind", "watch"),
    }
    for name in tk.__all__:
        assert getattr(tk, name).__doc__, name
    assert not hasattr(tk, "no_such_name")


REFERENCE = (Path(__file__).parent.parent / "docs/api.md").read_text(encoding="utf-8")
SIGNATURES = dict(re.findall(r"(?m)^\| `([\w.]+)(\(.*\))` \|", REFERENCE))
RETURNED = {"Resumed", "CheckpointInfo", "LoadReport", "Record", "Preempted", "TorchkeepError", "TorchkeepWarning"}
RETURNED |= {"InexactWarning"}


class Elided:
    def __repr__(self):
        return "…"


def signature_of(thing):
    def plain(parameter):
        is_simple = parameter.default is parameter.empty or isinstance(parameter.default, int | str | tuple | None)
        return parameter.replace(annotation=parameter.empty, default=parameter.default if is_simple else Elided())

    parameters = [plain(p) for p in inspect.signature(thing).parameters.values() if p.name != "self"]
    return str(inspect.Signature(parameters))


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_signature_is_as_the_reference_promises(name):
    package = name.partition(".")[0]
    if package in FRAMEWORKS:
        import_module(f"torchkeep.{package}")
    assert signature_of(reduce(getattr, name.split("."), tk)) == SIGNATURES[name]


def test_the_reference_has_every_public_name():
    owners = ("Checkpointer", "Run")
    methods = {
        f"{owner}.{name}"
        for owner in owners
        for name, value in vars(getattr(tk, owner)).items()
        if name[0] != "_" and callable(value)
    }
    frameworks = {f"{each}.{name}" for each in FRAMEWORKS for name in import_module(f"torchkeep.{each}").__all__}
    public = {*tk.__all__, *methods, *frameworks, "lightning.KeepCheckpoint.resume_path"}
    assert public - RETURNED - ERRORS.keys() == SIGNATURES.keys()


@pytest.mark.parametrize(("name", "builtin"), ERRORS.items())
def test_an_error_is_ours_and_a_builtin_and_can_cross_processes(name, builtin):
    error = pickle.loads(pickle.dumps(getattr(tk, name)("what happened")))
    assert isinstance(error, tk.TorchkeepError)
    assert isinstance(error, builtin)
    assert str(error) == "what happened"


def test_a_run_is_listed_without_importing_torch(run):
    save_steps(run, [1, 2])
    script = (
        "import sys, torchkeep as tk\n"
        "print([info.step for info in tk.checkpoints(sys.argv[1])], tk.find(sys.argv[1]).step, tk.Last(2).n)\n"
        "print({'torch', 'numpy'} & set(sys.modules))\n"
    )
    output = subprocess.run([sys.executable, "-c", script, run], capture_output=True, text=True, check=True).stdout
    assert output.splitlines() == ["[1, 2] 2 2", "set()"]


def test_the_package_declares_its_types():
    assert (files("torchkeep") / "py.typed").is_file()
