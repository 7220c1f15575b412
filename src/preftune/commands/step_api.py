"""PPO and GRPO, driven step by step from Python."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from typing import TYPE_CHECKING, Any, ClassVar, Self

from preftune.commands.calls import called_from_python
from preftune.config.reading import ColumnOptions, SourceOptions, VerdictOptions
from preftune.config.resolve import resolve
from preftune.config.sampling import RewardOptions
from preftune.config.schema import Setting
from preftune.config.training import PER_DEVICE, MixOptions, SplitOptions
from preftune.console import console_settings, say
from preftune.data.examples import Text
from preftune.errors import PreftuneError
from preftune.methods.online import OnlineMethod
from preftune.training.folder import RunFolder
from preftune.training.result import Run

if TYPE_CHECKING:
    from preftune.generation.generator import Completion
    from preftune.training.step_trainer import StepTrainer

LEFT_TO_THE_CALLER = {
    *SplitOptions.__annotations__,
    *RewardOptions.__annotations__.keys() - {"missing_eos_penalty"},
    *(name for part in (ColumnOptions, MixOptions, VerdictOptions) for name in part.__annotations__),
    *SourceOptions.__annotations__.keys() - {"data"},
    *PER_DEVICE,
    *("batch_size", "num_train_epochs", "logging_steps", "eval_strategy", "eval_steps"),
    *("overlong", "prompt_tokens", "min_text_length"),
    *("overlap_rollouts", "dynamic_sampling", "max_sampling_rounds"),
}


class StepAPI:
    method: ClassVar[type[OnlineMethod]]

    def __init__(self, model: Any = None, **options: Any) -> None:
        """The options are those of the command. The caller brings the prompts and the rewards."""
        self._quiet = options.get("quiet") is True
        with self._called():
            self._trainer = self._start(model, options)

    def _start(self, model: Any, options: dict[str, Any]) -> StepTrainer:
        if "data" in options:
            raise PreftuneError("a trainer reads no data.", "Pass prompts to its generate and step.")
        given = options | {"data": ()} | ({} if model is None else {"model": model})
        method = resolve(self.method, [Setting(*item) for item in given.items()])
        self._quiet = method.quiet
        _check_schedule(method)
        changed = [field.name for field in fields(method) if getattr(method, field.name) != field.default]
        if unused := [name for name in changed if name in LEFT_TO_THE_CALLER]:
            say("warning", f"step by step, these options have no effect: {', '.join(unused)}")
        folder = RunFolder.of(method, "steps")
        folder.finished = False  # a save does not end a run whose length is the caller's

        from preftune.training.step_trainer import StepTrainer

        with self._called():  # a recipe may have asked for quiet
            return StepTrainer(method, folder)

    @contextmanager
    def _called(self) -> Iterator[None]:
        with called_from_python(), console_settings(quiet=self._quiet):
            yield

    @property
    def model(self) -> Any:
        """The policy: between calls, an ordinary transformers or PEFT model."""
        return self._trainer.model

    @property
    def steps_taken(self) -> int:
        """With `resume=True`, it starts at the checkpoint's: skip so many of your batches."""
        return self._trainer.state.step

    @property
    def tokenizer(self) -> Any:
        return self._trainer.spec.tokenizer

    def generate(
        self,
        prompts: Iterable[Text],
        max_new_tokens: int | Iterable[int] | None = None,
        num_samples: int | None = None,
    ) -> list[Completion]:
        """Each prompt's completions in turn: `num_samples`, or 1 for PPO and `num_generations` for GRPO.

        Each is a string that also has `ids` and `finished`, and of an episode `turns` and `reward`.
        `max_new_tokens` may be one for each prompt.
        """
        with self._called():
            return self._trainer.generate(prompts, max_new_tokens, num_samples)

    def step(
        self, prompts: Iterable[Text], replies: Iterable[str | Sequence[int]], rewards: Iterable[float]
    ) -> dict[str, Any]:
        """Learn from the completions, and return the step's line of `metrics.jsonl`.

        Each comes from `generate`, or is a finished text, or is token ids. Every prompt has equally many.
        """
        with self._called():
            return self._trainer.step(prompts, replies, rewards)

    def save(self) -> Run:
        """Write the model into the run folder, in place of this trainer's last save. Steps may follow."""
        with self._called():
            return self._trainer.save({})

    def close(self) -> None:
        """End the tracker's run, and let go of the folder. It does not save."""
        self._trainer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _check_schedule(method: OnlineMethod) -> None:
    ends = method.lr_scheduler_type in ("linear", "cosine", "cosine_with_min_lr")
    shares = [amount for amount in (method.warmup_steps, method.save_steps) if amount and amount < 1]
    if (ends or shares) and method.max_steps <= 0:
        raise PreftuneError("a schedule is given, but not how long the run is.", "Pass max_steps.")
    names = (
        "dry_run",
        "fsdp",
        "deepspeed",
        "push_to_hub",
        "load_best_model_at_end",
        "early_stopping_patience",
        "metric_for_best_model",
    )
    if given := [name for name in names if getattr(method, name)]:
        raise PreftuneError(
            f"{given[0]} does not work step by step.", f"Remove it, or call preftune.{method.name}."
        )
    if method.save_strategy == "epoch":
        raise PreftuneError("step by step, there are no epochs to save after.", "Pass save_steps instead.")
