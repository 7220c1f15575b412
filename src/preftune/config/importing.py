"""The user's own functions and classes: from `file.py:name` to the object, and back."""

import hashlib
import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from xxhash import xxh3_64

from preftune.console import quote
from preftune.errors import PreftuneError, described, nearest

_FORM = "Write it as file.py:name or package.module:name."
BUILT_IN_REWARDS = (
    "exact_match",
    "numeric_match",
    "accuracy_reward",
    "regex_match",
    "json_schema",
    "think_format_reward",
)


def as_built_in(entry: Any) -> tuple[str, str] | None:
    """The name and the setting of a built-in reward, which is written `name` or `name=setting`."""
    name, _, setting = entry.partition("=") if isinstance(entry, str) else ("", "", "")
    return (name, setting) if name in BUILT_IN_REWARDS else None


def find_functions(entries: list[Any], flag: str) -> list[Callable[..., Any]]:
    """A file is run once, however many of its functions are named."""
    modules: dict[str, ModuleType] = {}
    functions = []
    for entry in entries:
        if callable(entry):
            functions.append(entry)
            continue
        if not isinstance(entry, str):
            raise PreftuneError(
                f"{flag} is a {type(entry).__name__}, which cannot be called.", "Pass a function."
            )
        place, _, name = entry.rpartition(":")
        if not place or not name:
            others = f" The built-in ones are {', '.join(BUILT_IN_REWARDS)}." * (flag == "--reward_function")
            raise PreftuneError(f"{flag} is {quote(entry)}.", _FORM + others)
        if name.startswith("<") or (place == "__main__" and not hasattr(sys.modules[place], name)):
            raise PreftuneError(
                f"{flag} was the Python object {name.strip('<>')}, which cannot be imported.",
                "Pass it again, or put it in a file and name it as file.py:name.",
            )
        module = modules[place] = modules.get(place) or _import(place, flag)
        if not callable(getattr(module, name, None)):
            guess = nearest(name, (key for key, value in vars(module).items() if callable(value)))
            kind = "class" if flag in ("--method", "--environment") else "function"
            raise PreftuneError(
                f"{place} has no {kind} {name}.", f"Did you mean {guess}?" if guess else _FORM
            )
        functions.append(getattr(module, name))
    return functions


def name_of(function: Any) -> str:
    """Of a function or a class, or of what a `file.py:name` names."""
    if isinstance(function, str):
        return function.rpartition(":")[2].strip("<>")
    named = getattr(function, "func", function)  # of a partial
    return getattr(named, "__name__", type(named).__name__).strip("<>")


def import_path(function: Any) -> str:
    """As `module:name`. The name is in angle brackets if importing it would not give this very object."""
    module, name = getattr(function, "func", function).__module__, name_of(function)
    found = getattr(sys.modules.get(module), name, None) is function
    return f"{module}:{name if found else f'<{name}>'}"


def code_fingerprint(function: Any) -> str:
    """It is stored in run folders, so it must not change."""
    code = _code_of(getattr(function, "func", function))
    return xxh3_64(repr([code, _settings_of(function)]).encode()).hexdigest()[:8]


def _settings_of(function: Any) -> list[Any]:
    """The numbers and texts that a partial or a closure was made with."""
    values = [*function.args, *function.keywords.values()] if isinstance(function, partial) else []
    for cell in getattr(getattr(function, "func", function), "__closure__", None) or ():
        with suppress(ValueError):  # not set yet
            values.append(cell.cell_contents)
    return [value for value in values if isinstance(value, int | float | str)]


def _code_of(function: Any) -> str:
    named = function if inspect.isroutine(function) else type(function)
    try:
        return inspect.getsource(named)
    except (OSError, TypeError):  # typed at a prompt, or compiled
        return named.__qualname__


def _import(place: str, flag: str) -> ModuleType:
    path = Path(place).expanduser().absolute()
    if place.endswith(".py") and not path.is_file():
        raise PreftuneError(
            f"{place} does not exist.", f"Check the path; the working folder is {Path.cwd()}."
        )
    if (folder := str(path.parent if path.is_file() else Path.cwd())) not in sys.path:
        sys.path.append(folder)  # for its neighbours, which a function may import only when it is called
    try:
        return _run_file(path) if path.is_file() else import_module(place)
    except (Exception, SystemExit) as error:  # it is the user's code
        raise PreftuneError(
            f"cannot import {place}: {described(error)}.",
            f"Correct it, or the name in {flag}.",
        ) from error


def _run_file(path: Path) -> ModuleType:
    """Under a name of its own, so that a file called math.py shadows nothing."""
    name = f"preftune_user_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module
