"""The trainer of every method: set up, loop, evaluate, save."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from accelerate.utils import set_seed
from torch import Tensor

from preftune.config.importing import find_functions
from preftune.config.recipes import as_recipe
from preftune.config.sampling import listed
from preftune.console import count, say
from preftune.data.clusters import clusters_of, keys_in
from preftune.data.lazy import mapped
from preftune.data.trees import Item, Tree
from preftune.errors import CannotWrite, NotFinite, OutOfMemory, PreftuneError, ServerFailed, UserCodeFailed
from preftune.evaluation.metrics import Evaluation
from preftune.evaluation.text import LINES
from preftune.generation.generator import Sampler, SamplerFactory
from preftune.kinds import Metrics
from preftune.methods.base import BaseMethod, Batch, Losses, MetricSums, not_finite
from preftune.methods.custom import CustomLoss
from preftune.models.devices import Compute, choose_compute, is_out_of_memory
from preftune.models.loading.weights import load_for_training
from preftune.models.patches import checkpointed, compiled
from preftune.models.probe import probe_trees
from preftune.models.routing import require_routers
from preftune.models.scoring.choice import choose_scorer, compiles
from preftune.models.scoring.scorer import (
    RowScores,
    Scorer,
    Scores,
    score_all,
    score_trees,
)
from preftune.models.scoring.value_head import say_if_value_head_unused
from preftune.progress import progress
from preftune.rewards.combined import CombinedReward
from preftune.run_format import (
    METRICS_FILE,
    OFFLINE_STATE,
    OPTIMIZER,
    SAMPLES_FILE,
    from_stored,
    to_stored,
)
from preftune.tensors import to_device
from preftune.training.checkpoints import (
    CheckpointManager,
    State,
    lacks_towers,
    load_weights,
    metric_for_best,
)
from preftune.training.engines.runtime import sharding_of, shards_weights, start_engine
from preftune.training.gradients import ComputeLoss, accumulate_gradients
from preftune.training.held_out_sampling import HeldOutSampling
from preftune.training.plan import Mixture, Plan
from preftune.training.reference import ReferenceScores
from preftune.training.result import Run
from preftune.training.resuming import ResumePoint
from preftune.training.saving.saver import Saver
from preftune.training.setup import RunSetup
from preftune.training.signals import Signals, exit_for
from preftune.training.state import TrainerState
from preftune.training.trackers import Trackers, run_callbacks

_SHOWN_METRICS = ("loss", "accuracy", "auc", "reward", "kl", "chrf")
_MISTAKES_LOGGED = 5


class StepOutput(NamedTuple):
    metrics: MetricSums
    trees: Sequence[Tree]
    grad_norm: float | None
    samples: Sequence[dict[str, Any]] = ()


class Trainer:
    """Trains on rows that have completions. Every process runs it, and only the main one writes files.

    `model` and `scorer` are ordinary ones. Under sharding they have weights only after
    `engine.gather_weights()`, and `engine.scorer` is the copy that trains.
    """

    def __init__(
        self,
        method: BaseMethod,
        run: RunSetup,
        dataset: Sequence[Item],
        eval_dataset: Sequence[Item],
        make_sampler: SamplerFactory,
        reward: CombinedReward | None = None,
    ) -> None:
        """Here, a `reward` only scores completions for the verdict."""
        self.method, self.run, self.dataset, self.eval_dataset = method, run, dataset, eval_dataset
        self.spec, self.folder, self.distributed = run.spec, run.folder, run.distributed
        examples = mapped(attrgetter("example"), dataset)
        mixture = Mixture.of((example.stratum for example in examples), method)
        clusters = clusters_of(keys_in(examples)) if method.shuffle_by == "conversation" else None
        self.plan = Plan(method, len(dataset), mixture, clusters)
        self._make_sampler, self.reward = make_sampler, reward
        self.after_evaluating: Callable[[int, Metrics], None] = lambda step, evaluation: None

    # Setting up

    def setup(self, resume: ResumePoint) -> Self:
        """Load the models and claim the folder, which is the last thing that can be refused."""
        self.resume, stored = resume, resume.state
        self.state = TrainerState.from_state_dict(stored["trainer_state"]) if stored else TrainerState()
        self.checkpoints = CheckpointManager(self.folder.path, self.method, self.distributed)
        self.trackers = Trackers(stored.get("tracker_ids", {}))
        self.updates = self._overflows = 0
        self._mid_step = False  # whether weights have changed since the last step ended

        self._callbacks = find_functions(listed(self.method.callbacks), "--callbacks")
        self.stop_reason: str | None = None  # from a callback
        self._custom_loss = (
            CustomLoss(self.method, self.dataset, self.eval_dataset) if self.method.has_custom_loss else None
        )
        self._logged_samples: set[tuple[int, str]] = set()

        self._before_loading(stored.get("method_state", {}))
        merged_base = self._load_model()
        record = self.run.with_fingerprints(
            self.run.record(self.method), self.method, self.scorer.compute, resume.models
        )
        self.saver = Saver(self.model, self.spec, record, self.scorer.value_head)
        trained = sum(own.numel() for own in self._trained_module().parameters() if own.requires_grad)
        size, compute = f"{trained:,} of {self.model.num_parameters():,}", self.scorer.compute
        with ExitStack() as stack:
            self.engine = start_engine(self.scorer, self.method, self.run.accelerator)
            stack.callback(self.engine.close)
            self._patches = stack.enter_context(ExitStack())
            self._apply_patches().close()  # tried before the folder is claimed, since it may be refused
            if stored:
                optimizer = from_stored(OPTIMIZER, stored.pop("optimizer"))
                _, self.updates, self._overflows = optimizer["counts"]
                self.engine.scaler.load_state_dict(optimizer["scaler"])
                self.engine.load_optimizer_state(optimizer["moments"], probe_trees(self.spec))
            stack.callback(self.trackers.close)
            self.distributed.on_main(lambda: self._claim_folder(merged_base))
            stack.callback(self.folder.release)
            engine = f", under {self.engine.name} with a world size of {self.distributed.world_size}"
            say(
                "model",
                f"training {size} parameters, on {compute.device.type} in {compute.dtype_name} "
                f"({self.scorer.path} path){engine if self._is_distributed else ''}",
            )
            self._on_close = stack.enter_context(ExitStack())
            self._after_loading()
            self.close = stack.pop_all().close
        return self

    def _trained_module(self) -> torch.nn.Module:
        return self.model

    def _before_loading(self, stored: State) -> None:
        """A separate reference is scored and freed here, so that it is never in memory with the policy."""
        state = from_stored(OFFLINE_STATE, stored)
        self._held_out_sampling = HeldOutSampling.of(
            self.method, self.run, self.eval_dataset, self.plan.steps, self.reward
        )
        if self._held_out_sampling.check:
            self._held_out_sampling.check.initial_ids = state.get("initial_completions", [])
        self._reference = ReferenceScores.from_state_dict(state) if state.get("ref_scores") else None
        self._initial_eval_scores: Tensor | None = state.get("initial_eval_scores")
        if self._custom_loss and state.get("loss_fingerprint") not in (None, self._custom_loss.fingerprint):
            say("warning", f"the code of the loss {self._custom_loss.name} has changed since the checkpoint")
        ref_model = self.resume.check_reference(self.run.load_ref_model(self.method))
        if ref_model and not self._reference:
            with ref_model.patched():
                self._reference = self._score_reference(ref_model, is_the_policy=False)

    def _load_model(self) -> dict[str, Tensor] | None:
        """As at the start of the run, and then with the checkpoint's weights. Returns any merged base."""
        method, resume = self.method, self.resume
        compute, sharded = choose_compute(method, self.distributed), shards_weights(method, self.distributed)
        compute.max_batch_tokens = resume.max_batch_tokens or compute.max_batch_tokens
        set_seed(method.seed)
        if resume.checkpoint and lacks_towers(resume.checkpoint, self.spec.info):
            self.spec = replace(self.spec, info=replace(self.spec.info, leave_out_towers=True))
        self.model, merged_base, mark = load_for_training(self.spec, method, compute, sharded=sharded)
        resume.require_same("the model", mark)
        self.scorer = self._make_scorer(compute)
        self._compiles = method.torch_compile and compiles(self.scorer, self.spec)
        if resume.checkpoint:
            load_weights(resume.checkpoint, self.scorer, mapped=sharded)
        if self.scorer.value_head is None:
            say_if_value_head_unused(self.spec.info)
        if method.router_aux_loss_coef:
            require_routers(self.scorer.model)
            self.scorer.balances_experts = True
        return merged_base

    def _make_scorer(self, compute: Compute) -> Scorer:
        sharding = sharding_of(self.method, self.distributed)
        return choose_scorer(self.model, self.spec, self.method, compute, training=True, sharding=sharding)

    def _claim_folder(self, merged_base: dict[str, Tensor] | None) -> None:
        recipe, comment = as_recipe(self.method)
        try:
            self.folder.claim(recipe, comment, from_the_start=self.resume.checkpoint is None)
            self.trackers.start(self.method, self.folder.path, recipe, self.state.step + 1)
            if merged_base:
                self.saver.save_base(merged_base, self.folder.path)
        except BaseException:
            self.folder.release()
            raise
        if self.folder.resuming:
            self.checkpoints.clear_after(self.state.step)
            self.folder.truncate_logs(self.state.log_sizes)

    def _after_loading(self) -> None:
        self._apply_patches()  # for the whole run, since it visits every module
        if self.method.needs_reference and not self._reference:
            self._reference = self._score_reference(self.engine.scorer, is_the_policy=True)
            self._initial_eval_scores = self._reference.eval.totals if self._reference.eval else None

    def _score_reference(self, scorer: Scorer, *, is_the_policy: bool) -> ReferenceScores:
        rows, per_token = self.plan.rows_seen(), self.method.has_custom_loss
        with self.state.timed():
            return ReferenceScores.compute(
                scorer,
                self.dataset,
                rows,
                self.eval_dataset,
                per_token=per_token,
                is_the_policy=is_the_policy,
            )

    def _apply_patches(self) -> ExitStack:
        """Switch on the fast path, compiling and gradient checkpointing, until the result is closed."""
        scorer = self.engine.scorer
        self._patches.enter_context(compiled(scorer.model) if self._compiles else nullcontext())
        self._patches.enter_context(scorer.patched())
        if self.method.gradient_checkpointing:
            self._patches.enter_context(checkpointed(scorer.model))
        return self._patches

    @cached_property
    def sampler(self) -> Sampler:
        return self._make_sampler(self.scorer, self.spec)

    @property
    def _is_distributed(self) -> bool:
        return self.distributed.world_size > 1 or bool(self.method.deepspeed)

    # The loop

    def train(self, signals: Signals) -> None:
        plan, state, method = self.plan, self.state, self.method
        seconds_before, tokens_before = state.seconds, state.tokens
        with self._checkpoint_on_failure(), progress("training", plan.steps, state.step) as advance:
            if self.eval_dataset and not state.evaluations:
                state.evaluations["before"] = self._seeded_evaluation(final=False)
                if method.tracks_the_best:
                    metric_for_best(method, state.evaluations["before"])
                self._mark_logs()
            if not state.step and (caught := max(self.distributed.gather(signals.caught))):
                exit_for(caught)  # there is nothing to save yet
            if state.unlogged_metrics:
                self.evaluate_log_save()

            for rows in islice(plan.batches(), state.step, None):
                if self.stop_reason:
                    break
                if state.best.is_out_of_patience(method):
                    name = metric_for_best(method, state.best.metrics)
                    say(
                        "stopping",
                        f"early at step {state.step}: eval {name} was best at step {state.best.step}",
                    )
                    break
                # For the user's code, so that it draws the same random numbers after a resume.
                set_seed(plan.seed_of("step", state.step + 1, self.distributed.rank))
                with state.timed():
                    output = self.training_step(rows)
                    self.end_step(output)
                speed = (state.tokens - tokens_before) / (state.seconds - seconds_before)
                advance(1, f"{_shown(output.metrics.means())}  {speed:,.0f} tokens/s")

                # Whoever sent a signal may not wait for an evaluation.
                if not max(self.distributed.gather(signals.caught)) or state.step == plan.steps:
                    self.evaluate_log_save()
                if (caught := max(self.distributed.gather(signals.caught))) and state.step < plan.steps:
                    path = self.save_checkpoint()
                    say("stopped", f"after step {state.step}, saved in {path}.\nAdd --resume to go on.")
                    exit_for(caught)

            if self.stop_reason and state.step < plan.steps:
                say("stopping", f"early at step {state.step}: {self.stop_reason}")
                if self.eval_dataset:
                    state.evaluations["after"] = self._seeded_evaluation(final=True)
                    if method.tracks_the_best and not plan.evaluates_at(state.step):
                        state.best.update(state.step, state.evaluations["after"], method)

    def training_step(self, rows: list[int]) -> StepOutput:
        """`rows` are indices into the dataset."""
        swaps = self.plan.swaps(self.state.step + 1, rows)
        items = [
            self.method.maybe_swap_order(self.dataset[row], swap)
            for row, swap in zip(rows, swaps, strict=True)
        ]
        reference = self._reference.train.take(rows) if self._reference else None
        auxiliary = self.score_auxiliary(items, reference.totals if reference else None)

        def compute_loss(indices: list[int], scores: Scores) -> Losses:
            micro_items = [items[index] for index in indices]
            ref = reference.take(indices) if reference else None
            batch = Batch.of(micro_items, scores.totals.view(len(indices), -1), ref.totals if ref else None)
            batch = replace(batch, auxiliary=auxiliary)
            if self._custom_loss:
                return self._custom_loss(micro_items, batch, scores.per_token, ref.tokens if ref else None)
            return self.loss(batch)

        metrics = self.forward_backward(items, compute_loss)
        return StepOutput(metrics, [item.tree for item in items], self.optimizer_step(items))

    def loss(self, batch: Batch) -> Losses:
        return self.method.loss(batch)

    def score_auxiliary(self, items: Sequence[Item], ref_scores: Tensor | None) -> Tensor | None:
        """KTO's mismatched completions, without gradients, once for all micro-batches. None for others."""
        if not (trees := [item.auxiliary for item in items if item.auxiliary]):
            return None
        device = self.scorer.compute.device
        scores = score_trees(self.engine.scorer, trees, device=device)
        return scores if ref_scores is None else scores - to_device(ref_scores[:, -scores.shape[1] :], device)

    def forward_backward(
        self, items: Sequence[Item], compute_loss: ComputeLoss, skipped: Sequence[Item] = ()
    ) -> MetricSums:
        """The `skipped` rows belong to the update, but are known to have no gradient."""
        return accumulate_gradients(
            self.engine,
            self.method,
            items,
            compute_loss,
            num_items=self.method.num_items([*items, *skipped]),
            dropout_seed=self.plan.seed_of("dropout", self.updates, self.distributed.rank),
        )

    def optimizer_step(self, items: Sequence[Item]) -> float | None:
        """The gradient's norm, or None if float16 overflowed. Raises NotFinite before any weight changes."""
        scaler, was_mid_step, self._mid_step = self.engine.scaler, self._mid_step, True
        try:
            norm = self.engine.step(self.plan.learning_rate(self.state.step))
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise OutOfMemory(
                "out of memory for the optimizer's state, which no smaller batch helps with.",
                "Add --use_peft or --optim adamw_8bit, or shard it over several devices with --fsdp.",
            ) from None
        # In float16 an overflow is routine: the scaler skips the update and lowers its scale.
        if not math.isfinite(norm) and not (scaler.is_enabled() and scaler.get_scale() >= 1):
            self._mid_step = was_mid_step
            raise not_finite("gradient", self.method, items)
        self.updates, self._overflows = self.updates + 1, self._overflows + (not math.isfinite(norm))
        return norm if math.isfinite(norm) else None

    def end_step(self, output: StepOutput) -> None:
        state = self.state
        self.engine.zero_grad()
        state.unlogged_metrics = {
            "grad_norm": output.grad_norm,
            "learning_rate": self.plan.learning_rate(state.step),
        }
        state.unlogged_samples = list(output.samples)
        state.since_logged.add(output.metrics)
        self.folder.commit()
        state.tokens += sum(tree.num_tokens for tree in output.trees)
        state.shared_tokens += self.scorer.shared_tokens(output.trees)
        state.step, self._mid_step = state.step + 1, False
        self._mark_logs()

    def evaluate_log_save(self) -> Metrics:
        """As far as each is due after the last step. Returns the line that was logged, if any."""
        plan, state, method, step = self.plan, self.state, self.method, self.state.step
        line, evaluation = {}, {}
        self.log_samples("train", state.unlogged_samples)
        if self.eval_dataset and plan.evaluates_at(step):
            evaluation = self._seeded_evaluation(final=step == plan.steps or method.tracks_the_best)
            state.evaluations["after"] = evaluation
            say("held out", f"step {step}  {_shown(evaluation)}")
            self.after_evaluating(step, evaluation)
        if evaluation or plan.logs_at(step):
            line = {"step": step} | ({"epoch": step / plan.steps_per_epoch} if plan.num_rows else {})
            line |= state.since_logged.means() | (state.unlogged_metrics or {})
            line |= {f"eval_{name}": value for name, value in evaluation.items() if isinstance(value, float)}
            self.log_line(line)
            state.since_logged = MetricSums()
        if evaluation and method.tracks_the_best:  # last, or a resume after a failed log would count it twice
            state.best.update(step, evaluation, method)
        state.unlogged_metrics, state.unlogged_samples = None, []
        self._mark_logs()
        if (
            (self.checkpoints.is_overdue() and step != plan.steps)
            or plan.saves_at(step)
            or step == state.best.step
        ):
            self.save_checkpoint()
        return line

    def log_line(self, line: Metrics) -> None:
        self.distributed.on_main(lambda: self.folder.log(METRICS_FILE, [line]))
        self.trackers.log(line)
        if self._callbacks:
            self.stop_reason = self.distributed.on_main(lambda: run_callbacks(self._callbacks, line))

    def log_samples(self, split: str, samples: Sequence[dict[str, Any]]) -> None:
        if samples and (self.state.step, split) not in self._logged_samples:  # a stop may evaluate twice
            self._logged_samples.add((self.state.step, split))
            lines = [{"step": self.state.step, "split": split, **sample} for sample in samples]
            self.distributed.on_main(lambda: self.folder.log(SAMPLES_FILE, lines))
            self.trackers.log_table(f"{split}_samples", self.state.step, samples)

    def _mark_logs(self) -> None:
        self.state.log_sizes = self.folder.log_sizes() if self.distributed.is_main else {}

    @contextmanager
    def _checkpoint_on_failure(self) -> Iterator[None]:
        try:
            yield
        except PreftuneError as error:
            step = self.state.step
            mendable = isinstance(error, UserCodeFailed | CannotWrite | ServerFailed)
            if not mendable and not isinstance(error, NotFinite | OutOfMemory):
                raise
            when = "after the last step" if step == self.plan.steps else f"before step {step + 1}"
            # A process that is out of memory cannot save without the others, nor DeepSpeed in mid-update.
            stuck, kept = isinstance(error, OutOfMemory) and self._is_distributed, ""
            if step and not self.checkpoints.failed_to_save and not stuck:
                try:
                    what = "The weights so far are" if self._mid_step else "The run so far is"
                    kept = f" {what} in {self.save_checkpoint()}."
                except CannotWrite as second:
                    kept = f" Saving failed too: {second.problem} {second.remedy}"
            again = " Then add --resume." if step and mendable else ""
            raise type(error)(
                error.problem, f"Stopped {when}.{kept}\n{error.remedy}{again}"
            ) from error.__cause__

    # Evaluating

    def _seeded_evaluation(self, *, final: bool) -> Metrics:
        set_seed(self.plan.seed_of("evaluation", self.distributed.rank))
        return self.evaluate(final=final)

    def evaluate(self, *, final: bool) -> Metrics:
        """On the held-out data. `final` says that these may be the weights that the run saves."""
        method, items, step = self.method, self.eval_dataset, self.state.step
        if step or self._initial_eval_scores is None or self._custom_loss:
            scores = self._score_held_out()
        else:
            scores = RowScores(self._initial_eval_scores)
        if self._initial_eval_scores is None:
            self._initial_eval_scores = scores.totals
        reference = self._reference.eval if self._reference else None
        now, initial = (
            Evaluation(
                Batch.of(items, own, reference.totals if reference else None),
                method.ranking,
                method.reward_scale,
            )
            for own in (scores.totals, self._initial_eval_scores)
        )
        if self._custom_loss:  # in one process, so that all decide alike even if it draws random numbers
            arguments = items, scores, reference, now.batch.auxiliary, self.scorer.compute.device
            taken = LINES.keys() - ({"loss"} - now.metrics.keys())
            losses = self.distributed.on_main(partial(self._custom_loss.evaluate, *arguments, taken))
        else:
            losses = MetricSums.of([self.loss(now.batch)], method.num_items(items)).means()
        metrics = losses | now.metrics | self._generate_for_eval(first_or_final=final or not step)
        if final and now.ranked:
            self.log_samples("mistakes", now.ranked.mistakes(_MISTAKES_LOGGED))
        return metrics | (now.change_from(initial) if step else {})

    def _score_held_out(self) -> RowScores:
        per_token = self.method.has_custom_loss and self.method.role == "policy"
        return score_all(self.engine.scorer, self.eval_dataset, "evaluating", per_token=per_token)

    def _generate_for_eval(self, *, first_or_final: bool) -> Metrics:
        sampling = self._held_out_sampling if first_or_final else self._held_out_sampling._replace(check=None)
        if not (sampling.check or sampling.chrf):
            return {}
        with self.generating() as sampler:
            lines, metrics = sampling.run(sampler, at_the_start=not self.state.step)
        self.log_samples("eval", lines)
        return metrics

    @contextmanager
    def generating(self) -> Iterator[Sampler]:
        """With the weights gathered, and without the patches for training."""
        self.engine.gather_weights()
        self._patches.close()
        yield self.sampler
        self._apply_patches()

    # Saving

    def save_checkpoint(self) -> Path:
        """Of the last step that ended. If the next has already changed weights, it holds those alone."""
        step, engine = self.state.step, self.engine
        if not self.distributed.on_main(self.checkpoints.at(step).exists):
            engine.gather_weights(to_save=True)
            state = None if self._mid_step else self._checkpoint_state()
            self.checkpoints.save(step, self.saver, self.scorer, state, self.state.best.step)
        return self.checkpoints.at(step)

    def _checkpoint_state(self) -> State:
        optimizer = {
            "counts": [self.state.step, self.updates, self._overflows],
            "scaler": self.engine.scaler.state_dict(),
            "moments": self.engine.optimizer_state(),
        }
        return {
            "trainer_state": self.state.state_dict(),
            "optimizer": to_stored(OPTIMIZER, optimizer),
            "method_state": self._method_state(),
            "options": as_recipe(self.method)[0],
            "inputs": self.resume.inputs,
            "models": self.resume.models,
            "max_batch_tokens": self.scorer.compute.max_batch_tokens,
            "tracker_ids": self.trackers.run_ids,
        }

    def _method_state(self) -> State:
        """What `_before_loading` gets back after a resume."""
        check = self._held_out_sampling.check
        state: State = {"ref_scores": None, "initial_eval_scores": self._initial_eval_scores}
        state |= {"initial_completions": check.initial_ids} if check else {}
        state |= self._reference.state_dict() if self._reference else {}
        state |= {"loss_fingerprint": self._custom_loss.fingerprint} if self._custom_loss else {}
        return to_stored(OFFLINE_STATE, state)

    def save(self, facts: dict[str, Any]) -> Run:
        """The model, its card, the report and the summary, which begins with the `facts`."""
        state, compute, path = self.state, self.scorer.compute, self.folder.path
        if self._overflows:
            say("note", f"skipped {count(self._overflows, 'update')} whose gradient overflowed float16")
        self.engine.gather_weights(to_save=True)
        has_weights = self.distributed.is_main or not self.engine.scorer.sharded
        kept_step, best = state.step, state.best
        if (
            self.method.load_best_model_at_end
            and best.step
            and best.step != state.step
            and self.checkpoints.load_best(best.step, self.scorer if has_weights else None)
        ):
            kept_step, state.evaluations["after"] = best.step, best.metrics
        facts = facts | {
            "steps": state.step,
            "train_seconds": state.seconds,
            "train_tokens": state.tokens,
            "shared_tokens": state.shared_tokens,
            "eval": state.evaluations,
            **({"best_step": best.step} if best.step else {}),
            **({"stopped_by_callback": self.stop_reason} if self.stop_reason else {}),
            "kept_step": kept_step,
            "inputs": self.resume.inputs,
            "device": compute.device.type,
            "dtype": compute.dtype_name,
            "fast_path": self.scorer.path == "fast",
            "max_batch_tokens": compute.max_batch_tokens,
            "processes": self.distributed.world_size,
            **({"engine": self.engine.name} if self._is_distributed else {}),
        }
        self.folder.commit()
        held_out = mapped(attrgetter("example"), self.eval_dataset)
        summary, report = self.distributed.on_main(
            lambda: self.saver.save_run(path, self.method, facts, held_out, self.run.trained_on)
        )
        # Passed to a later call, the object now leads to its tokenizer and record, and to its own weights.
        self.model.name_or_path = str(path.resolve())
        return Run(path, summary, self.model if has_weights else None, self.spec.tokenizer, report)


def _shown(metrics: Metrics) -> str:
    names = [
        name for name in _SHOWN_METRICS if name in metrics and (name != "loss" or "reward" not in metrics)
    ]
    return "  ".join(f"{name} {metrics[name]:.4f}" for name in names)
