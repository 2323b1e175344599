"""Equality that counts types, order and bits."""

import argparse
import dataclasses
import enum
from collections import defaultdict, deque

import numpy as np
import torch


def assert_same(actual, expected, where="value"):
    assert type(actual) is type(expected), f"{where}: {type(actual)} is not {type(expected)}"
    if isinstance(expected, torch.Tensor):
        _assert_same_tensor(actual.detach(), expected.detach(), where)
    elif isinstance(expected, np.ndarray | np.generic):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), where
        assert actual.tobytes() == expected.tobytes(), where
    elif isinstance(expected, dict):
        assert_same(list(actual), list(expected), f"keys of {where}")
        if isinstance(expected, defaultdict):
            assert actual.default_factory is expected.default_factory, where
        for key in expected:
            assert_same(actual[key], expected[key], f"{where}[{key!r}]")
    elif isinstance(expected, list | tuple | deque):
        assert len(actual) == len(expected), where
        assert getattr(actual, "maxlen", None) == getattr(expected, "maxlen", None), where
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same(*pair, f"{where}[{index}]")
    elif isinstance(expected, set | frozenset):
        assert_same(sorted(actual, key=repr), sorted(expected, key=repr), where)
    elif isinstance(expected, enum.Enum):
        assert actual is expected, where
    elif dataclasses.is_dataclass(expected) or isinstance(expected, argparse.Namespace):
        assert_same(by_key(vars(actual)), by_key(vars(expected)), where)
    elif isinstance(expected, float | complex):
        assert repr(actual) == repr(expected), where
    else:
        assert actual == expected, where


def by_key(mapping):
    """A plain dict in a fixed order, for where order is not promised."""
    return {key: mapping[key] for key in sorted(mapping, key=repr)}


def _assert_same_tensor(actual, expected, where):
    assert (actual.dtype, actual.shape, actual.layout) == (expected.dtype, expected.shape, expected.layout), where
    assert torch.equal(_bits(actual), _bits(expected)), f"{where}: values differ"
    if expected.is_quantized:
        assert actual.qscheme() == expected.qscheme(), where
        assert torch.equal(actual.dequantize(), expected.dequantize()), where


def _bits(tensor):
    dense = tensor.int_repr() if tensor.is_quantized else tensor.to_dense().resolve_conj().resolve_neg()
    flat = torch.empty(dense.numel(), dtype=dense.dtype)
    flat.view(dense.shape).copy_(dense)
    return flat.view(torch.uint8)
