"""A model set up for training, with its engine, its trackers and its folder."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import set_seed

from preftune.console import count, say
from preftune.errors import CannotWrite
from preftune.methods.base import Method
from preftune.methods.online import OnlineMethod
from preftune.models.devices import choose_compute
from preftune.models.loading import load_for_training
from preftune.models.origin import unwrap
from preftune.models.patches import checkpointed
from preftune.models.probe import choose_scorer, probe_trees
from preftune.models.reference import StartingWeights
from preftune.models.value_head import load_value_head
from preftune.training.checkpoints.disk import write_folder
from preftune.training.checkpoints.files import State, damage_in, load_weights, write_state
from preftune.training.checkpoints.resuming import Start
from preftune.training.checkpoints.shelf import Checkpoints
from preftune.training.closing import close_the_books
from preftune.training.folder import LOGS, Run
from preftune.training.learner import Learner
from preftune.training.outcome import Outcome
from preftune.training.plan import Plan
from preftune.training.recipe import as_recipe
from preftune.training.runtime import shards_weights, start_engine
from preftune.training.saving import Saver
from preftune.training.setup import Setup
from preftune.training.trackers import Trackers


class Rig:
    """Claims the folder, as the last thing that can be refused. `close` ends the trackers and the engine.

    `model` and `scorer` are ordinary ones. Under sharding they have weights only after `engine.gather`, and
    `engine.scorer` is the copy that trains. Only the leading process writes.
    """

    def __init__(self, setup: Setup, method: Method, plan: Plan, start: Start) -> None:
        self.method, self.plan, self.folder, self.blueprint = method, plan, setup.folder, setup.blueprint
        self.team, self._start, state = setup.team, start, start.state
        self.resumed: State = state.get("course", {})
        self.outcome = Outcome.restored(state["outcome"]) if state else Outcome()
        merged_base = self._load(setup)
        self._saver = Saver(self.model, self.blueprint, setup.record(method), self.scorer.value_head)
        self._checkpoints, self._trackers = Checkpoints(self.folder.checkpoints), Trackers()
        self._trackers.run_ids = state.get("trackers", {})
        trained = sum(parameter.numel() for parameter in self.model.parameters() if parameter.requires_grad)
        size, compute = f"{trained:,} of {self.model.num_parameters():,}", self.scorer.compute

        with ExitStack() as stack:
            self.engine = start_engine(self.scorer, method, setup.accelerator)
            stack.callback(self.engine.close)
            self.learner = Learner(method, self.engine, plan)
            with self.engaged():  # whatever it cannot do is refused here
                pass
            if state:
                self.learner.restore(state.pop("learner"), probe_trees(self.blueprint))
            stack.callback(self._trackers.close)
            self.team.first(lambda: self._claim(merged_base))
            self.close = stack.pop_all().close
        self._last_saved, self.failed_to_save = time.monotonic(), False
        spread = f", under {self.engine.name} with a world size of {self.team.size}"
        say(
            "model",
            f"training {size} parameters, on {compute.device.type} in {compute.dtype_name} "
            f"({self.scorer.path} path){spread if self.team.size > 1 or method.deepspeed else ''}",
        )

    def _load(self, setup: Setup) -> dict[str, torch.Tensor] | None:
        """As at the start of the run, and then with the checkpoint's weights. Returns any merged base."""
        method, start = self.method, self._start
        compute = choose_compute(method, self.team)
        compute.max_batch_tokens = start.max_batch_tokens or compute.max_batch_tokens
        # Weights that are to be sharded may not fit on one device.
        staging = (
            replace(compute, device=torch.device("cpu")) if shards_weights(method, self.team) else compute
        )
        set_seed(method.seed)
        self.model, merged_base, mark = load_for_training(self.blueprint, method, staging)
        start.require_same("the model", mark)
        self.scorer = choose_scorer(self.model, self.blueprint, method, staging)
        self.scorer.compute = compute
        self.starting_weights = None
        if isinstance(method, OnlineMethod):
            self.scorer.temperature = method.temperature
            if method.has_value_head:
                self.scorer.value_head = load_value_head(unwrap(self.model), self.blueprint.origin)
            if method.needs_reference and not setup.named_reference:
                self.starting_weights = StartingWeights(self.scorer)
        if start.checkpoint:
            load_weights(start.checkpoint, self.scorer)
        return merged_base

    def _claim(self, merged_base: dict[str, torch.Tensor] | None) -> None:
        recipe, comment = as_recipe(self.method)
        self.folder.claim(recipe, comment, from_the_start=self._start.checkpoint is None)
        try:
            self._trackers.start(self.method, self.folder.path, recipe, self.outcome.steps + 1)
            if merged_base:
                self._saver.save_base(merged_base, self.folder.path)
        except BaseException:
            self.folder.release()
            raise
        if self.folder.resuming:
            self._checkpoints.clear_after(self.outcome.steps)
            self.folder.cut_logs(self.outcome.log_sizes)

    def release_folder(self) -> None:
        if self.team.leads:
            self.folder.release()

    @contextmanager
    def engaged(self) -> Iterator[None]:
        """For passes of the engine's scorer."""
        scorer, recomputing = self.engine.scorer, self.method.gradient_checkpointing
        with scorer.engaged(), checkpointed(scorer.model) if recomputing else nullcontext():
            yield

    def log(self, figures: dict[str, Any]) -> None:
        self.team.first(lambda: self.folder.log("metrics.jsonl", [figures]))
        self._trackers.log(figures)

    def log_samples(self, step: int, split: str, samples: Sequence[dict[str, Any]]) -> None:
        if samples:
            lines = [{"step": step, "split": split, **sample} for sample in samples]
            self.team.first(lambda: self.folder.log("samples.jsonl", lines))
            self._trackers.log_table(f"{split}_samples", step, samples)

    def mark_logs(self) -> None:
        self.outcome.log_sizes = self.folder.log_sizes() if self.team.leads else {}

    def checkpoint_is_due(self) -> bool:
        step, minutes = self.outcome.steps, self.method.minutes_between_saves
        overdue = minutes is not None and self.team.first(
            lambda: time.monotonic() - self._last_saved >= 60 * minutes
        )
        return (
            self.plan.saves_at(step)
            or step == self.outcome.best.step
            or (overdue and step != self.plan.steps)
        )

    def checkpoint(self, course: State) -> Path:
        """Of the last step that ended. If the next has already changed weights, it holds those alone."""
        path, start, exact = self._checkpoints.at(self.outcome.steps), self._start, not self.learner.mid_step
        if self.team.first(path.exists):
            return path
        self.engine.gather(to_save=True)
        learner = self.learner.state() if exact else None

        def write(draft: Path) -> None:
            self._saver.save(draft)
            if learner:
                state = {
                    "outcome": self.outcome.state(),
                    "learner": learner,
                    "course": course,
                    "options": as_recipe(self.method)[0],
                    "inputs": start.inputs,
                    "models": start.models,
                    "max_batch_tokens": self.scorer.compute.max_batch_tokens,
                    "trackers": self._trackers.run_ids,
                }
                write_state(draft, state, self.scorer)

        def keep() -> None:
            write_folder(path, write, with_files=[self.folder.path / name for name in LOGS])
            if exact and (most := self.method.checkpoints_kept):
                self._checkpoints.prune(most, spared=[self.outcome.best.step])

        self.failed_to_save = True
        self.team.first(keep)
        self._last_saved, self.failed_to_save = time.monotonic(), False
        return path

    def save(self, account: dict[str, Any]) -> Run:
        """The model, its card, the report and the summary, which holds the `account` of the rows."""
        if overflows := self.learner.overflows:
            say("note", f"skipped {count(overflows, 'update')} whose gradient overflowed float16")
        self.engine.gather(to_save=True)
        kept = self._go_back_to_the_best() if self.method.load_best_model_at_end else self.outcome.steps
        compute, path = self.scorer.compute, self.folder.path
        facts = {
            **account,
            **self.outcome.as_dict(),
            "kept_step": kept,
            "inputs": self._start.inputs,
            "device": compute.device.type,
            "dtype": compute.dtype_name,
            "fast_path": self.scorer.path == "fast",
            "max_batch_tokens": compute.max_batch_tokens,
            "processes": self.team.size,
            **({"engine": self.engine.name} if self.team.size > 1 or self.method.deepspeed else {}),
        }

        def write(draft: Path) -> tuple[dict[str, Any], Path]:
            self._saver.save(draft)
            adapter = self.model is not unwrap(self.model)
            return close_the_books(path, draft, self.method, self.blueprint, facts, adapter=adapter)

        try:
            summary, report = self.team.first(lambda: write_folder(path, write))
        except CannotWrite as error:
            again = "Or add --resume, which goes on from the last checkpoint."
            raise CannotWrite(error.problem, f"{error.remedy} {again}") from error.__cause__
        # Passed to a later call, the object now leads to its tokenizer and record, and to its own weights.
        self.model.name_or_path = str(path.resolve())
        has_weights = self.team.leads or not self.engine.scorer.sharded
        return Run(path, summary, self.model if has_weights else None, self.blueprint.tokenizer, report)

    def _go_back_to_the_best(self) -> int:
        """Returns the step whose weights the model then has."""
        best, last = self.outcome.best, self.outcome.steps
        if best.step is None or best.step == last:
            return last
        path = self._checkpoints.at(best.step)
        if damage := self.team.first(lambda: damage_in(path)):
            say(
                "warning", f"the best checkpoint, {path}, is damaged ({damage}), so the last weights are kept"
            )
            return last
        if self.team.leads or not self.engine.scorer.sharded:
            load_weights(path, self.scorer)
        self.outcome.evaluations["after"] = best.figures
        say("keeping", f"the weights of update {best.step}, which were the best on the held-out data")
        return best.step
