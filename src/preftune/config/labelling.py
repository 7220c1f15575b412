"""Options of `label`."""

from dataclasses import dataclass
from typing import Annotated, Literal

from preftune.config.common import CriterionOptions
from preftune.config.inference import SplitChoice
from preftune.config.judging import ApiJudgeOptions, ForecastOptions, is_an_api_judge
from preftune.config.schema import About, Location
from preftune.errors import PreftuneError


@dataclass(frozen=True, kw_only=True)
class PageOptions:
    """The page, where there is no --judge"""

    host: Annotated[str, About("the address to listen on; 0.0.0.0 opens it to the network")] = "127.0.0.1"
    port: Annotated[int, About("the port; 0 for any free one", at_least=0, at_most=65535)] = 8400
    overlap: Annotated[
        float, About("the share that every person gets, to measure their agreement", at_least=0, at_most=1)
    ] = 0.2
    reward_model: Annotated[
        Location | None, About("a reward model or local judge: the page begins where it is least certain")
    ] = None
    eval_fraction: Annotated[
        float | None,
        About(
            "the share that is drawn at random and marked as held out (default: 0.2 if the rest is ordered "
            "by uncertainty, else 0)",
            at_least=0,
            at_most=1,
        ),
    ] = None
    seed: Annotated[int, About("for the order of the rows, and of A and B", at_least=0, below=2**32)] = 42


@dataclass(frozen=True, kw_only=True)
class LabelOptions(ForecastOptions, ApiJudgeOptions, CriterionOptions, PageOptions, SplitChoice):
    """Labels"""

    output: Annotated[Location, About("a .jsonl file for the votes; the page adds to one that it began")]
    judge: Annotated[
        Location | None, About("a judge, local or as openai:MODEL (default: people, on a page)")
    ] = None
    to: Annotated[
        Literal["pairs", "unpaired"] | None,
        About("compare completions, or rate each alone (default: compare, if any prompt has several)"),
    ] = None
    keep_columns: Annotated[list[str] | None, About("other columns to carry over, such as subset")] = None
    reward_label: Annotated[str | None, About("for a classifier, the label whose logit is the score")] = None
    trust_remote_code: Annotated[bool, About("run code that comes with a local model")] = False
    json: Annotated[bool, About("print one JSON object")] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_api_judge(self.judge, also_for_others=() if self.judge else ("rubric",))
        if not str(self.output).lower().endswith(".jsonl"):
            raise PreftuneError(
                f"--output is {self.output}, but votes are written as JSON Lines.", "End the name in .jsonl."
            )
        for name in PageOptions.__annotations__ if self.judge else ():
            if getattr(self, name) != getattr(PageOptions, name):
                raise PreftuneError(
                    f"--{name} is for the page, but --judge labels without one.", "Remove it."
                )
        has_a_model = self.reward_model or (self.judge and not is_an_api_judge(self.judge))
        for name in () if has_a_model else ("reward_label", "criterion_weights"):
            if getattr(self, name):
                raise PreftuneError(f"--{name} is given, but there is no classifier.", "Add --reward_model.")
        if self.converts:
            raise PreftuneError(
                "an option for reading verdicts is given, but these rows are yet to get theirs.",
                "Remove --prefer, --winner_values, --ranked, --pairing and --threshold.",
            )
