"""How well a judge behind an API agrees with the data's labels, and whether position or length sways it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import NDArray

from preftune.data.examples import Example, Pair
from preftune.data.splits.split import Split
from preftune.data.transcripts import last_completion
from preftune.evaluation.intervals import Estimate, share_interval, units_of
from preftune.kinds import Metrics
from preftune.rewards.api.judge import ApiJudge

if TYPE_CHECKING:
    from preftune.evaluation.metrics import Evaluation


@dataclass(frozen=True)
class JudgeEval:
    examples: list[Example]
    values: NDArray[np.float64]
    """For a pair, the chosen completion's result as A and as B. For one completion, its score."""
    usage: Metrics

    @classmethod
    def of(cls, judge: ApiJudge, split: Split) -> Self:
        def ask(example: Example) -> tuple[Example, tuple[float, ...] | None]:
            if isinstance(example, Pair):
                return example, judge.compare(example, *example.completions).orders
            score = judge.score(example, *example.completions).value
            return example, None if score is None else (score,)

        answers = list(judge.map(ask, list(split.examples)))
        for example, _ in filter(lambda answer: answer[1] is None, answers):
            split.row_log.drop(example.row, "not_judged")
        judged = [(example, values) for example, values in answers if values]
        return cls([own for own, _ in judged], np.array([own for _, own in judged], float), judge.conclude())

    def evaluation(self) -> Evaluation:
        import torch

        from preftune.evaluation.metrics import Evaluation
        from preftune.methods.base import Batch

        values = np.column_stack([self._results, 1 - self._results]) if self._has_pairs else self.values
        scores = torch.tensor(values)
        return Evaluation(Batch(self.examples, scores, torch.ones_like(scores)), "reward", in_log_odds=False)

    def metrics(self) -> Metrics:
        """Beside those of `evaluation`."""
        if not self._has_pairs:
            return {"judge": self.usage}
        (first, second), results, units = self.values.T, self._results, units_of(self.examples)
        picks_a = (first + 1 - second) / 2
        metrics = {
            "judge": self.usage,
            "ranked_by": "verdict",
            "single_order_accuracy": float(self.values.mean()),
            "consistency": float((first == second).mean()),
            "share_a": float(picks_a.mean()),
            "share_a_interval": share_interval(picks_a, units),
        }
        if (decided := results != 0.5).any():
            metrics["decided_accuracy"] = float(results[decided].mean())
            metrics["decided_interval"] = share_interval(results[decided], units[decided])
        sizes = np.array(
            [[len(last_completion(e.prompt, own)) for own in e.completions] for e in self.examples]
        )
        if (rows := decided & (sizes[:, 0] != sizes[:, 1])).any():
            by_the_labels = (sizes[:, 0] > sizes[:, 1])[rows]
            by_the_judge = np.where(by_the_labels, results[rows], 1 - results[rows])
            bias = Estimate.mean(by_the_judge - by_the_labels)
            metrics |= {"length_bias": bias.value, "length_bias_interval": bias.interval(units[rows])}
        return metrics

    @property
    def _has_pairs(self) -> bool:
        return isinstance(self.examples[0], Pair)

    @property
    def _results(self) -> NDArray[np.float64]:
        first, second = self.values.T
        return np.where(first == second, first, 0.5)
