"""Options of the commands that neither train nor generate."""

from dataclasses import dataclass, fields
from typing import Annotated, ClassVar, Literal

from preftune.config.common import CriterionOptions, JudgeOptions
from preftune.config.judging import ApiJudgeOptions, ForecastOptions, is_an_api_judge
from preftune.config.reading import ReadOptions, RecipeOptions
from preftune.config.running import HubOptions
from preftune.config.sampling import GenerationEvalOptions
from preftune.config.schema import About, DataSource, Functions, Location, Locations, ModelSource
from preftune.errors import PreftuneError


@dataclass(frozen=True, kw_only=True)
class UseOptions(CriterionOptions, JudgeOptions):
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
class ScoringOptions(ForecastOptions, ApiJudgeOptions, InferenceOptions):
    """Model"""

    model: Annotated[
        ModelSource,
        About("a hub id, or a model, adapter, run or checkpoint folder", aliases=("model_name_or_path",)),
    ] = None  # type: ignore[assignment]
    reward_function: Annotated[
        Functions | None,
        About(
            "instead of a model, one or more functions, as file.py:name or module:name; they are added up",
            aliases=("reward_funcs",),
        ),
    ] = None
    judge: Annotated[ModelSource | None, About("instead of a model, a judge: local, or as openai:MODEL")] = (
        None
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_api_judge(self.judge)
        if self.judge is not None and (self.model is not None or self.reward_function):
            other = "--reward_function" if self.reward_function else "--model"
            raise PreftuneError(f"--judge and {other} both say what scores.", "Keep one of the two.")
        if self.judge is not None and not is_an_api_judge(self.judge):
            for name, value in (("model", self.judge), ("as_", "judge"), ("judge", None)):
                object.__setattr__(self, name, value)
        instead = "--reward_function" if self.reward_function else self.judge and "a judge behind an API"
        if self.model is None and not instead:
            raise PreftuneError(
                "--model is missing.",
                "Give a hub id, or a model, adapter, run or checkpoint folder; or give --reward_function "
                "or --judge.",
            )
        for_a_model = {own.name for own in fields(UseOptions)} - {own.name for own in fields(ReadOptions)}
        for name in sorted(for_a_model | set(self._for_a_model)) if instead else ():
            if getattr(self, name) != getattr(type(self), name):
                raise PreftuneError(
                    f"--{name.rstrip('_')} is given, but {instead} scores without a model.",
                    "Remove one of the two.",
                )

    _for_a_model: ClassVar[tuple[str, ...]] = ()


@dataclass(frozen=True, kw_only=True)
class RowOutputOptions:
    """Output"""

    output: Annotated[Location | None, About("a new .jsonl or .csv file (default: standard output)")] = None
    column_prefix: Annotated[str | None, About("put in front of the names of the new columns")] = None
    resume: Annotated[
        bool, About("continue an interrupted job with this --output; false starts it again")
    ] = True


@dataclass(frozen=True, kw_only=True)
class ScoreOptions(RowOutputOptions, ScoringOptions):
    pass


@dataclass(frozen=True, kw_only=True)
class MeasureOptions:
    """Evaluation"""

    by: Annotated[str | None, About("also give the metrics for each value of this column")] = None
    max_eval_rows: Annotated[int | None, About("measure a random sample of this size", at_least=1)] = None
    json: Annotated[bool, About("print one JSON object")] = False


@dataclass(frozen=True, kw_only=True)
class EvalOptions(GenerationEvalOptions, MeasureOptions, ScoringOptions):
    """Evaluation"""

    _for_a_model = (
        *("ref_model", "beta"),
        *("predict_with_generate", "max_new_tokens", "num_beams", "generation_temperature"),
    )

    ref_model: Annotated[
        ModelSource | None,
        About("the reference for a policy's implicit reward, or none (default: that of its run)"),
    ] = None
    beta: Annotated[
        float | None,
        About("makes that reward log-odds, for calibration (default: that of its DPO or KTO run)", above=0),
    ] = None
    preview: Annotated[int, About("the most confident mistakes to show", at_least=0)] = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_generation()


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

    output: Annotated[Location | None, About("a new .jsonl or .csv file (default: standard output)")] = None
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


@dataclass(frozen=True, kw_only=True)
class ExportOptions(HubOptions, InferenceOptions):
    """Export"""

    model: Annotated[
        ModelSource, About("a run, checkpoint or adapter", aliases=("model_name_or_path",), positional=True)
    ]
    data: Annotated[
        DataSource | None,
        About("rows on which to measure how far the scores move (default: a few built in)", several=True),
    ] = None  # type: ignore[assignment]
    output_dir: Annotated[Location, About("a new folder; {model} is filled in", aliases=("output",))] = (
        "{model}-merged"
    )
    dtype: Annotated[
        Literal["auto", "float32", "bfloat16", "float16"],
        About("of the saved weights; auto is float32, which rounds nothing away", aliases=("torch_dtype",)),
    ] = "auto"
    to: Annotated[
        Literal["folder", "ollama", "gguf"],
        About("what to make of the merged folder, which is always written"),
    ] = "folder"
    name: Annotated[str | None, About("the model's name in Ollama (default: that of the run's folder)")] = (
        None
    )
    quantization: Annotated[
        str | None, About("for Ollama or GGUF, such as q8_0 or q4_K_M (default: none, so 16 bits)")
    ] = None
    llama_cpp: Annotated[
        Location | None, About("for GGUF, a clone of llama.cpp (default: its programs are on the PATH)")
    ] = None
    merge_into: Annotated[
        Literal["dequantized", "original"] | None,
        About(
            "after QLoRA: the base as training saw it, or as it was before quantising (default: dequantized)"
        ),
    ] = None
    max_eval_rows: Annotated[int, About("of --data, a random sample of this size", at_least=1)] = 64
    json: Annotated[bool, About("print one JSON object")] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, targets in (
            ("name", ["ollama"]),
            ("llama_cpp", ["gguf"]),
            ("quantization", ["gguf", "ollama"]),
        ):
            if getattr(self, name) and self.to not in targets:
                raise PreftuneError(
                    f"--{name} is for another target.", f"Add --to {' or --to '.join(targets)}."
                )
