"""A Python function as a reward, called as TRL calls it."""

import inspect
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from copy import deepcopy
from functools import partial
from types import SimpleNamespace
from typing import Any

from preftune.config.importing import code_fingerprint, name_of
from preftune.console import count, quote, say
from preftune.data.examples import Example
from preftune.data.fields import finite_number
from preftune.errors import PreftuneError, RewardFailed, described, nearest, raised_at
from preftune.generation import background
from preftune.generation.generator import Sample
from preftune.rewards.combined import RewardContext, RewardSource, Values

_ALWAYS = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")
_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
_NUMBERS = "Return a list with a finite number for each completion, or None where the reward does not apply."


class FunctionReward(RewardSource):
    def __init__(
        self, function: Callable[..., Any], timeout: float | None = None, *, has_tokens: bool = True
    ) -> None:
        self._function, self._timeout, self._has_tokens = function, timeout, has_tokens
        self.name, self.fingerprint = name_of(function), code_fingerprint(function)
        self._parameters = inspect.signature(function).parameters.values()
        self._columns: dict[str, None] = {}

    @property
    def identity(self) -> str:
        """Its name, since mending a function is a likely reason to resume."""
        return self.name

    def check(self, examples: Sequence[Example], completions_each: int) -> None:
        self._columns |= {str(name): None for e in examples for name in e.row.values if name != "prompt"}
        offered = [
            name for name in (*_ALWAYS, *self._columns) if self._has_tokens or name != "completion_ids"
        ]
        if clashes := [name for name in self._columns if name in _ALWAYS]:
            say("note", f"{self.name} gets the argument {clashes[0]}, and not the column of that name")
        for parameter in self._parameters:
            if (
                parameter.kind in _NAMED
                and parameter.default is parameter.empty
                and parameter.name not in offered
            ):
                guess = nearest(parameter.name, offered)
                raise PreftuneError(
                    f"the reward function {self.name} needs {parameter.name}, but gets {', '.join(offered)}.",
                    f"Did you mean {guess}?" if guess else "Rename the argument, or add that column.",
                )

    def start(self, samples: Sequence[Sample], context: RewardContext) -> Callable[[], Values]:
        return partial(self._collect, self._call(samples, context), samples, context)

    def _call(self, samples: Sequence[Sample], context: RewardContext) -> Future[Any]:
        """An async function goes on in the background. So does one with a timeout."""
        call = partial(self._function, **self._arguments(samples, context))
        return background.start_call(call, in_a_thread=bool(self._timeout))

    def _error_of(self, future: Future[Any], samples: Sequence[Sample]) -> BaseException | None:
        try:
            return future.exception(self._timeout)
        except TimeoutError:
            raise RewardFailed(
                f"the reward function {self.name} took over {self._timeout:g} s for "
                f"{count(len(samples), 'completion')}, the first of {samples[0].example.row.where}.",
                "Give its own calls a timeout, or raise --reward_timeout.",
            ) from None

    def _collect(
        self, future: Future[Any], samples: Sequence[Sample], context: RewardContext
    ) -> list[float | None]:
        if error := self._error_of(future, samples):
            raise RewardFailed(
                f"the reward function {self.name} failed on {self._culprit(error, samples, context)}: "
                f"{described(error)}.",
                f"See {raised_at(error, background.__file__)}. Return None where the reward does not apply.",
            ) from error
        result = future.result()
        values = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(values, list | tuple) or len(values) != len(samples):
            got = count(len(values), "value") if isinstance(values, list | tuple) else quote(values)
            raise RewardFailed(
                f"the reward function {self.name} returned {got} for {count(len(samples), 'completion')}, "
                f"the first of {samples[0].example.row.where}.",
                _NUMBERS,
            )
        return [self._number(value, sample) for value, sample in zip(values, samples, strict=True)]

    def _arguments(self, samples: Sequence[Sample], context: RewardContext) -> dict[str, Any]:
        examples = [sample.example for sample in samples]
        arguments: dict[str, list[Any]] = {
            name: [e.row.values.get(name) for e in examples] for name in self._columns
        }
        arguments |= {
            "prompts": [example.prompt for example in examples],
            "completions": [sample.as_its_prompt for sample in samples],
            **({"completion_ids": [sample.content_ids for sample in samples]} if self._has_tokens else {}),
        }
        helpers = {
            "trainer_state": SimpleNamespace(
                global_step=max(0, context.step - 1), max_steps=context.steps, epoch=context.epoch
            ),
            "log_metric": lambda name, value: context.metrics.setdefault(name, []).append(float(value)),
            "log_extra": lambda column, values: context.columns.update({column: list(values)}),
        }
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in self._parameters)
        names = [*arguments, *helpers] if takes_all else [parameter.name for parameter in self._parameters]
        # Copies, one by one, since a function may append to a prompt's turns.
        copies = {name: [deepcopy(value) for value in arguments[name]] for name in names if name in arguments}
        return copies | {name: helpers[name] for name in names if name in helpers}

    def _number(self, value: Any, sample: Sample) -> float | None:
        number = finite_number(value)
        if number is None and value is not None:
            raise RewardFailed(
                f"the reward function {self.name} returned {quote(value)} for {sample.where}.", _NUMBERS
            )
        return number

    def _culprit(self, error: BaseException, samples: Sequence[Sample], context: RewardContext) -> str:
        """Halve the batch for as long as one half fails in the same way."""

        def fails(part: Sequence[Sample]) -> bool:
            again = self._error_of(
                self._call(part, RewardContext(context.step, context.steps, context.epoch)), part
            )
            return type(again) is type(error) and str(again) == str(error)

        while len(samples) > 1:
            middle = len(samples) // 2
            half = next(filter(fails, (samples[:middle], samples[middle:])), None)
            if half is None:
                return f"{count(len(samples), 'completion')}, the first of {samples[0].example.row.where}"
            samples = half
        return samples[0].where
