import tempfile
from collections import OrderedDict, deque
from pathlib import Path

import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import torchkeep as tk
from tests.runs import save_once
from tests.sameness import assert_same

seeded = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
dtypes = st.sampled_from([torch.uint8, torch.bfloat16, torch.float32, torch.int64, torch.complex64])


@st.composite
def views(draw, shapes):
    """Random bits, seen through slices with steps, a permutation and perhaps an expansion."""
    shape, dtype = draw(shapes), draw(dtypes)
    steps = [draw(st.integers(1, 2)) for _ in shape]
    starts = [draw(st.integers(0, 1)) for _ in shape]
    whole = torch.Size(start + size * step for start, size, step in zip(starts, shape, steps, strict=True))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    tensor = torch.randint(-(2**62), 2**62, (whole.numel() * dtype.itemsize // 8 + 1,), generator=generator)
    tensor = tensor.view(dtype)[: whole.numel()].view(whole)
    tensor = tensor[tuple(slice(start, None, step) for start, step in zip(starts, steps, strict=True))]
    tensor = tensor.permute(draw(st.permutations(range(len(shape)))))
    return tensor.expand(2, *tensor.shape) if draw(st.booleans()) else tensor


small = views(st.lists(st.integers(0, 4), max_size=4))
# More than one 4 MiB hash block in every dtype but the narrowest, in rows both shorter and longer than a block.
large = views(st.sampled_from([(2_200_003,), (2, 1_100_001), (1501, 1499), (3, 7, 100_003)]))
keys = st.none() | st.integers() | st.text() | st.binary(max_size=4) | st.tuples(st.integers(), st.text(max_size=2))
numpy = arrays.arrays(
    arrays.boolean_dtypes() | arrays.integer_dtypes() | arrays.floating_dtypes(),
    arrays.array_shapes(min_dims=0, min_side=0, max_side=3),
)
trees = st.recursive(
    keys | st.booleans() | st.floats() | st.complex_numbers() | st.sets(keys, max_size=3) | small | numpy,
    lambda inner: st.one_of(
        *(st.lists(inner, max_size=4).map(kind) for kind in (list, tuple, deque)),
        *(st.dictionaries(keys, inner, max_size=4).map(kind) for kind in (dict, OrderedDict)),
    ),
    max_leaves=12,
)


@settings(seeded, max_examples=120)
@given(trees)
def test_nested_values_round_trip(tree):
    with tempfile.TemporaryDirectory() as folder:
        tk.save(Path(folder, "one"), {"extra": {"tree": tree}})
        assert_same(tk.read(Path(folder, "one")), {"extra": {"tree": tree}})


def assert_round_trip(tensors, background):
    with tempfile.TemporaryDirectory() as run:
        path = save_once(run, {"extra": {"tensors": tensors}}, background=background)
        assert_same(tk.read(path)["extra"]["tensors"], tensors)


@settings(seeded, max_examples=50)
@given(st.lists(small, min_size=1, max_size=5), st.booleans())
def test_oddly_strided_tensors_round_trip(tensors, background):
    assert_round_trip(tensors, background)


@settings(seeded, max_examples=10)
@given(st.tuples(small, large, small), st.booleans())
def test_oddly_strided_tensors_larger_than_a_hash_block_round_trip(tensors, background):
    assert_round_trip(tensors, background)
