"""The online trainer for a loop that the caller runs, behind `PPOTrainer` and `GRPOTrainer`."""

import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from operator import index
from typing import Any

import torch

from preftune.console import quote, say
from preftune.data.layouts.columns import Columns
from preftune.distributed import Distributed
from preftune.errors import PreftuneError, StopTraining
from preftune.generation.generator import Completion, groups_of
from preftune.generation.server_sampler import sampler_factory
from preftune.kinds import Metrics
from preftune.methods.online import OnlineMethod
from preftune.models.loading.record import saved_columns
from preftune.rewards.combined import CombinedReward, Rewards
from preftune.run_format import ONLINE_STATE, SUMMARY_FILE, from_stored, read_mapping
from preftune.training.checkpoints import State
from preftune.training.folder import RunFolder
from preftune.training.online_trainer import OnlineTrainer
from preftune.training.result import Run
from preftune.training.resuming import ResumePoint, find_resume_point
from preftune.training.setup import RunSetup
from preftune.training.state import TrainerState
from preftune.training.step_inputs import StepInputs, as_list, read_rewards


class StepTrainer(OnlineTrainer):
    def __init__(self, method: OnlineMethod, folder: RunFolder) -> None:
        columns = saved_columns(method.model, method.model_revision) or Columns()
        if columns.makes_prompt:
            say("note", f"prompts are used as they are passed, though the model's were made so: {columns}")
        if Distributed.from_env().world_size > 1:
            raise PreftuneError("step by step, training runs in one process.", "Start it without torchrun.")
        run = RunSetup.of(method, {str}, columns, folder)
        no_reward = CombinedReward([], None, 0, run.distributed)
        method = run.resolve(method)
        make_sampler = sampler_factory(method, run.spec, [], method.max_new_tokens or 0, trains=True)
        super().__init__(method, run, [], [], make_sampler, no_reward)
        with ExitStack() as stack:
            resume = stack.enter_context(find_resume_point(folder, self.method, run.distributed, dict))
            _require_nothing_newer(folder, resume)
            stack.callback(self.setup(resume).close)
            self.close = stack.pop_all().close
        for let_go in (folder.unlock, folder.release):  # for one that is never closed
            weakref.finalize(self, let_go)

        stored = from_stored(ONLINE_STATE, resume.state.get("method_state", {}))
        untemplated = self.spec.info.family == "decoder" and not self.spec.tokenizer.chat_template
        self._inputs = StepInputs(
            self.spec.processor, self.generator.budgets[-1], run.conversation.pose, needs_template=untemplated
        )
        self._inputs.restore(stored.get("rows", {}))
        self._prompts_seen: int = stored.get(
            "prompts_seen", 0
        )  # part of the seed, so every call samples anew

    def generate(self, prompts: Any, max_new_tokens: Any, num_samples: int | None) -> list[Completion]:
        items = self._inputs.prompts(prompts)
        budgets = None if max_new_tokens is None else self._budgets(max_new_tokens, len(items))
        each = (
            self.method.completions_per_prompt
            if num_samples is None
            else _positive("num_samples", num_samples)
        )
        rows = range(self._prompts_seen, self._prompts_seen + len(items))
        self._prompts_seen = rows.stop
        with self._own_modes():
            generate = partial(
                self.generator.generate,
                rows=rows,
                step=self.state.step + 1,
                num_samples=each,
                budgets=budgets,
            )
            samples = self.rollouts.sample(items, self.updates, generate)
        self._inputs.remember(samples)
        for sample in samples:
            if sample.episode or self.rollouts.server:
                kept = sample if self.rollouts.server else replace(sample, sampler_outputs=None)
                sample.completion.origin = self.updates, kept
        return [sample.completion for sample in samples]

    def step(self, prompts: Any, completions: Any, rewards: Any) -> Metrics:
        method = self.method
        if 0 < method.max_steps <= self.state.step:
            raise PreftuneError(f"all {method.max_steps} steps have been taken.", "Save, or raise max_steps.")
        samples = self._inputs.samples(prompts, completions)
        given = Rewards(read_rewards(rewards, len(samples))).with_eos_penalty(
            samples, method.missing_eos_penalty
        )
        lone = [group[0] for group in groups_of(samples) if len(group) == 1]
        if lone and method.completions_per_prompt > 1:
            raise PreftuneError(
                f"replies[{lone[0]}] is the only one to its prompt, so there is none to compare it with.",
                "Pass at least two completions for each prompt.",
            )
        with self._own_modes():
            origins = [sample.completion.origin for sample in samples]
            self.end_step(
                self.train_on(samples, given, stale=any(own and own[0] != self.updates for own in origins))
            )
        line = self.evaluate_log_save()
        if reason := self.stop_reason:  # the loop is the caller's to end
            raise StopTraining(reason)
        return line

    def save(self, facts: dict[str, Any]) -> Run:
        if self.method.resume and self.state.step:
            self.save_checkpoint()
        return super().save(facts | {"rows": self._inputs.summary(), "eval_rows": None})

    def _data_state(self) -> State:
        return {"prompts_seen": self._prompts_seen, "rows": self._inputs.summary()}

    @contextmanager
    def _own_modes(self) -> Iterator[None]:
        """Whatever modes the caller is in, or has left the model in."""
        self.model.eval()
        no_autocast = torch.autocast(self.scorer.compute.device.type, enabled=False)
        with self.state.timed(), no_autocast, torch.inference_mode(False), torch.enable_grad():
            yield

    def _budgets(self, asked: Any, prompts: int) -> list[int]:
        several = hasattr(asked, "__iter__") and getattr(asked, "ndim", 1) > 0
        values = as_list("max_new_tokens", asked) if several else [asked] * prompts
        budgets = [_positive("max_new_tokens", value) for value in values]
        if len(budgets) != prompts:
            raise PreftuneError(
                f"max_new_tokens has {len(budgets)} entries.",
                f"Pass one number, or one for each prompt: {prompts}.",
            )
        if max(budgets) > (room := self.generator.budgets[-1]):
            raise PreftuneError(
                f"max_new_tokens is {max(budgets)}, but the trainer leaves room for {room}.",
                "Create it with a larger max_new_tokens.",
            )
        return budgets


def _require_nothing_newer(folder: RunFolder, resume: ResumePoint) -> None:
    summary = folder.path / SUMMARY_FILE
    saved = read_mapping(summary)["steps"] if summary.exists() else 0
    if saved > (TrainerState.from_state_dict(resume.state["trainer_state"]).step if resume.state else 0):
        raise PreftuneError(
            f"{folder.path} holds the model of step {saved}, but no checkpoint of it, so resuming would "
            "lose it.",
            "Start a new run from it, with that folder as the model. With resume=True, every save is a "
            "checkpoint too.",
        )


def _positive(name: str, value: Any) -> int:
    with suppress(TypeError):
        if index(value) > 0:
            return index(value)
    raise PreftuneError(f"{name} is {quote(value)}.", "Give a whole number, at least 1.")
