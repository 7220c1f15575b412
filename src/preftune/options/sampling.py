"""Options of the commands in which a model writes, and in which what it wrote is rewarded."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, TypeAlias

from preftune.console import count
from preftune.errors import PreftuneError
from preftune.options.common import CommonOptions
from preftune.options.judging import JudgeOptions
from preftune.options.schema import About, Live
from preftune.options.types import ModelSource

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    Models: TypeAlias = ModelSource | Sequence[ModelSource]
    Functions: TypeAlias = str | Callable[..., Any] | Sequence[str | Callable[..., Any]]
    Labels: TypeAlias = str | Sequence[str]
else:
    Models = Functions = list[str] | Live
    Labels = list[str]


@dataclass(frozen=True, kw_only=True)
class PromptOptions(CommonOptions):
    """Prompts and replies"""

    prompt_tokens: Annotated[
        list[int] | None,
        About("make the prompt a text's first N tokens; of two numbers, N is drawn for each row", at_least=1),
    ] = None
    min_text_length: Annotated[
        int, About("with --prompt_tokens, leave out texts of fewer characters", at_least=0)
    ] = 0
    max_new_tokens: Annotated[
        int | None,
        About(
            "a reply's budget (default: --max_completion_length, else 128 or half of --max_length)",
            aliases=("response_length",),
            at_least=1,
            replaces=("max_completion_length",),
        ),
    ] = None
    min_reply_budget: Annotated[
        int | None, About("draw each row's budget between this and --max_new_tokens", at_least=1)
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        sizes = self.prompt_tokens or []
        if len(sizes) > 2 or sizes != sorted(sizes):
            raise PreftuneError(
                f"--prompt_tokens is {' '.join(map(str, sizes))}.",
                "Give one number, or the least and the most.",
            )
        if self.min_text_length and not sizes:
            raise PreftuneError("--min_text_length is given for whole prompts.", "Add --prompt_tokens.")
        if len({self.max_new_tokens, self.max_completion_length} - {None}) > 1:
            raise PreftuneError(
                "--max_new_tokens and --max_completion_length both set a reply's budget.", "Keep one of them."
            )


@dataclass(frozen=True, kw_only=True)
class RewardOptions(JudgeOptions, PromptOptions):
    """Rewards"""

    _for_a_judge: ClassVar[tuple[str, ...]] = ("reference_column", "judge_template", "judge_labels")

    reward_model: Annotated[
        Models | None, About("one or more reward models or classifiers", aliases=("reward_model_path",))
    ] = None
    reward_label: Annotated[
        Labels | None, About("the label whose logit is the reward: one for each classifier, or one for all")
    ] = None
    reward_function: Annotated[
        Functions | None,
        About("one or more functions, as file.py:name or module:name", aliases=("reward_funcs",)),
    ] = None
    judge: Annotated[ModelSource | None, About("a judge: the reward is the chance that a reply wins")] = None
    reference_column: Annotated[
        str | None,
        About(
            "the answer that the judge compares each reply with (default: the prompt's other replies, or "
            "for a single reply the row's own answer)"
        ),
    ] = None
    reward_weights: Annotated[
        list[float] | None, About("for the models, then the functions, then the judge (default: 1 each)")
    ] = None
    missing_eos_penalty: Annotated[
        float, About("taken off the reward of a reply that its budget cut off", at_least=0)
    ] = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in self._for_a_judge:
            if getattr(self, name) and self.judge is None:
                raise PreftuneError(f"--{name} is given, but there is no judge.", "Add --judge.")
        if self.reward_label and not self.reward_model:
            raise PreftuneError("--reward_label is given, but there is no classifier.", "Add --reward_model.")
        if self.reward_weights and len(self.reward_weights) != self.reward_count:
            raise PreftuneError(
                f"--reward_weights has {count(len(self.reward_weights), 'number')} for "
                f"{count(self.reward_count, 'reward')}.",
                "Give one for each: the models, then the functions, then the judge.",
            )

    @property
    def reward_count(self) -> int:
        return len(listed(self.reward_model)) + len(listed(self.reward_function)) + (self.judge is not None)


def require_a_reward(options: RewardOptions, command: str) -> None:
    if not options.reward_count:
        raise PreftuneError(
            f"{command} needs a reward.", "Give --reward_model, --reward_function or --judge."
        )


def listed(value: Any) -> list[Any]:
    """An option that a call may give singly is a list once it has been read."""
    return value or []
