"""Options of `sweep`: its own, and the settings of the method that it trains."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Annotated, Any, ClassVar

from preftune.config.common import ProcessorOptions
from preftune.config.judging import OF_THE_VERDICTS
from preftune.config.reading import ReadOptions, RecipeOptions
from preftune.config.rollouts import ServerOptions
from preftune.config.running import CheckpointOptions, HubOptions, ScaleOptions, TrackerOptions
from preftune.config.schema import About, Axes, Function, Setting, find_option
from preftune.config.training import OutputOptions, SplitOptions
from preftune.console import quote
from preftune.errors import PreftuneError

_OF_THE_ROWS = {
    *(field.name for part in (ReadOptions, SplitOptions) for field in fields(part)),
    *("seed", "weight_by", "prompt_tokens", "min_text_length", "overlong"),
}
_OF_THE_MEASURE = {
    "reward_model",
    "reward_label",
    "criterion_weights",
    "reward_function",
    "reward_weights",
    "judge",
    *OF_THE_VERDICTS,
    "environment",
    "missing_eos_penalty",
}
_OF_THE_TOKENS = {"model", "tokenizer", *(field.name for field in fields(ProcessorOptions))}
_WITHOUT_EFFECT = {
    field.name
    for part in (CheckpointOptions, HubOptions, OutputOptions, ScaleOptions, ServerOptions, TrackerOptions)
    for field in fields(part)
}


@dataclass(frozen=True, kw_only=True)
class SweepOptions(RecipeOptions):
    """Sweep (any option of the method goes with these)"""

    command: ClassVar[str] = "sweep"

    method: Annotated[
        Function,
        About("a command that trains, such as dpo, or your own method as file.py:Class", positional=True),
    ]
    over: Annotated[
        Axes | None,
        About(
            "options to search, each as NAME=A,B,C (default: the learning rate, and beta where there is one)",
            several=True,
        ),
    ] = None
    json: Annotated[bool, About("print one JSON object")] = False


@dataclass(frozen=True)
class Sweep:
    """What the command runs."""

    base: Any
    """The method with the options that all trials share."""
    settings: Sequence[Setting]
    """Those that it was made from, with which each trial's are read again."""
    over: dict[str, list[Any]]
    resume: bool
    json: bool

    @property
    def quiet(self) -> bool:
        return bool(self.base.quiet)


def axes_of(given: Sequence[Any], method: type, *, by_loss: bool) -> dict[str, list[Any]]:
    """From texts such as `beta=0.1,0.2`, lists of those, or mappings from names to values."""
    axes: dict[str, list[Any]] = {}
    for name, values in (axis for own in given for axis in _named_values(own)):
        option = find_option(method, name, "in --over, ")
        for names, reason in (
            (_OF_THE_ROWS, "all trials must be measured on the same rows"),
            (_OF_THE_MEASURE, "all trials must be measured by the same reward"),
            (_OF_THE_TOKENS if by_loss else (), "losses over different tokens cannot be compared"),
            (_WITHOUT_EFFECT, "it does not change what a trial learns"),
        ):
            if option.name in names:
                raise PreftuneError(f"--over cannot search {option.flag}: {reason}.", "Give it one value.")
        parsed = [option.parse(value, "in --over, ") for value in values]
        if option.name in axes or not parsed or any(parsed.count(value) > 1 for value in parsed):
            problem = "a value twice" if parsed else "no value"
            problem = "twice" if option.name in axes else f"with {problem}"
            raise PreftuneError(f"--over has {option.name} {problem}.", f"Write it as {option.name}=A,B,C.")
        axes[option.name] = parsed
    return axes


def _named_values(given: Any) -> list[tuple[str, list[Any]]]:
    if isinstance(given, dict):
        return [
            (str(name), list(own) if isinstance(own, list | tuple) else [own]) for name, own in given.items()
        ]
    if isinstance(given, list | tuple):
        return [axis for own in given for axis in _named_values(own)]
    name, equals, values = str(given).partition("=")
    if not (name and equals):
        raise PreftuneError(f"--over is {quote(given)}.", "Write it as NAME=A,B,C, with no spaces.")
    return [(name, [value.strip() for value in values.split(",") if value.strip()])]
