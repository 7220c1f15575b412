"""A trained model with the rows that it is to score, processed as in its training."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

import torch
from torch import Tensor

from preftune.config.inference import InferenceOptions, UseOptions
from preftune.console import say
from preftune.data.cells import column_value
from preftune.data.criteria import heads_of
from preftune.data.examples import Pair, Row
from preftune.data.spill import kept_like
from preftune.data.splits.split import Split
from preftune.data.trees import Item
from preftune.errors import PreftuneError
from preftune.models.loading.info import ModelInfo, require_role
from preftune.models.loading.locating import locate_model
from preftune.models.loading.spec import ModelSpec, make_spec
from preftune.models.loading.weights import untrained_head
from preftune.models.scoring.cache import cached_scores
from preftune.models.scoring.choice import load_checked_reference, load_scorer
from preftune.models.scoring.scorer import Scorer, require_finite, score_all, score_by_head, score_trees
from preftune.progress import progress
from preftune.rewards.models import output_of

_ITEMS_AT_A_TIME = 1024


def spec_of(info: ModelInfo, options: UseOptions, forms: Collection[type] = ()) -> ModelSpec:
    """Of a trained model, in the role that it has or is given."""
    if info.role is None or (info.role == "policy" and "Classification" in type(info.live).__name__):
        raise untrained_head(info)
    for name in ("reward_label", "criterion_weights"):
        if getattr(options, name) and not info.has_several_labels:
            raise PreftuneError(f"--{name} is given, but {info.name} is not a classifier.", "Remove it.")
    label = (
        output_of(info, options.reward_label, options.criterion_weights) if info.has_several_labels else None
    )
    role = options.as_ or info.role
    require_role(info, role)
    return replace(make_spec(info, role, options, forms=set(forms), training=False), label=label)


def _criterion_column(info: ModelInfo, split: Split) -> str | None:
    column = info.record.criterion_column if info.record else None
    return column if column and column_value(split.examples[0].row, column) is not None else None


@dataclass(frozen=True)
class Evaluator:
    options: InferenceOptions
    spec: ModelSpec
    items: Sequence[Item]
    heads: list[int] | None = None
    """Of a reward model with one for each criterion: each item's, unless the options choose among them."""

    @classmethod
    def of(cls, options: InferenceOptions, split: Split) -> "Evaluator":
        info = locate_model(options)
        criteria = [str(name) for _, name in sorted((info.config.id2label or {}).items())]
        column = None if options.reward_label or options.criterion_weights else _criterion_column(info, split)
        spec = spec_of(info, replace(options, reward_label=criteria[0]) if column else options, split.forms)
        if spec.role == "judge" and not isinstance(split.examples[0], Pair):
            raise PreftuneError(
                f"a judge compares two completions, and {split.row_log.source} has no pairs.",
                "Give --data columns named chosen and rejected.",
            )
        items = spec.processor.stream(split.examples, split.row_log, drop_overlong=options.overlong == "drop")
        kept = kept_like(split.examples, items)
        split.row_log.report("data")
        if column:
            say("note", f"each row is scored by the head that its {column} names; see --criterion_weights")
        heads = heads_of((item.example for item in kept), column, criteria) if column else None
        return cls(options, spec, kept, heads)

    @cached_property
    def scorer(self) -> Scorer:
        return load_scorer(self.spec.info, self.spec, self.options)

    def scores(self) -> Tensor:
        with self.scorer.patched():
            if self.heads:
                return score_by_head(self.scorer, self.items, self.heads, "scoring")
            return score_all(self.scorer, self.items, "scoring").totals

    def scores_by_row(self, after: int) -> Iterator[tuple[Row, list[float]]]:
        """Of the items but for the first `after`. Each part's come as soon as it has been scored."""
        each = len(self.items[0].trees)
        with self.scorer.patched(), progress("scoring", each * len(self.items), each * after) as advance:
            for start in range(after - after % _ITEMS_AT_A_TIME, len(self.items), _ITEMS_AT_A_TIME):
                part = list(self.items[start : start + _ITEMS_AT_A_TIME])
                trees = [tree for item in part for tree in item.trees]
                if self.heads:
                    scores = score_by_head(self.scorer, part, self.heads[start:][: len(part)], "scoring")
                    advance(len(trees), "")
                else:
                    require_finite(
                        scores := score_trees(self.scorer, trees, advance).view(len(part), -1), part
                    )
                if self.spec.role == "judge":
                    each_order = scores[:, ::2].exp()
                    scores = torch.cat([each_order.mean(1, keepdim=True), each_order], dim=1)
                rows = zip((item.example.row for item in part), scores.tolist(), strict=True)
                yield from islice(rows, max(0, after - start), None)

    def reference_scores(self, reference: ModelInfo) -> Tensor:
        scorer = load_checked_reference(reference, self.spec, self.options)
        with scorer.patched():
            return cached_scores(scorer, self.items, "reference").totals
