"""From a model's scores on held-out rows to the metrics that `eval` and `summary.json` give."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean
from typing import Any, Self, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from preftune.console import quote
from preftune.data.cells import column_value, is_blank
from preftune.data.examples import Example, Labelled, Pair, recast
from preftune.data.lazy import mapped, taken
from preftune.data.transcripts import last_completion
from preftune.data.unpairing import rivals
from preftune.evaluation.intervals import (
    Estimate,
    Units,
    auc_interval,
    balanced_accuracy,
    count_of,
    gain_interval,
    share_interval,
    units_of,
)
from preftune.evaluation.text import headline_of
from preftune.kinds import Metrics, Ranking
from preftune.methods.base import Batch
from preftune.rewards.judges import order_metrics
from preftune.tensors import wins

_CONFIDENCE_BINS = 5
_LARGEST_LOSS = 700  # beyond it, a perplexity is no float


@dataclass(frozen=True)
class Ranked:
    """Pairs as a model ranked them: how often it is right, whether length explains that, how sure it is."""

    pairs: Sequence[Example]
    preference: Tensor
    """[pairs, 2]: the numbers by which the chosen and the rejected completion are ranked."""
    chances: Tensor | None = None
    """The model's probability that the chosen completion is the better one, if its numbers give one."""

    @cached_property
    def outcomes(self) -> NDArray[np.float64]:
        return wins(self.preference).double().numpy()

    @cached_property
    def units(self) -> Units:
        return units_of(self.pairs)

    def metrics(self) -> Metrics:
        return {
            "accuracy": float(self.outcomes.mean()),
            "interval": share_interval(self.outcomes, self.units),
            "ties": int((self.outcomes == 0.5).sum()),
            "prompts": count_of(self.units),
            **self._against_length(),
            **self._calibration(),
        }

    def mistakes(self, most: int) -> list[dict[str, Any]]:
        """The widest first. They are the first place to look for wrong labels."""
        margins = (self.preference[:, 1] - self.preference[:, 0]).tolist()
        wrong = sorted(np.flatnonzero(self.outcomes == 0).tolist(), key=lambda place: -margins[place])
        return [
            {
                "where": self.pairs[place].row.where,
                "prompt": self.pairs[place].prompt,
                **dict(zip(("chosen", "rejected"), self.pairs[place].completions, strict=True)),
                "margin": margins[place],
                **({} if self.chances is None else {"confidence": 1 - float(self.chances[place])}),
            }
            for place in wrong[:most]
        ]

    def _against_length(self) -> Metrics:
        lengths = np.array(
            [[len(last_completion(p.prompt, completion)) for completion in p.completions] for p in self.pairs]
        )
        sign = np.sign(lengths[:, 0] - lengths[:, 1])
        # The rule to beat is the better of the two on these very rows, which errs against the model.
        rule = "longer" if sign.sum() >= 0 else "shorter"
        by_rule = (1 + (sign if rule == "longer" else -sign)) / 2
        metrics = {
            "length_baseline": float((sign > 0).mean()),
            "length_rule": rule,
            "length_rule_accuracy": float(by_rule.mean()),
            "over_length_interval": gain_interval(self.outcomes, by_rule, self.units),
        }
        for side, rows in (("shorter", sign < 0), ("longer", sign > 0)):
            metrics[f"{side}_pairs"] = int(rows.sum())
            if rows.any():
                metrics[f"{side}_accuracy"] = float(self.outcomes[rows].mean())
                metrics[f"{side}_interval"] = share_interval(self.outcomes[rows], self.units[rows])
        return metrics | balanced_accuracy(self.outcomes, sign, self.units)

    def _calibration(self) -> Metrics:
        """A model that is 80% sure should be right in 80% of such pairs (Guo et al. 2017)."""
        if self.chances is None:
            return {}
        chances = self.chances.double().numpy()
        sure = np.maximum(chances, 1 - chances)
        places = np.minimum((2 * sure - 1) * _CONFIDENCE_BINS, _CONFIDENCE_BINS - 1).astype(int)
        bins = [
            {
                "n": int(rows.sum()),
                "confidence": float(sure[rows].mean()),
                "accuracy": float(self.outcomes[rows].mean()),
            }
            for rows in (places == place for place in np.unique(places))
        ]
        error = sum(own["n"] * abs(own["confidence"] - own["accuracy"]) for own in bins) / len(sure)
        return {
            "confidence": float(sure.mean()),
            "calibration_error": error,
            "brier": float(np.square(1 - chances).mean()),
            "calibration": bins,
        }


def places_by(examples: Sequence[Example], column: str) -> dict[str, list[int]]:
    """The places of the examples with each value of a column, in the values' order."""
    places = defaultdict(list)
    for place, example in enumerate(examples):
        value = column_value(example.row, column)
        name = "(blank)" if is_blank(value) else value.strip() if isinstance(value, str) else quote(value)
        places[name].append(place)
    return dict(sorted(places.items()))


@dataclass(frozen=True)
class Evaluation:
    batch: Batch
    ranking: Ranking
    beta: float | None = None
    """What makes a reward of a policy's log-ratio to its reference."""
    in_log_odds: bool = True
    """A function's rewards have no such scale, and so no calibration."""

    def of_rows(self, rows: list[int]) -> "Evaluation":
        batch = self.batch
        ref_scores, auxiliary = (None if t is None else t[rows] for t in (batch.ref_scores, batch.auxiliary))
        examples = taken(batch.examples, rows)
        return replace(
            self, batch=Batch(examples, batch.scores[rows], batch.lengths[rows], ref_scores, auxiliary)
        )

    @cached_property
    def metrics(self) -> Metrics:
        batch, ranking = self.batch, self.ranking
        metrics: Metrics = {"n": len(batch.examples)}
        if isinstance(batch.examples[0], Labelled):
            return metrics | self._of_labelled()
        if self.ranked is None:
            loss = self._loss
            perplexity = math.exp(min(loss.value, _LARGEST_LOSS))
            return metrics | {
                "clusters": count_of(self._units),
                "loss": loss.value,
                "loss_interval": loss.interval(self._units),
                "perplexity": perplexity,
            }
        metrics |= self.ranked.metrics() | {"ranked_by": ranking}
        if ranking == "verdict":
            assert batch.auxiliary is not None
            metrics |= order_metrics(batch.scores, batch.auxiliary)
        elif ranking != "reward":
            metrics["likelihood_accuracy"] = fmean(wins(batch.scores).tolist())
            metrics["mean_likelihood_accuracy"] = fmean(
                wins(batch.ranking_scores("mean_likelihood")).tolist()
            )
        return metrics

    def change_from(self, before: Self) -> Metrics:
        """On the same rows: the gain in the headline metric, and what says whether to believe it."""
        return self._gain_over(before) | self._margin_gain_over(before) | self._movement_from(before)

    def change_from_reference(self) -> Metrics:
        assert self.batch.ref_scores is not None
        return self._movement_from(replace(self, batch=replace(self.batch, scores=self.batch.ref_scores)))

    def _margin_gain_over(self, before: Self) -> Metrics:
        if not self.ranked or not before.ranked:
            return {}
        after, earlier = (own.preference[:, 0] - own.preference[:, 1] for own in (self.ranked, before.ranked))
        return {"margin_gain_interval": Estimate.mean((after - earlier).numpy()).interval(self.ranked.units)}

    def _movement_from(self, before: Self) -> Metrics:
        """Of a policy, in nats a token. A ranking hides that it hardly moved, or collapsed."""
        batch = self.batch
        if self.ranking in ("reward", "verdict"):
            return {}
        metrics = {"movement": float((batch.scores - before.batch.scores).abs().sum() / batch.lengths.sum())}
        good = batch.labels if isinstance(batch.examples[0], Labelled) else slice(None)
        if tokens := int(batch.lengths[good, 0].sum()):
            for name, own in (("good_loss_before", before.batch), ("good_loss", batch)):
                metrics[name] = -float(own.scores[good, 0].sum()) / tokens
        return metrics

    def _gain_over(self, before: Self) -> Metrics:
        name = headline_of(self.metrics)
        if name is None:
            return {}
        gain = self.metrics[name] - before.metrics[name]
        if name == "accuracy":
            assert self.ranked
            assert before.ranked
            interval = gain_interval(self.ranked.outcomes, before.ranked.outcomes, self.ranked.units)
        elif name == "auc":
            # Paired, but never closed as it would be where both models are all right or all tied.
            paired = (self._auc - before._auc).interval(self._units) or [gain, gain]
            own = [end - before.metrics[name] for end in self.metrics["auc_interval"]]
            interval = paired if before._auc.pulls.any() else own
        else:
            return {"gain": gain, "gain_interval": (self._loss - before._loss).interval(self._units)}
        return {"gain": gain, "gain_interval": interval}

    @cached_property
    def ranked(self) -> Ranked | None:
        """The pairs; of labelled rows, those that a good and a bad completion to one prompt make."""
        pairs, values = self.batch.examples, self.batch.ranking_scores(self.ranking)
        if isinstance(pairs[0], Labelled):
            completions = self._labelled
            if not (found := list(rivals(completions))):
                return None
            values = values[:, 0][torch.tensor(found)]

            def pair(places: tuple[int, int]) -> Pair:
                good, bad = (completions[place] for place in places)
                return recast(Pair, good, chosen=good.completion, rejected=bad.completion)

            pairs = mapped(pair, found)
        elif not isinstance(pairs[0], Pair):
            return None
        if self.ranking == "verdict":
            return Ranked(pairs, values, values[:, 0])
        scale = self._scale
        return Ranked(pairs, values, torch.sigmoid(scale * (values[:, 0] - values[:, 1])) if scale else None)

    def _of_labelled(self) -> Metrics:
        good = torch.tensor([example.good for example in self._labelled])
        rewards = (self._scale or 1) * self.batch.ranking_scores(self.ranking)[:, 0]
        metrics: Metrics = {
            "ranked_by": self.ranking,
            "good": int(good.sum()),
            "clusters": count_of(self._units),
        }
        for name, rows in (("good_reward", good), ("bad_reward", ~good)):
            if rows.any():
                mean = Estimate.mean(rewards[rows].numpy())
                metrics |= {name: mean.value, f"{name}_interval": mean.interval(self._units[rows.numpy()])}
        if good.any() and not good.all():
            metrics |= {
                "auc": self._auc.value,
                "auc_interval": auc_interval(self._auc, self._units, good.numpy()),
            }
        return metrics | ({"pairs": len(self.ranked.pairs)} | self.ranked.metrics() if self.ranked else {})

    @property
    def _scale(self) -> float | None:
        """Times this, the difference between two completions is log-odds."""
        return {"reward": 1.0, "implicit_reward": self.beta}.get(self.ranking) if self.in_log_odds else None

    @property
    def _labelled(self) -> Sequence[Labelled]:
        return cast(Sequence[Labelled], self.batch.examples)

    @cached_property
    def _units(self) -> Units:
        return units_of(self.batch.examples)

    @cached_property
    def _auc(self) -> Estimate:
        values = self.batch.ranking_scores(self.ranking)[:, 0]
        return Estimate.auc(values.numpy(), [example.good for example in self._labelled])

    @property
    def _loss(self) -> Estimate:
        return Estimate.ratio(-self.batch.scores[:, 0].numpy(), self.batch.lengths[:, 0].numpy())
