"""Options of a judge behind an OpenAI-compatible API."""

from dataclasses import dataclass, fields
from typing import Annotated, Any

from preftune.config.schema import About, Location
from preftune.errors import PreftuneError

API_PREFIX = "openai:"
KEY_VARIABLE, URL_VARIABLE = "OPENAI_API_KEY", "OPENAI_BASE_URL"
_NOT_FOR_KWARGS = ("model", "messages", "stream", "n")


def is_an_api_judge(judge: object) -> bool:
    return isinstance(judge, str) and judge.startswith(API_PREFIX)


@dataclass(frozen=True, kw_only=True)
class ApiJudgeOptions:
    """A judge behind an API, named as --judge openai:MODEL"""

    rubric: Annotated[
        Location | None,
        About("a text file that says what makes a completion good (default: correct, safe, complete, clear)"),
    ] = None
    judge_base_url: Annotated[
        str | None,
        About(f"the server, such as http://localhost:11434/v1 (default: {URL_VARIABLE}, else OpenAI's)"),
    ] = None
    judge_kwargs: Annotated[
        dict[str, Any] | None,
        About('more fields for each request, as in {"max_tokens": 4096}; null leaves one out'),
    ] = None
    judge_concurrency: Annotated[int, About("calls at a time", at_least=1, at_most=512)] = 8
    judge_timeout: Annotated[float, About("seconds after which a call is tried again", above=0)] = 120.0
    judge_max_calls: Annotated[
        int | None, About("stop before making more calls; cached answers do not count", at_least=0)
    ] = None
    judge_max_failures: Annotated[
        float, About("stop if more than this share of the questions gets no verdict", at_least=0, at_most=1)
    ] = 0.1

    def check_api_judge(self, judge: object, also_for_others: tuple[str, ...] = ()) -> None:
        if not is_an_api_judge(judge):
            names = [own.name for own in fields(ApiJudgeOptions) if own.name not in also_for_others]
            names += ["dry_run"] if isinstance(self, ForecastOptions) else []
            for name in (name for name in names if getattr(self, name) != getattr(type(self), name)):
                raise PreftuneError(
                    f"--{name} is for a judge behind an API.", "Add --judge openai:MODEL, or remove it."
                )
            return
        if judge == API_PREFIX:
            raise PreftuneError("--judge names no model.", "Write it as openai:MODEL.")
        for name in filter(lambda name: getattr(self, name, None), ("judge_template", "judge_labels")):
            raise PreftuneError(f"--{name} is for a local judge.", "Say what matters in --rubric.")
        for name in filter((self.judge_kwargs or {}).__contains__, _NOT_FOR_KWARGS):
            raise PreftuneError(f"--judge_kwargs sets {name}, which preftune sets itself.", "Remove it.")
        if {"@", "?"} & set(self.judge_base_url or ""):
            raise PreftuneError(
                "--judge_base_url has a password or a query in it, which a run would save.",
                f"Put the key in {KEY_VARIABLE}, or the address in {URL_VARIABLE}.",
            )


@dataclass(frozen=True, kw_only=True)
class ForecastOptions:
    """A judge behind an API, named as --judge openai:MODEL"""

    dry_run: Annotated[bool, About("only count the calls and tokens that the judge would take")] = False


API_JUDGE_OPTIONS = tuple(own.name for own in fields(ApiJudgeOptions))
OF_THE_VERDICTS = ("rubric", "judge_kwargs")
"""The others only say how the judge is reached."""
