"""Options of the commands in which a trained policy generates."""

from dataclasses import dataclass, fields
from typing import Annotated

from preftune.config.inference import MeasureOptions, RowOutputOptions, SplitChoice
from preftune.config.judging import ForecastOptions
from preftune.config.rollouts import EpisodeOptions, ServerOptions
from preftune.config.sampling import RewardOptions, require_a_reward
from preftune.config.schema import About, DataSource, Location, Locations, ModelSource
from preftune.errors import PreftuneError
from preftune.kinds import Pairing

_SAMPLES_TO_RANK = 4
_WITH_VOTES_ALONE = ("votes", "model", "baseline", "output", "preview", "json", "quiet", "skip_bad_rows")


@dataclass(frozen=True, kw_only=True)
class DecodingOptions(ServerOptions, ForecastOptions, RewardOptions, SplitChoice):
    """Decoding"""

    num_samples: Annotated[
        int,
        About("completions to each prompt", aliases=("num_return_sequences", "best_of"), at_least=1),
    ] = 1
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
        self.check_server()
        beams, greedy = self.num_beams > 1, self.greedy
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
        if beams and (self.use_vllm or self.server_url or getattr(self, "has_episodes", False)):
            raise PreftuneError(
                "beam search takes neither a server nor several turns.", "Remove --num_beams."
            )
        if self.length_penalty != 1 and not beams:
            raise PreftuneError("--length_penalty is for beam search.", "Add --num_beams.")
        if self.missing_eos_penalty and not self.reward_count:
            raise PreftuneError("--missing_eos_penalty is given, but there is no reward.", "Remove it.")

    @property
    def greedy(self) -> bool:
        return self.do_sample is False or self.temperature == 0


@dataclass(frozen=True, kw_only=True)
class QuestionOptions(DecodingOptions, EpisodeOptions):
    """Prompts and completions"""

    data: Annotated[
        DataSource | None,
        About(
            "one or more files, folders, globs, hub ids or save_to_disk folders",
            aliases=("dataset_name",),
            several=True,
        ),
    ] = None  # type: ignore[assignment]
    prompt: Annotated[str | None, About("one prompt, instead of --data", replaces=("data",))] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.data is None and self.prompt is None:
            raise PreftuneError("--data is missing.", "Give a file of prompts, or one in --prompt.")
        if self.data is not None and self.prompt is not None:
            raise PreftuneError("--data and --prompt both give the prompts.", "Keep one of the two.")


@dataclass(frozen=True, kw_only=True)
class GenerateOptions(RowOutputOptions, QuestionOptions):
    """Output"""

    keep_all: Annotated[bool, About("with a reward, write every completion and not only the best")] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.keep_all and not self.reward_count:
            raise PreftuneError("--keep_all is given, but there is no reward.", "Remove it.")


@dataclass(frozen=True, kw_only=True)
class PairsOptions(DecodingOptions):
    """Pairs"""

    _for_a_judge = ("judge_template", "judge_labels")

    output: Annotated[Location | None, About("a new .jsonl or .csv file (default: standard output)")] = None
    num_samples: Annotated[
        int,
        About(
            "completions to each prompt (default: with a reward 4, or all the beams; else 1)",
            aliases=("num_return_sequences", "num_generations"),
            at_least=1,
        ),
    ] = None  # type: ignore[assignment]
    reference_column: Annotated[
        str | None,
        About("without a reward, the chosen completion; with a judge, what it compares each completion with"),
    ] = None
    pairing: Annotated[
        Pairing | None,
        About("which of a prompt's completions become pairs (default: best_worst)"),
    ] = None
    min_gap: Annotated[float, About("leave out pairs whose scores are closer than this", at_least=0)] = 0.0
    keep_columns: Annotated[list[str] | None, About("other columns to carry over, such as subset")] = None
    resume: Annotated[
        bool, About("continue an interrupted job with this --output; false starts it again")
    ] = True

    def __post_init__(self) -> None:
        ranked = self.reward_count > 0
        if self.num_samples is None:
            most = self.num_beams if self.num_beams > 1 else _SAMPLES_TO_RANK
            object.__setattr__(self, "num_samples", most if ranked else 1)
        super().__post_init__()
        if ranked and self.num_samples < 2:
            raise PreftuneError("one completion to a prompt makes no pair.", "Raise --num_samples.")
        if ranked and self.reference_column and self.judge is None:
            raise PreftuneError(
                "--reference_column and the reward both say which completion is chosen.",
                "Keep one of the two.",
            )
        for name in ("min_gap", "pairing"):
            if getattr(self, name) and not ranked:
                raise PreftuneError(f"--{name} is given, but there is no reward.", "Remove it.")


@dataclass(frozen=True, kw_only=True)
class CompareOptions(MeasureOptions, DecodingOptions, EpisodeOptions):
    """Comparison"""

    model: Annotated[
        ModelSource,
        About("a hub id, or a model, adapter, run or checkpoint folder", aliases=("model_name_or_path",)),
    ] = None  # type: ignore[assignment]
    votes: Annotated[
        Locations | None,
        About("files from `label` or `compare --output`; without a scorer, they give the verdict"),
    ] = None
    baseline: Annotated[
        ModelSource | None,
        About("the policy to compare --model with, named in the same way (default: the start of its run)"),
    ] = None
    data: Annotated[
        DataSource | None,
        About(
            "prompts, as for `generate` (default: the run's held-out ones)",
            aliases=("dataset_name",),
            several=True,
        ),
    ] = None  # type: ignore[assignment]
    preview: Annotated[int, About("prompts to show with both completions", at_least=0)] = 3
    output: Annotated[
        Location | None, About("a new JSON file for the metrics and all completions, which `report` shows")
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.votes and not self.reward_count:
            for own in fields(self):
                if own.name not in _WITH_VOTES_ALONE and getattr(self, own.name) != own.default:
                    raise PreftuneError(
                        f"--{own.name} is given, but with --votes alone nothing is generated.",
                        "Remove it, or add --judge, --reward_model or --reward_function.",
                    )
            return
        if self.model is None:
            raise PreftuneError(
                "--model is missing.", "Give a hub id, or a model, adapter, run or checkpoint folder."
            )
        require_a_reward(self, "compare")
