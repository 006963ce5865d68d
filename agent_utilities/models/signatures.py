"""Makes a wrapper look like a function of its own, to `help` and to `inspect`."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


def named(wrapper: F, name: str, doc: str, *, like: Callable[..., Any], returns: object = None) -> F:
    """Give `wrapper` a name, a docstring and the signature of `like`, with `returns` as its return type if given."""
    signature = inspect.signature(like)
    wrapper.__name__ = wrapper.__qualname__ = name
    wrapper.__doc__ = doc
    vars(wrapper)["__signature__"] = signature.replace(return_annotation=returns or signature.return_annotation)
    return wrapper
