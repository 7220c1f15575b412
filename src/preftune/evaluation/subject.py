"""A trained model with the rows that it is to score, fed as it was trained."""

from dataclasses import dataclass

from torch import Tensor

from preftune.data.examples import Pair
from preftune.data.split import Split
from preftune.data.trees import Item
from preftune.errors import PreftuneError
from preftune.models.blueprint import Blueprint, draw_up
from preftune.models.cache import cached_scores
from preftune.models.devices import choose_compute
from preftune.models.loading import load_trained, untrained_head
from preftune.models.locating import locate_model
from preftune.models.origin import Origin, require_role
from preftune.models.passes import score_all
from preftune.models.probe import choose_scorer
from preftune.models.reference import load_reference
from preftune.options.inference import InferenceOptions


@dataclass(frozen=True)
class Subject:
    options: InferenceOptions
    blueprint: Blueprint
    items: list[Item]

    @classmethod
    def of(cls, options: InferenceOptions, split: Split) -> "Subject":
        origin = locate_model(options)
        if origin.role is None or (
            origin.role == "policy" and "Classification" in type(origin.live).__name__
        ):
            raise untrained_head(origin)
        if origin.role == "reward" and origin.adapter is None and origin.config.num_labels != 1:
            raise PreftuneError(
                f"{origin.name} is a classifier with {origin.config.num_labels} labels, not a reward model.",
                "Give --model a policy, or a reward model with one output.",
            )
        role = options.as_ or origin.role
        require_role(origin, role)
        if role == "judge" and not isinstance(split.examples[0], Pair):
            raise PreftuneError(
                f"a judge compares two answers, and {split.ledger.source} has no pairs.",
                "Give --data columns named chosen and rejected.",
            )
        blueprint = draw_up(origin, role, options, forms=split.forms, training=False)
        items = blueprint.feeder.encode(
            split.examples, split.ledger, drop_overlong=options.overlong == "drop"
        )
        split.ledger.report("data")
        return cls(options, blueprint, items)

    def scores(self) -> Tensor:
        compute = choose_compute(self.options)
        model = load_trained(self.blueprint.origin, self.blueprint, self.options, compute)
        scorer = choose_scorer(model, self.blueprint, self.options, compute)
        with scorer.engaged():
            return score_all(scorer, self.items, "scoring")

    def reference_scores(self, reference: Origin) -> Tensor:
        scorer = load_reference(reference, self.blueprint, self.options, choose_compute(self.options))
        with scorer.engaged():
            return cached_scores(scorer, self.items, "reference")
