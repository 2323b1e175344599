"""Changing one object of a framework for a while, to learn of what it does or to do a part of it differently."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Give one object another attribute or method, for the length of the block."""
    own = vars(owner)
    had_its_own, earlier = name in own, own.get(name)
    own[name] = value
    try:
        yield
    finally:
        own.pop(name, None)
        if had_its_own:
            own[name] = earlier


def wrapped(owner: Any, name: str, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """Have a method call `wrapper` instead, which gets the method itself as its first argument."""
    return replaced(owner, name, partial(wrapper, getattr(owner, name)))
