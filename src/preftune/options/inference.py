"""Options of the commands that use a model without training it."""

from dataclasses import dataclass
from typing import Annotated, Literal

from preftune.options.exam import ExamOptions
from preftune.options.judging import JudgeOptions
from preftune.options.reading import ReadOptions, RecipeOptions
from preftune.options.schema import About
from preftune.options.types import Location, Locations, ModelSource


@dataclass(frozen=True, kw_only=True)
class UseOptions(JudgeOptions):
    """Model"""

    as_: Annotated[
        Literal["judge", "policy"] | None,
        About("use a language model as a judge, or a judge as a policy (default: as trained)"),
    ] = None
    reward_label: Annotated[str | None, About("for a classifier, the label whose logit is the score")] = None


@dataclass(frozen=True, kw_only=True)
class SplitChoice(ReadOptions):
    """Data"""

    split: Annotated[
        str | None,
        About(
            "which split of the data (default: the only one, else valid* or dev)",
            aliases=("dataset_test_split",),
        ),
    ] = None


@dataclass(frozen=True, kw_only=True)
class InferenceOptions(UseOptions, SplitChoice):
    pass


@dataclass(frozen=True, kw_only=True)
class RowOutputOptions:
    """Output"""

    output: Annotated[Location | None, About("a new JSON Lines file (default: standard output)")] = None
    column_prefix: Annotated[str | None, About("put in front of the names of the new columns")] = None


@dataclass(frozen=True, kw_only=True)
class ScoreOptions(RowOutputOptions, InferenceOptions):
    pass


@dataclass(frozen=True, kw_only=True)
class MeasureOptions:
    """Evaluation"""

    by: Annotated[str | None, About("also give the figures for each value of this column")] = None
    max_eval_rows: Annotated[int | None, About("measure a random sample of this size", at_least=1)] = None
    json: Annotated[bool, About("print one JSON object")] = False


@dataclass(frozen=True, kw_only=True)
class EvalOptions(ExamOptions, MeasureOptions, InferenceOptions):
    """Evaluation"""

    ref_model: Annotated[
        ModelSource | None,
        About("the reference for a policy's implicit reward, or none (default: that of its run)"),
    ] = None
    beta: Annotated[
        float | None,
        About("makes that reward log-odds, for calibration (default: that of its DPO or KTO run)", above=0),
    ] = None
    preview: Annotated[int, About("the most confident mistakes to show", at_least=0)] = 3


@dataclass(frozen=True, kw_only=True)
class ReportOptions(RecipeOptions):
    """Report"""

    runs: Annotated[
        Locations, About("one or more run folders, or files that `compare --output` wrote", positional=True)
    ]
    output: Annotated[
        Location | None, About("the page (default: report.html, in a single run's folder or else here)")
    ] = None


@dataclass(frozen=True, kw_only=True)
class DemoOptions(RecipeOptions):
    """Output"""

    output_dir: Annotated[Location, About("the run folder; {time} is filled in")] = "runs/demo-{time}"
