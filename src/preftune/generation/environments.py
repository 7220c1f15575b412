"""The user's environment: a class with `reset` and `step`, of which each episode has its own instance."""

import inspect
from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple, cast

from preftune.config.importing import find_functions, name_of
from preftune.console import quote
from preftune.data.examples import Example
from preftune.data.fields import finite_number
from preftune.errors import BadRow, PreftuneError, UserCodeFailed, described, raised_at
from preftune.generation import background


class Step(NamedTuple):
    observation: str
    reward: float
    done: bool


class Environment:
    def __init__(self, entry: Any, timeout: float) -> None:
        (found,) = find_functions([entry], "--environment")
        self._make = cast(Any, found)
        self._name, self._timeout = name_of(self._make), timeout
        if not all(callable(getattr(self._make, method, None)) for method in ("reset", "step")):
            raise PreftuneError(
                f"--environment is {self._name}, which is not a class with reset and step.", "Give it both."
            )
        _, *parameters = inspect.signature(self._make.reset).parameters.values()
        self._takes_all = any(own.kind is own.VAR_KEYWORD for own in parameters)
        self._named = [own for own in parameters if own.kind not in (own.VAR_KEYWORD, own.VAR_POSITIONAL)]

    def arguments(self, example: Example, seed: int) -> dict[str, Any]:
        """Those that `reset` takes."""
        offered = {str(name): value for name, value in example.row.values.items()}
        offered |= {"prompt": example.prompt, "seed": seed}
        for own in self._named:
            if own.default is own.empty and own.name not in offered:
                raise BadRow(
                    f"{self._name}.reset needs {own.name}, but gets {', '.join(offered)}.",
                    "Rename the argument, add that column",
                )
        names = offered if self._takes_all else [own.name for own in self._named if own.name in offered]
        return {name: deepcopy(offered[name]) for name in names}

    def reset(self, examples: Sequence[Example], seeds: Sequence[int]) -> tuple[list[Any], list[str]]:
        """An instance for each, and what it adds to the prompt."""
        instances = self._call("__init__", [self._make] * len(examples), examples)
        calls = [
            partial(instance.reset, **self.arguments(example, seed))
            for instance, example, seed in zip(instances, examples, seeds, strict=True)
        ]
        texts = self._call("reset", calls, examples)
        for text, example in zip(texts, examples, strict=True):
            if not isinstance(text, str | None):
                raise self._wrong("reset", text, example, "Return a string to add to the prompt, or None.")
        return instances, [text or "" for text in texts]

    def step(self, instances: Sequence[Any], texts: Sequence[str], examples: Sequence[Example]) -> list[Step]:
        calls = [partial(instance.step, text) for instance, text in zip(instances, texts, strict=True)]
        return [*map(self._checked, self._call("step", calls, examples), examples)]

    def _checked(self, result: Any, example: Example) -> Step:
        if isinstance(result, tuple | list) and len(result) == len(Step._fields):
            observation, reward, done = result[0], finite_number(result[1]), bool(result[2])
            if reward is not None and (isinstance(observation, str) or (done and observation is None)):
                return Step(observation or "", reward, done)
        raise self._wrong(
            "step", result, example, "Return a string, a finite number, and whether it is over."
        )

    def _call(
        self, method: str, calls: Sequence[Callable[[], Any]], examples: Sequence[Example]
    ) -> list[Any]:
        outcomes = background.call_all(calls, self._timeout)
        for (_, error), example in zip(outcomes, examples, strict=True):
            if error:
                where = error.__traceback__ and raised_at(error, background.__file__)
                raise UserCodeFailed(
                    f"{self._name}.{method} failed on {example.row.where}: {described(error)}.",
                    f"See {where}." if where else "Raise --tool_timeout.",
                ) from error
        return [result for result, _ in outcomes]

    def _wrong(self, method: str, result: Any, example: Example, remedy: str) -> UserCodeFailed:
        return UserCodeFailed(
            f"{self._name}.{method} returned {quote(result)} for {example.row.where}.", remedy
        )
