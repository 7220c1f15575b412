"""A model set up for training, with its optimizer, its tracker and its folder."""

import platform
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self, TypeVar

from accelerate.utils import set_seed

from preftune.console import count, say
from preftune.data.columns import Columns
from preftune.errors import PreftuneError
from preftune.evaluation import symptoms, verdicts
from preftune.evaluation.history import History
from preftune.evaluation.report.page import report_of_a_run
from preftune.methods.base import Method
from preftune.methods.online import OnlineMethod
from preftune.models.blueprint import Blueprint, draw_up
from preftune.models.devices import choose_compute
from preftune.models.loading import check_adapter_options, load_for_training
from preftune.models.locating import locate_model, locate_reference
from preftune.models.origin import Origin, require_role, unwrap
from preftune.models.patches import checkpointed
from preftune.models.probe import choose_scorer
from preftune.models.record import Record
from preftune.models.reference import load_reference
from preftune.models.scorer import Scorer
from preftune.models.value_head import load_value_head
from preftune.options.training import ReferenceOptions
from preftune.training.card import model_card
from preftune.training.folder import Run, RunFolder
from preftune.training.learner import Learner
from preftune.training.plan import Plan
from preftune.training.recipe import as_recipe, changed_options, resolved
from preftune.training.runtime import accelerated, check_runtime
from preftune.training.saving import Saver
from preftune.version import FORMAT_VERSION, __version__

M = TypeVar("M", bound=Method)

_TRACKED_COLUMNS = ("prompt", "completion", "reference", "chosen", "rejected", "reward")


@dataclass(frozen=True)
class Setup:
    """What is settled about a run's models before any weights are loaded."""

    blueprint: Blueprint
    named_reference: Origin | None
    columns: Columns
    folder: RunFolder
    scorers: Sequence[str] = ()
    """The rewards that the run learns from, or that ranked its pairs."""

    @classmethod
    def of(cls, method: Method, forms: set[type], columns: Columns, folder: RunFolder) -> Self:
        check_runtime(method)
        origin = locate_model(method)
        require_role(origin, method.role, merging=method.merge_adapter)
        check_adapter_options(origin, method)
        reference = _named_reference(method, origin)
        return cls(
            draw_up(origin, method.role, method, forms=forms, training=True), reference, columns, folder
        )

    def resolve(self, method: M) -> M:
        method = resolved(method, self.blueprint, self.columns, choose_compute(method), self.folder.path)
        say("options", changed_options(method, as_recipe(method)[0]))
        return method

    def load_named_reference(self, method: Method) -> Scorer | None:
        named = self.named_reference
        return load_reference(named, self.blueprint, method, choose_compute(method)) if named else None

    def record(self, method: Method) -> Record:
        earlier = self.blueprint.origin.record
        scorers = sorted({*self.scorers, *(earlier.scorers if earlier else [])})
        record = Record(
            method.name,
            self.blueprint.feeder.feeding,
            method.ranking,
            columns=self.columns,
            beta=method.reward_scale,
            scorers=scorers,
        )
        reference = self.named_reference or self.blueprint.origin
        # A model in memory may differ from the one that it was loaded from.
        if not method.needs_reference or reference.live is not None:
            return record
        base = None if reference.adapter is None else reference.weights[0]
        return replace(
            record, reference=reference.name, reference_revision=reference.revision, reference_base=base
        )


class Rig:
    """Claims the folder, as the last thing that can be refused. `close` ends the tracker."""

    def __init__(self, setup: Setup, method: Method, plan: Plan) -> None:
        self.method, self.plan, self.folder, self.blueprint = method, plan, setup.folder, setup.blueprint
        compute, (recipe, comment) = choose_compute(method), as_recipe(method)
        set_seed(method.seed)
        self.model, merged_base = load_for_training(self.blueprint, method, compute)
        self.scorer = choose_scorer(self.model, self.blueprint, method, compute)
        if isinstance(method, OnlineMethod) and method.has_value_head:
            self.scorer.value_head = load_value_head(unwrap(self.model), self.blueprint.origin)
        self._saver = Saver(self.model, self.blueprint, setup.record(method), self.scorer.value_head)
        with ExitStack() as stack:
            name = method.run_name or self.folder.path.name
            self._accelerator = stack.enter_context(accelerated(method, name, recipe))
            with self.engaged():
                self.learner = Learner(method, self.scorer, plan, self._accelerator)
            self.folder.claim(recipe, comment)
            if merged_base:
                self._saver.save_base(merged_base, self.folder.path)
            self.close = stack.pop_all().close
        trained = sum(parameter.numel() for parameter in self.model.parameters() if parameter.requires_grad)
        say(
            "model",
            f"training {trained:,} of {self.model.num_parameters():,} parameters, "
            f"on {compute.device.type} in {compute.dtype_name} ({self.scorer.path} path)",
        )

    @contextmanager
    def engaged(self) -> Iterator[None]:
        recomputing = self.method.gradient_checkpointing
        with self.scorer.engaged(), checkpointed(unwrap(self.model)) if recomputing else nullcontext():
            yield

    def log(self, figures: dict[str, Any]) -> None:
        self.folder.log("metrics.jsonl", [figures])
        self._accelerator.log(figures, step=figures["step"])

    def log_samples(self, step: int, split: str, samples: list[dict[str, Any]]) -> None:
        if not samples:
            return
        self.folder.log("samples.jsonl", [{"step": step, "split": split, **sample} for sample in samples])
        columns = [name for name in _TRACKED_COLUMNS if name in samples[0]]
        cells = [[row[name] if name == "reward" else str(row[name]) for name in columns] for row in samples]
        for tracker in self._accelerator.trackers:
            tracker.log_table(f"{split}_samples", columns=columns, data=cells, step=step)

    def checkpoint(self, step: int) -> Path:
        return self._saver.checkpoint(self.folder.checkpoint(step))

    def save(self, account: dict[str, Any]) -> Run:
        """The model, its card and the summary, which holds the `account` of the rows and the outcome."""
        if overflows := self.learner.overflows:
            say("note", f"skipped {count(overflows, 'update')} whose gradient overflowed float16")
        path, compute, model = self.folder.path, self.scorer.compute, self.model
        self._saver.save(path)
        summary = {
            "format_version": FORMAT_VERSION,
            "method": self.method.name,
            **account,
            "device": compute.device.type,
            "dtype": compute.dtype_name,
            "fast_path": self.scorer.path == "fast",
            "versions": _versions(),
        }
        history = replace(History.read(path), summary=summary)
        summary |= verdicts.on_run(history).as_dict()
        summary["warnings"] = [*account.get("warnings", []), *symptoms.of_run(history)]
        self.folder.write_summary(summary)
        card = model_card(self.method, self.blueprint, summary, adapter=model is not unwrap(model))
        (path / "README.md").write_text(card, encoding="utf-8")
        # Passed to a later call, the object now leads to its tokenizer and record, and to its own weights.
        model.name_or_path = str(path.resolve())
        return Run(path, summary, model, self.blueprint.tokenizer, report_of_a_run(history))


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


def _versions() -> dict[str, str]:
    libraries = {name: version(name) for name in ("torch", "transformers", "accelerate", "peft")}
    return {"preftune": __version__, "python": platform.python_version(), **libraries}
