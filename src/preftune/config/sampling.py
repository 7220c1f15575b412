"""Options of the commands in which a model generates, and in which its completions are rewarded."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, TypeAlias

from preftune.config.common import CommonOptions, CriterionOptions, JudgeOptions
from preftune.config.judging import ApiJudgeOptions
from preftune.config.schema import About, Functions, Live, ModelSource
from preftune.console import count
from preftune.errors import PreftuneError

if TYPE_CHECKING:
    from collections.abc import Sequence

    Models: TypeAlias = ModelSource | Sequence[ModelSource]
    Labels: TypeAlias = str | Sequence[str]
else:
    Models = list[str] | Live
    Labels = list[str]


@dataclass(frozen=True, kw_only=True)
class PromptOptions(CommonOptions):
    """Prompts and completions"""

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
            "a completion's budget (default: --max_completion_length, else 128 or half of --max_length)",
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
                "--max_new_tokens and --max_completion_length both set a completion's budget.",
                "Keep one of them.",
            )


@dataclass(frozen=True, kw_only=True)
class RewardOptions(ApiJudgeOptions, CriterionOptions, JudgeOptions, PromptOptions):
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
        About(
            "one or more functions, as file.py:name or module:name, or built-in ones",
            aliases=("reward_funcs",),
        ),
    ] = None
    reward_timeout: Annotated[
        float | None, About("seconds that a function may take for a batch (default: no limit)", above=0)
    ] = None
    judge: Annotated[
        ModelSource | None,
        About("a judge, local or as openai:MODEL: the reward is the chance that a completion wins"),
    ] = None
    reference_column: Annotated[
        str | None,
        About(
            "what the judge compares each completion with (default: the prompt's other completions, or "
            "for a single completion the row's own completion)"
        ),
    ] = None
    reward_weights: Annotated[
        list[float] | None,
        About(
            "for the models, the functions, the judge and the environment, in that order (default: 1 each)"
        ),
    ] = None
    missing_eos_penalty: Annotated[
        float, About("taken off the reward of a completion that its budget truncated", at_least=0)
    ] = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_api_judge(self.judge)
        for name in self._for_a_judge:
            if getattr(self, name) and self.judge is None:
                raise PreftuneError(f"--{name} is given, but there is no judge.", "Add --judge.")
        if self.reward_timeout and not self.reward_function:
            raise PreftuneError(
                "--reward_timeout is given, but there is no function.", "Add --reward_function."
            )
        for name in ("reward_label", "criterion_weights"):
            if getattr(self, name) and not self.reward_model:
                raise PreftuneError(f"--{name} is given, but there is no classifier.", "Add --reward_model.")
        if self.reward_weights and len(self.reward_weights) != self.reward_count:
            raise PreftuneError(
                f"--reward_weights has {count(len(self.reward_weights), 'number')} for "
                f"{count(self.reward_count, 'reward')}.",
                "Give one for each: the models, then the functions, then the judge, then the environment.",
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


@dataclass(frozen=True, kw_only=True)
class GenerationEvalOptions:
    """Generation during evaluation"""

    predict_with_generate: Annotated[
        bool | None,
        About(
            "have the policy complete every prompt, for chrF and the copy rate (default: in eval, on "
            "demonstrations and for encoder-decoders)",
            aliases=("generate_during_eval",),
        ),
    ] = None
    max_new_tokens: Annotated[
        int | None,
        About(
            "a completion's budget (default: half as much again as the longest reference)",
            aliases=("generation_max_length",),
            at_least=1,
        ),
    ] = None
    num_beams: Annotated[
        int, About("above 1, beam search instead of greedy", aliases=("generation_num_beams",), at_least=1)
    ] = 1
    generation_temperature: Annotated[
        float, About("above 0, sampling instead of greedy, for a model that will be used so", at_least=0)
    ] = 0.0

    def check_generation(self) -> None:
        if self.generation_temperature and self.num_beams > 1:
            raise PreftuneError(
                "--generation_temperature is for sampling, but this is beam search.", "Remove it."
            )
