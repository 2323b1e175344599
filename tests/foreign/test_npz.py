import numpy as np
import pytest
import torch

import torchkeep as tk
from tests.foreign.damage import refusals

GRID = np.arange(24).reshape(2, 3, 4)
ARRAYS = {
    "float": GRID.astype("f4"),
    "half": GRID.astype("f2"),
    "fortran": np.asfortranarray(GRID),
    "big_endian": GRID.astype(">i4"),
    "big_complex": (GRID + 1j).astype(">c8"),
    "bool": GRID > 5,
    "scalar": np.array(2.5),
    "empty": np.zeros((0, 3)),
    "text": np.asfortranarray(GRID.astype("U3")),
    "dates": GRID.astype("M8[D]"),
    "records": np.array([(1, 2.5), (3, 4.5)], dtype=[("a", "i2"), ("b", "f8")]),
    "in/a/folder": GRID,
}


def assert_same(read, saved):
    assert type(read) is np.ndarray
    assert read.shape == saved.shape
    assert read.dtype in (saved.dtype, saved.dtype.newbyteorder("="))
    assert np.array_equal(read, saved)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_archive_reads_as_its_arrays(tmp_path, save):
    save(tmp_path / "a.npz", **ARRAYS)
    read = tk.read((tmp_path / "a.npz").rename(tmp_path / "a.pt"))
    assert list(read) == list(ARRAYS)
    for name, saved in ARRAYS.items():
        assert_same(read[name], saved)


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_a_single_array(tmp_path, version):
    with open(tmp_path / "a", "wb") as file:
        np.lib.format.write_array(file, GRID, version)
    assert_same(tk.read(tmp_path / "a"), GRID)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_arrays_load_into_a_model(tmp_path, save):
    model, weight = torch.nn.Linear(3, 2), np.arange(6.0).reshape(3, 2).T
    save(tmp_path / "a.npz", weight=weight, bias=np.ones(2, "f4"))
    tk.load_weights(model, tmp_path / "a.npz")
    assert model.weight.tolist() == weight.tolist()


def test_an_array_of_objects_runs_no_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    np.savez(tmp_path / "a.npz", things=np.array([{"lr": 0.1}, Trap()], dtype=object))
    things = tk.read(tmp_path / "a.npz")["things"]
    assert things[0] == {"lr": 0.1}
    assert things[1].class_name.endswith("open")
    assert not (tmp_path / "ran").exists()


def test_a_changed_value_is_noticed(tmp_path):
    path = tmp_path / "a.npz"
    np.savez(path, a=np.full(100_000, 7, "u1"))
    path.write_bytes(path.read_bytes().replace(b"\7\7PK", b"\7\6PK"))
    with pytest.raises(tk.DamagedError):
        tk.read(path)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed, np.save])
def test_corruption_raises_only_our_errors(tmp_path, save):
    with open(tmp_path / "a", "wb") as file:
        save(file, np.arange(6, dtype="i2").reshape(2, 3))
    assert refusals(tmp_path / "a") > 50
