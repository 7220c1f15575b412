"""The best evaluation so far, and when to give up on a better one."""

from dataclasses import dataclass, field
from typing import Any

from preftune.errors import PreftuneError, nearest
from preftune.options.training import TrainOptions

_LOWER_IS_BETTER = (
    "loss",
    "perplexity",
    "kl",
    "calibration_error",
    "brier",
    "copy_rate",
    "repetition",
    "cut_share",
)


def watched_figure(options: TrainOptions, figures: dict[str, Any]) -> str:
    name = options.metric_for_best_model or ("loss" if "loss" in figures else "reward")
    name = name.removeprefix("eval_")
    known = [key for key, value in figures.items() if isinstance(value, float)]
    if name not in known:
        guess = nearest(name, known)
        raise PreftuneError(
            f"--metric_for_best_model is {name}, which this run does not measure.",
            f"Did you mean {guess}?" if guess else f"Choose from {', '.join(known)}.",
        )
    return name


@dataclass
class Best:
    step: int | None = None
    figures: dict[str, Any] = field(default_factory=dict)
    waited: int = 0
    """Evaluations since the last one that gained more than --early_stopping_threshold."""

    def see(self, step: int, figures: dict[str, Any], options: TrainOptions) -> None:
        name, greater = watched_figure(options, figures), options.greater_is_better
        if greater is None:
            greater = not name.endswith(_LOWER_IS_BETTER)
        gain = (figures[name] - self.figures[name]) * (1 if greater else -1) if self.figures else float("inf")
        self.waited = 0 if gain > options.early_stopping_threshold else self.waited + 1
        if gain > 0:
            self.step, self.figures = step, figures

    def is_out_of_patience(self, options: TrainOptions) -> bool:
        return options.early_stopping_patience is not None and self.waited >= options.early_stopping_patience
