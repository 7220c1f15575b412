"""What is settled about a run before any weights are loaded."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self, TypeVar

from accelerate import Accelerator

from preftune.console import say
from preftune.data.layouts.columns import Columns
from preftune.errors import PreftuneError
from preftune.methods.base import Method
from preftune.models.devices import choose_compute
from preftune.models.loading.blueprint import Blueprint, draw_up
from preftune.models.loading.locating import locate_model, locate_reference
from preftune.models.loading.origin import Origin, require_role
from preftune.models.loading.record import Record
from preftune.models.loading.weights import check_adapter_options
from preftune.models.scoring.reference import load_reference
from preftune.models.scoring.scorer import Scorer
from preftune.options.training import ReferenceOptions
from preftune.team import Team
from preftune.training.engines.runtime import check_runtime, join
from preftune.training.folder import RunFolder
from preftune.training.recipe import changed_options, resolved

M = TypeVar("M", bound=Method)


@dataclass(frozen=True)
class Setup:
    blueprint: Blueprint
    named_reference: Origin | None
    columns: Columns
    folder: RunFolder
    team: Team
    accelerator: Accelerator
    scorers: Sequence[str] = ()
    """The rewards that the run learns from, or that ranked its pairs."""

    @classmethod
    def of(cls, method: Method, forms: set[type], columns: Columns, folder: RunFolder) -> Self:
        team = Team.launched()
        accelerator = join(method, team)
        folder.path = team.first(lambda: folder.path)  # each has read the time for itself
        origin = locate_model(method)
        require_role(origin, method.role, merging=method.merge_adapter)
        reference = _named_reference(method, origin)
        blueprint = draw_up(origin, method.role, method, forms=forms, training=True)
        check_adapter_options(blueprint, method)
        return cls(blueprint, reference, columns, folder, team, accelerator)

    def resolve(self, method: M) -> M:
        method = resolved(
            method, self.blueprint, self.columns, choose_compute(method, self.team), self.folder.path
        )
        check_runtime(method, self.blueprint, self.team)
        say("options", changed_options(method))
        return method

    def load_named_reference(self, method: Method) -> Scorer | None:
        named = self.named_reference
        return (
            load_reference(named, self.blueprint, method, choose_compute(method, self.team))
            if named
            else None
        )

    def record(self, method: Method) -> Record:
        blueprint, earlier = self.blueprint, self.blueprint.origin.record
        record = Record(
            method.name,
            blueprint.feeder.feeding,
            method.ranking,
            columns=self.columns,
            beta=method.reward_scale,
            scorers=sorted({*self.scorers, *(earlier.scorers if earlier else [])}),
            quantization=blueprint.quantization,
        )
        reference = self.named_reference or blueprint.origin
        # A model in memory may differ from the one that it was loaded from.
        if not method.needs_reference or reference.live is not None:
            return record
        base = None if reference.adapter is None else reference.weights[0]
        return replace(
            record, reference=reference.name, reference_revision=reference.revision, reference_base=base
        )


def _named_reference(method: Method, policy: Origin) -> Origin | None:
    if not isinstance(method, ReferenceOptions) or method.ref_model in (None, method.model):
        return None
    if method.ref_model != "none":
        return locate_reference(method.ref_model, policy)
    if method.needs_reference:
        raise PreftuneError(
            f"{method.name} needs a reference.",
            "Remove --ref_model, and it is --model as it is at the start.",
        )
    return None
