"""What an option is, and how a typed, written or passed value becomes its value."""

import dataclasses
import inspect
import json
import math
import os
from collections.abc import Collection
from dataclasses import dataclass
from functools import cache
from types import NoneType, UnionType
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias, Union, get_args, get_origin

from preftune.console import quote
from preftune.errors import PreftuneError

_SHORT = {"lr": "learning_rate", "epochs": "num_train_epochs", "num_epochs": "num_train_epochs"}
SEE_HELP = "The command's --help lists its options."

_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "0"), False
)


class Live:
    """Stands, at run time, for the objects that a Python call may pass instead of a name."""


# What a name on the command line may also be in a Python call.
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Mapping, Sequence
    from os import PathLike

    from peft import PeftConfig
    from torch import nn
    from transformers import PreTrainedTokenizerBase

    Location: TypeAlias = str | PathLike[str]
    Locations: TypeAlias = Location | Sequence[Location]
    Names: TypeAlias = str | Sequence[str]
    Function: TypeAlias = str | Callable[..., Any]
    Functions: TypeAlias = Function | Sequence[Function]
    PeftSettings: TypeAlias = PeftConfig | dict[str, Any]
    Axes: TypeAlias = Names | Mapping[str, Sequence[Any]]
    Settings: TypeAlias = Location | dict[str, Any]
    ModelSource: TypeAlias = Location | nn.Module
    TokenizerSource: TypeAlias = Location | PreTrainedTokenizerBase
    DataSource: TypeAlias = Location | Sequence[Location] | Iterable[Mapping[str, Any]] | Mapping[str, Any]
else:
    Location = str
    Locations = Functions = list[str] | Live
    PeftSettings = dict[str, Any] | Live
    Names = list[str]
    Axes = ModelSource = Function = Settings = TokenizerSource = DataSource = str | Live


class Setting(NamedTuple):
    """A value for an option as it was given. `where` begins a message about it."""

    name: str
    value: Any
    where: str = ""


@dataclass(frozen=True)
class About:
    """Annotates a field of an options dataclass."""

    help: str
    aliases: tuple[str, ...] = ()
    at_least: float | None = None
    at_most: float | None = None
    above: float | None = None
    below: float | None = None
    several: bool = False
    """A flag may have more than one value, which then make a list."""
    advice: str = ""
    """Added to the message about a value that it cannot take."""
    alone: str | None = None
    """Its value if the flag is given without one, or is True in a call."""
    positional: bool = False
    """Its values may come straight after the command, without the flag."""
    replaces: tuple[str, ...] = ()
    """Options that say the same thing another way: given as a flag, this one beats them in a recipe."""
    excludes: tuple[str, ...] = ()
    """The same, but only if it is given as something other than 0 or None."""


@dataclass(frozen=True)
class Option:
    name: str
    kinds: tuple[Any, ...]
    default: Any
    about: About
    section: str

    @property
    def flag(self) -> str:
        """A name that Python reserves ends in an underscore there, but not here."""
        return "--" + self.name.removesuffix("_")

    @property
    def required(self) -> bool:
        return self.default is dataclasses.MISSING

    @property
    def choices(self) -> tuple[str, ...]:
        return get_args(self.kinds[0]) if get_origin(self.kinds[0]) is Literal else ()

    @property
    def takes_many(self) -> bool:
        return get_origin(self.kinds[0]) is list

    @property
    def explanation(self) -> str:
        text = self.about.help
        if self.choices:
            text += f" [{', '.join(self.choices)}]"
        if not self.required and self.default is not None and self.default is not False:
            text += f" (default: {self.default})"
        if self.about.aliases:
            text += f" (also --{', --'.join(self.about.aliases)})"
        return text

    def parse(self, value: Any, where: str = "") -> Any:
        """Turn text from a flag, or a value from a recipe or a call, into the option's type."""
        value = self.about.alone if value is True and self.about.alone else value
        empty = Live in self.kinds and self.takes_many and isinstance(value, list | tuple) and not value
        if (value is None or empty) and NoneType in self.kinds:
            return None
        try:
            return self._convert(os.fspath(value) if isinstance(value, os.PathLike) else value)
        except ValueError:
            raise PreftuneError(
                f"{where}{self.flag} is {quote(value)}.",
                f"Give {self._expected()}. {self.about.advice}".strip(),
            ) from None

    def _convert(self, value: Any) -> Any:
        kind = self.kinds[0]
        if self.choices and self.about.several and isinstance(value, list | tuple) and len(value) > 1:
            return [*map(self._choose, value)]
        if self.choices:
            return self._choose(value)
        if kind is bool and str(value).lower() in _BOOLEANS:
            return _BOOLEANS[str(value).lower()]
        if kind in (int, float):
            return self._number(value, kind)
        if self.takes_many:
            return self._many(list(value) if isinstance(value, list | tuple | set) else [value])
        if kind is str and type(value) in (str, int) and value != "":
            return str(value)
        if Live in self.kinds and not isinstance(value, str | int | float | NoneType):
            return value
        if get_origin(kind) is dict:
            mapping = json.loads(value) if isinstance(value, str) else value
            if isinstance(mapping, dict) and get_args(kind)[1] is not str:
                return mapping
            if isinstance(mapping, dict) and all(isinstance(item, str) for item in mapping.values()):
                return {str(key): item for key, item in mapping.items()}
        raise ValueError

    def _many(self, items: list[Any]) -> list[Any]:
        (kind,) = get_args(self.kinds[0])
        if Live in self.kinds:
            if items and not any(isinstance(item, int | float | NoneType) or item == "" for item in items):
                return [os.fspath(item) if isinstance(item, os.PathLike) else item for item in items]
        elif items and (kind is not str or all(type(item) in (str, int) for item in items)):
            words = [word.strip() for item in items for word in str(item).split(",") if word.strip()]
            return words if kind is str else [self._number(word, kind) for word in words]
        raise ValueError

    def _choose(self, value: Any) -> str:
        if isinstance(value, list) and len(value) == 1:
            value = value[0]
        # Other tools write `no` as false, and a call may pass torch.bfloat16.
        word = str(value).lower().removeprefix("torch.")
        word = "no" if word in ("false", "off") else word
        if word not in self.choices:
            raise ValueError
        return word

    def _number(self, value: Any, kind: type) -> float:
        number, about = float(str(value)), self.about
        if (
            not math.isfinite(number)
            or (kind is int and not number.is_integer())
            or (about.at_least is not None and number < about.at_least)
            or (about.at_most is not None and number > about.at_most)
            or (about.above is not None and number <= about.above)
            or (about.below is not None and number >= about.below)
        ):
            raise ValueError
        return kind(number)

    def _expected(self) -> str:
        if self.choices:
            return "one of " + ", ".join(self.choices)
        kind = get_origin(self.kinds[0]) or self.kinds[0]
        about = self.about
        bounds = {
            "at least": about.at_least,
            "above": about.above,
            "at most": about.at_most,
            "below": about.below,
        }
        limits = " and ".join(f"{word} {bound:.10g}" for word, bound in bounds.items() if bound is not None)
        example = '"text"' if self.kinds[0] == dict[str, str] else "true"
        noun = {
            bool: "true or false",
            int: "a whole number",
            float: "a number",
            list: "one or more names" if self.kinds[0] == list[str] else "one or more numbers",
            dict: f'a JSON object, such as {{"key": {example}}}',
        }.get(kind, "a name or a path" if Live in self.kinds else "text (in a recipe, within quotes)")
        return f"{noun}, {limits}" if limits else noun


@cache
def options_of(cls: type) -> dict[str, Option]:
    """The options that a dataclass declares. The docstring of the class that adds one is its section."""
    owners = {name: base for base in reversed(cls.__mro__) for name in _annotations(base)}
    options = {}
    for field in dataclasses.fields(cls):
        owner = owners[field.name]
        kind, about = get_args(_annotations(owner)[field.name])
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        options[field.name] = Option(field.name, kinds_of(kind), default, about, owner.__doc__ or "")
    return options


def kinds_of(annotation: Any) -> tuple[Any, ...]:
    return get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)


@cache
def _annotations(cls: type) -> dict[str, Any]:
    return inspect.get_annotations(cls, eval_str=True) if "__dataclass_fields__" in vars(cls) else {}


def spellings(cls: type) -> dict[str, Option]:
    return {
        spelling: option
        for option in options_of(cls).values()
        for spelling in (option.name, option.flag[2:], *option.about.aliases)
    }


def find_option(cls: type, name: str, where: str = "", foreign: Collection[str] = ()) -> Option:
    """By its name or an alias, written with `_` or `-`. `foreign` are other tools' names."""
    known, spelling = spellings(cls), name.strip().replace("-", "_")
    if spelling in known:
        return known[spelling]
    guesses = [known[own].flag for own in known if _is_a_slip_for(spelling.lower(), own)]
    guesses += [own for own in sorted(foreign) if _is_a_slip_for(spelling.lower(), own)]
    guesses += [known[_SHORT[spelling]].flag] if _SHORT.get(spelling) in known else []
    raise PreftuneError(
        f"{where}unknown option --{name}.", f"Did you mean {guesses[0]}?" if guesses else SEE_HELP
    )


def _is_a_slip_for(typed: str, name: str) -> bool:
    """By one letter of one word. A name that is only similar, as top_p is to top_k, means another thing."""
    words = [own.split("_") for own in (typed, name)]
    if typed.replace("_", "") == name.replace("_", ""):
        return True
    differing = [pair for pair in zip(*words, strict=False) if pair[0] != pair[1]]
    if len(words[0]) != len(words[1]) or len(differing) != 1:
        return False
    one, other = ({word, *(word[:at] + word[at + 1 :] for at in range(len(word)))} for word in differing[0])
    return (
        bool(one & other) and all(word.isalpha() for word in differing[0]) and max(map(len, differing[0])) > 3
    )
