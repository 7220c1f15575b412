"""From a model's scores on held-out rows to the figures that `eval` and `summary.json` give."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from preftune.data.examples import Labelled, Pair, recast
from preftune.data.trees import Item
from preftune.data.unpairing import rivals
from preftune.evaluation.metrics import accuracy, area_under_curve, order_figures, pair_figures
from preftune.kinds import Ranking
from preftune.methods.base import Batch


def batch_of(items: Sequence[Item], scores: Tensor, reference: Tensor | None) -> Batch:
    """Columns beyond the trees' own branches belong to the asides."""
    own = len(items[0].tree.branches)
    reference = None if reference is None else reference.to(scores.device)
    aside = None
    if scores.shape[1] > own:
        aside = scores[:, own:] if reference is None else scores[:, own:] - reference[:, own:]
    return Batch(
        [item.example for item in items],
        scores[:, :own],
        torch.tensor([item.tree.answer_lengths for item in items]).to(scores.device),
        None if reference is None else reference[:, :own],
        aside,
    )


def describe(batch: Batch, ranking: Ranking) -> dict[str, Any]:
    figures: dict[str, Any] = {"n": len(batch.examples)}
    if isinstance(batch.examples[0], Labelled):
        return figures | _of_labelled(batch, ranking)
    if not isinstance(batch.examples[0], Pair):
        loss = -batch.scores.double().sum() / batch.lengths.sum()
        return figures | {"loss": float(loss), "perplexity": float(loss.exp())}
    figures |= pair_figures(batch.examples, batch.preference(ranking)) | {"ranked_by": ranking}
    if ranking == "verdict":
        assert batch.aside is not None
        figures |= order_figures(batch.scores, batch.aside)
    elif ranking != "reward":
        figures["likelihood_accuracy"] = accuracy(batch.scores)
        figures["mean_likelihood_accuracy"] = accuracy(batch.preference("mean_likelihood"))
    return figures


def _of_labelled(batch: Batch, ranking: Ranking) -> dict[str, Any]:
    examples = [example for example in batch.examples if isinstance(example, Labelled)]
    values, good = batch.preference(ranking)[:, 0], torch.tensor([example.good for example in examples])
    figures: dict[str, Any] = {"ranked_by": ranking, "good": int(good.sum())}
    if good.any() and not good.all():
        figures["auc"] = area_under_curve(values[good], values[~good])
    if found := list(rivals(examples)):
        pairs = [
            recast(Pair, better, chosen=better.completion, rejected=worse.completion)
            for better, worse in ((examples[i], examples[j]) for i, j in found)
        ]
        figures |= {"pairs": len(pairs)} | pair_figures(pairs, values[torch.tensor(found)])
    return figures
