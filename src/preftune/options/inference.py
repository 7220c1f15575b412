"""Options of the commands that use a model without training it."""

from dataclasses import dataclass
from typing import Annotated, Literal

from preftune.options.common import Location, ModelSource, RecipeOptions
from preftune.options.judging import JudgeOptions
from preftune.options.schema import About


@dataclass(frozen=True, kw_only=True)
class UseOptions(JudgeOptions):
    """Model"""

    as_: Annotated[
        Literal["judge", "policy"] | None,
        About("use a language model as a judge, or a judge as a policy (default: as trained)"),
    ] = None


@dataclass(frozen=True, kw_only=True)
class InferenceOptions(UseOptions):
    """Data"""

    split: Annotated[
        str | None,
        About(
            "which split of the data (default: the only one, else valid* or dev)",
            aliases=("dataset_test_split",),
        ),
    ] = None


@dataclass(frozen=True, kw_only=True)
class ScoreOptions(InferenceOptions):
    """Output"""

    output: Annotated[Location | None, About("a new JSON Lines file (default: standard output)")] = None
    column_prefix: Annotated[str | None, About("put in front of the names of the new columns")] = None


@dataclass(frozen=True, kw_only=True)
class EvalOptions(InferenceOptions):
    """Evaluation"""

    ref_model: Annotated[
        ModelSource | None,
        About("the reference for a policy's implicit reward, or none (default: that of its run)"),
    ] = None
    max_eval_rows: Annotated[int | None, About("measure a random sample of this size", at_least=1)] = None
    json: Annotated[bool, About("print one JSON object")] = False


@dataclass(frozen=True, kw_only=True)
class DemoOptions(RecipeOptions):
    """Output"""

    output_dir: Annotated[Location, About("the run folder; {time} is filled in")] = "runs/demo-{time}"
