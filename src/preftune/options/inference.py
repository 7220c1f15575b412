"""Options of the commands that use a model without training it."""

from dataclasses import dataclass
from typing import Annotated, Literal

from preftune.errors import PreftuneError
from preftune.options.judging import JudgeOptions
from preftune.options.reading import ReadOptions, RecipeOptions
from preftune.options.sampling import RewardOptions
from preftune.options.schema import About
from preftune.options.types import Location, ModelSource


@dataclass(frozen=True, kw_only=True)
class UseOptions(JudgeOptions):
    """Model"""

    as_: Annotated[
        Literal["judge", "policy"] | None,
        About("use a language model as a judge, or a judge as a policy (default: as trained)"),
    ] = None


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
class GenerateOptions(RowOutputOptions, RewardOptions, SplitChoice):
    """Decoding"""

    num_samples: Annotated[
        int,
        About(
            "replies to each prompt; with a reward, the best is kept",
            aliases=("num_return_sequences", "best_of"),
            at_least=1,
        ),
    ] = 1
    keep_all: Annotated[bool, About("with a reward, write every reply and not only the best")] = False
    do_sample: Annotated[
        bool | None, About("false takes the likeliest token each time (default: true, without beams)")
    ] = None
    temperature: Annotated[float, About("divides the logits; 0 is greedy", at_least=0)] = 1.0
    top_k: Annotated[int, About("sample among so many likeliest tokens; 0 for all", at_least=0)] = 0
    top_p: Annotated[
        float, About("sample among the likeliest tokens that have this much probability", above=0, at_most=1)
    ] = 1.0
    num_beams: Annotated[int, About("above 1, beam search instead of sampling", at_least=1)] = 1
    length_penalty: Annotated[float, About("a beam's score is divided by its length to this power")] = 1.0
    seed: Annotated[int, About("for the samples, budgets and openings", at_least=0, below=2**32)] = 42

    def __post_init__(self) -> None:
        super().__post_init__()
        beams, greedy = self.num_beams > 1, self.do_sample is False or self.temperature == 0
        shaped = {
            "do_sample": self.do_sample,
            "temperature": self.temperature not in (0, 1),
            "top_k": self.top_k,
            "top_p": self.top_p < 1,
        }
        if (beams or greedy) and (name := next(filter(shaped.get, shaped), None)):
            raise PreftuneError(
                f"--{name} is for sampling, but this is {'beam' if beams else 'greedy'} search.", "Remove it."
            )
        if (beams or greedy) and self.num_samples > self.num_beams:
            raise PreftuneError(
                f"--num_samples is {self.num_samples}, but the search finds {self.num_beams}.",
                "Raise --num_beams, or sample.",
            )
        if self.length_penalty != 1 and not beams:
            raise PreftuneError("--length_penalty is for beam search.", "Add --num_beams.")
        for name in ("keep_all", "missing_eos_penalty"):
            if getattr(self, name) and not self.reward_count:
                raise PreftuneError(f"--{name} is given, but there is no reward.", "Remove it.")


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
