"""Loads a user's model file by path and builds its module."""

import difflib
import inspect
import random
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import invalidate_caches
from itertools import count
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from fedling.compiler.errors import CompileError, one_line
from fedling.compiler.trace import Shape

_serial_numbers = count()


def load_module(
    path: Path, function: str, seed: int, shape: Shape | None = None, outputs: int | None = None
) -> nn.Module:
    """Runs the file, seeds the generators and returns what `function` builds. It is given a
    sample's `shape` and the number of `outputs` if it takes them."""
    _seed_all(seed)  # the file may draw weights as it is imported
    build = load_function(path, function)
    known, taken = {"shape": shape, "outputs": outputs}, inspect.signature(build).parameters
    arguments = {
        name: value for name, value in known.items() if name in taken and value is not None
    }
    if "outputs" in taken and not outputs and taken["outputs"].default is inspect.Parameter.empty:
        raise CompileError(
            f"{_definition(build, path)}: {function}() takes `outputs`, which this job's data does "
            "not tell; give it a default, or list data.classes"
        )
    path = path.absolute()
    _seed_all(seed)
    with _importing_from(path.parent), _user_code(path, _definition(build, path)):
        module = build(**arguments)
    if not isinstance(module, nn.Module):
        raise CompileError(
            f"{_definition(build, path)}: {function}() returned {type(module).__name__}, "
            "and it must return a torch.nn.Module"
        )
    return module


def load_loss(path: Path, name: str) -> Callable[..., Any]:
    """A function, a module, or a module's class that needs no arguments."""
    if not path.is_file():
        raise CompileError(f"{path} does not exist; give a loss as FILE:NAME, like model.py:loss")
    loss = load_function(path, name)
    with _user_code(path.absolute()):
        loss = loss() if isinstance(loss, type) else loss
    if isinstance(loss, nn.Module) and any(weight.requires_grad for weight in loss.parameters()):
        raise CompileError(f"{path}: a loss's parameters cannot learn; move them to the model")
    return loss


def load_function(path: Path, function: str) -> Callable[..., Any]:
    """Runs the file, and returns the function or other callable of that name."""
    if not path.is_file():
        neighbours = [file.name for file in path.parent.glob("*.py")]
        raise CompileError(f"{path}: no such model file{_suggestion(path.name, neighbours)}")
    path = path.absolute()
    with _importing_from(path.parent), _user_code(path):
        namespace = _execute(path)
    return _find(namespace, function, path)


def _seed_all(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def _execute(path: Path) -> ModuleType:
    namespace = ModuleType(f"_fedling_model_{next(_serial_numbers)}")
    namespace.__file__ = str(path)
    sys.modules[namespace.__name__] = namespace  # dataclasses look their module up by name
    exec(compile(path.read_bytes(), str(path), "exec"), vars(namespace))
    return namespace


@contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    """Lets the file import its siblings, and forgets them so that another job's can differ."""
    loaded, wrote_bytecode = set(sys.modules), sys.dont_write_bytecode
    sys.path.insert(0, str(folder))
    sys.dont_write_bytecode = True
    invalidate_caches()
    try:
        yield
    finally:
        fresh = set(sys.modules) - loaded
        siblings = {name for name in fresh if _is_sibling(name, folder)}
        for name in fresh:
            if name.partition(".")[0] in siblings:
                del sys.modules[name]
        sys.dont_write_bytecode = wrote_bytecode
        with suppress(ValueError):  # The folder may have been on the path before, too.
            sys.path.remove(str(folder))


def _is_sibling(name: str, folder: Path) -> bool:
    spec = getattr(sys.modules[name], "__spec__", None)
    places = [*(spec.submodule_search_locations or [spec.origin])] if spec else []
    return any(place and Path(place).parent == folder for place in places)


@contextmanager
def _user_code(path: Path, fallback: str | None = None) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        if isinstance(error, SyntaxError) and error.filename:
            place = f"{error.filename}, line {error.lineno}"
            raise CompileError(f"{place}: {type(error).__name__}: {error.msg}") from error
        place = _last_user_line(error, path.parent) or fallback or str(path)
        exited = isinstance(error, SystemExit)
        what = f"the code called sys.exit({error})" if exited else one_line(error)
        raise CompileError(f"{place}: {what}") from error


def _last_user_line(error: BaseException, folder: Path) -> str | None:
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        file = Path(frame.filename)
        installed = "site-packages" in file.parts[len(folder.parts) :]
        if file.is_relative_to(folder) and not installed and frame.filename != __file__:
            return f"{file}, line {frame.lineno}"
    return None


def _find(namespace: ModuleType, function: str, path: Path) -> Callable[[], object]:
    functions: dict[str, Callable[[], object]] = {
        name: value for name, value in vars(namespace).items() if callable(value)
    }
    if function not in functions:
        hint = _suggestion(function, list(functions))
        raise CompileError(f"{path}: no function named {function!r}{hint}")
    return functions[function]


def _definition(build: Callable[[], object], path: Path) -> str:
    code = getattr(build, "__code__", None)
    return f"{code.co_filename}, line {code.co_firstlineno}" if code else str(path)


def _suggestion(name: str, choices: list[str]) -> str:
    nearest = difflib.get_close_matches(name, choices, n=1, cutoff=0.5)
    return f"; did you mean {nearest[0]!r}?" if nearest else ""
