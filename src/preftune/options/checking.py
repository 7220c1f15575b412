"""Options of the commands that only look at data."""

from dataclasses import dataclass
from typing import Annotated, Literal

from preftune.options.inference import SplitChoice
from preftune.options.judging import JudgeOptions
from preftune.options.schema import About
from preftune.options.types import DataSource, Location, ModelSource


@dataclass(frozen=True, kw_only=True)
class KindOptions(SplitChoice):
    """Kind"""

    to: Annotated[
        Literal["pairs", "unpaired", "demonstrations", "prompts"] | None,
        About(
            "the kind to make of the data (default: its own; of rankings and scores, pairs)",
            aliases=("kind",),
        ),
    ] = None


@dataclass(frozen=True, kw_only=True)
class ConvertOptions(KindOptions):
    """Output"""

    output: Annotated[Location | None, About("a new JSON Lines file (default: standard output)")] = None
    keep_columns: Annotated[list[str] | None, About("other columns to carry over, such as lang")] = None


@dataclass(frozen=True, kw_only=True)
class CheckOptions(JudgeOptions, KindOptions):
    """Check"""

    model: Annotated[
        ModelSource | None,
        About(
            "also show the rows as this model reads them; no weights are loaded",
            aliases=("model_name_or_path",),
        ),
    ] = None  # type: ignore[assignment]
    as_: Annotated[
        Literal["policy", "reward", "judge"] | None,
        About("what the model is to be trained as (default: what it is; an encoder, a reward model)"),
    ] = None
    eval_data: Annotated[
        DataSource | None, About("held-out data to check too, besides the other splits", several=True)
    ] = None
    preview: Annotated[int, About("rows to show", at_least=0)] = 2
    json: Annotated[bool, About("print one JSON object")] = False
