"""How a judge is asked. Training and the commands that use a judge share these."""

from dataclasses import dataclass
from typing import Annotated

from preftune.console import quote
from preftune.data.placeholders import Form
from preftune.errors import PreftuneError
from preftune.options.common import CommonOptions
from preftune.options.schema import About

# SteamSHP's question (Ethayarajh et al. 2022).
DEFAULT_TEMPLATE = (
    "POST: {prompt}\n\nRESPONSE A: {a}\n\nRESPONSE B: {b}\n\nWhich response is better? RESPONSE"
)
DEFAULT_LABELS = ("A", "B")


@dataclass(frozen=True, kw_only=True)
class JudgeOptions(CommonOptions):
    """Judge"""

    judge_template: Annotated[
        str | None,
        About(
            f"the question, with {{prompt}}, {{a}} and {{b}} (default: as trained, else {DEFAULT_TEMPLATE!r})"
        ),
    ] = None
    judge_labels: Annotated[
        list[str] | None, About("the two verdicts, for {a} and for {b} (default: as trained, else A B)")
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        names = sorted(Form.of(self.judge_template or DEFAULT_TEMPLATE).names)
        if names not in (["a", "b"], ["a", "b", "prompt"]):
            raise PreftuneError(
                f"--judge_template has the placeholders {quote(names)}.",
                "Give it {a}, {b} and {prompt}, once each. Write other braces as {{ and }}.",
            )
        if self.judge_labels is not None and not len(self.judge_labels) == len(set(self.judge_labels)) == 2:
            raise PreftuneError(
                f"--judge_labels is {quote(self.judge_labels)}.", "Give two different labels."
            )
