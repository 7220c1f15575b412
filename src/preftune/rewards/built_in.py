"""Rewards that check a completion: its answer, or its form. Each gives 1 or 0."""

import json
import re
import threading
from collections.abc import Callable, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

from xxhash import xxh3_64_hexdigest

from preftune.config.importing import name_of
from preftune.console import quote
from preftune.data.cells import column_value, is_blank
from preftune.data.examples import Example, content_of, reasoning_of
from preftune.errors import PreftuneError, RewardFailed, first_line, nearest, require_package
from preftune.generation.generator import Sample, after_thinking
from preftune.rewards.combined import RewardContext, RewardSource, Values

_ANSWER_COLUMNS = ("answer", "solution")
_MARKED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>|\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}", re.DOTALL)
_AS_IN_GSM8K = re.compile(r"####([^\n]*)\Z")
_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)"
_NUMBER = re.compile(
    rf"(?:(?<![\w)])-)?(?:{_DIGITS}/[1-9]\d*|(?:{_DIGITS}(?:\.\d+)?|(?<!\w)\.\d+)(?:[eE][-+]?\d{{1,3}}\b)?)",
    re.ASCII,
)
_SIX_DIGITS = Fraction(5, 10**6)
_LONGEST_NUMBER = 1000
_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL)
_SECONDS_FOR_MATHS = 5


def text_of(sample: Sample) -> str:
    return "<think>" * sample.in_thought + sample.completion


def final_answer(text: str) -> str:
    """The last that is marked by <answer> or \\boxed; else by #### on the last line; else all of it."""
    marked = _MARKED.findall(text := after_thinking(text)) or _AS_IN_GSM8K.findall(text)
    return "".join(marked[-1]).strip() if marked else text


def numbers_in(text: str) -> list[Fraction]:
    text = re.sub(
        r"\\[dt]?frac\{(\d+)\}\{(\d+)\}",
        r"\1/\2",
        text.replace("−", "-").replace("$", "").replace("{,}", ","),
    )
    return [Fraction(own.replace(",", "")) for own in _NUMBER.findall(text) if len(own) <= _LONGEST_NUMBER]


class BuiltInReward(RewardSource):
    def __init__(self, name: str, setting: str) -> None:
        self.name, self.fingerprint = name, xxh3_64_hexdigest(f"{name}={setting}".encode())[:8]

    def start(self, samples: Sequence[Sample], context: RewardContext) -> Callable[[], Values]:
        return lambda: [float(self.holds(sample)) for sample in samples]

    def holds(self, sample: Sample) -> bool:
        raise NotImplementedError


class ExactMatch(BuiltInReward):
    """But for letter case, white space and a full stop at the end."""

    def __init__(self, name: str, column: str) -> None:
        super().__init__(name, column)
        self._columns = [column] if column else _ANSWER_COLUMNS

    def check(self, examples: Sequence[Example], completions_each: int) -> None:
        for example in examples:
            self._expected(example)

    def holds(self, sample: Sample) -> bool:
        return self._normalised(text_of(sample)) == self._expected(sample.example)

    def _expected(self, example: Example) -> Any:
        return self._normalised(self._given(example))

    def _given(self, example: Example) -> str:
        row = example.row
        value = next((own for name in self._columns if not is_blank(own := column_value(row, name))), None)
        if value is None:
            guess = nearest(self._columns[0], set(map(str, row.values)) - {*self._columns})
            raise PreftuneError(
                f"{row.where}: {self.name} needs a value in {' or '.join(self._columns)}.",
                f"Give every row one, or name another column, as in {self.name}={guess or 'COLUMN'}.",
            )
        if isinstance(value, list | dict):
            raise self._unreadable(example, value, "a text or a number")
        return str(value).removesuffix(".0") if isinstance(value, float) else str(value)

    def _unreadable(self, example: Example, value: Any, wanted: str) -> PreftuneError:
        return PreftuneError(
            f"{example.row.where}: the answer is {quote(value)}, but {self.name} needs {wanted}.",
            "Correct it, or choose another reward.",
        )

    @staticmethod
    def _normalised(text: str) -> str:
        return " ".join(final_answer(text).casefold().split()).removesuffix(".")


class NumericMatch(ExactMatch):
    """The last number of the answer."""

    def holds(self, sample: Sample) -> bool:
        found, expected = numbers_in(final_answer(text_of(sample))), self._expected(sample.example)
        return bool(found) and abs(found[-1] - expected) <= abs(expected) * _SIX_DIGITS * (
            expected.denominator > 1
        )

    def _expected(self, example: Example) -> Fraction:
        if len(numbers := numbers_in(final_answer(given := self._given(example)))) != 1:
            raise self._unreadable(example, given, "one number")
        return numbers[0]


class MathsMatch(ExactMatch):
    def __init__(self, name: str, column: str) -> None:
        super().__init__(name, column)
        require_package("math_verify", name)

    def check(self, examples: Sequence[Example], completions_each: int) -> None:
        """Parsing is slow, so that is left until a row is used."""
        for example in examples:
            self._given(example)

    def start(self, samples: Sequence[Sample], context: RewardContext) -> Callable[[], Values]:
        """As in TRL, it does not apply to a row whose answer cannot be parsed."""
        from math_verify import parse, verify

        # Its timeout is a signal, which only the main thread can have.
        seconds = _SECONDS_FOR_MATHS if threading.current_thread() is threading.main_thread() else None

        def score(sample: Sample) -> float | None:
            given = self._given(sample.example)
            delimited = "$" in given or "\\boxed" in given or "####" in given
            if not (expected := parse(given if delimited else f"${given}$", parsing_timeout=seconds)):
                return None
            found = parse(after_thinking(text_of(sample)), parsing_timeout=seconds)
            return float(verify(expected, found, timeout_seconds=seconds))

        return lambda: [*map(score, samples)]


class RegexMatch(BuiltInReward):
    def __init__(self, name: str, pattern: str) -> None:
        super().__init__(name, pattern)
        if not pattern:
            raise PreftuneError(f"{name} has no pattern.", f"Write it as '{name}=PATTERN'.")
        try:
            self._pattern = re.compile(pattern, re.DOTALL)
        except re.error as error:
            raise PreftuneError(f"the pattern {quote(pattern)} is wrong: {error}.", "Correct it.") from None

    def holds(self, sample: Sample) -> bool:
        return bool(self._pattern.search(sample.completion.strip()))


class JsonSchema(BuiltInReward):
    def __init__(self, name: str, file: str) -> None:
        require_package("jsonschema", name)
        import jsonschema
        from referencing import Registry

        try:
            schema = json.loads(Path(file).expanduser().read_bytes())
            kind = jsonschema.validators.validator_for(schema)
            kind.check_schema(schema)
        except (OSError, ValueError, TypeError, jsonschema.SchemaError) as error:
            raise PreftuneError(
                f"{name} cannot use {quote(file)}: {first_line(error)}.", f"Write it as {name}=schema.json."
            ) from None
        super().__init__(name, json.dumps(schema))
        self._file, self._validator = file, kind(schema, registry=Registry())  # which fetches no $ref

    def holds(self, sample: Sample) -> bool:
        from referencing.exceptions import Unresolvable

        fenced = _FENCED.fullmatch(text := after_thinking(text_of(sample)))
        try:  # NaN is not JSON, and int refuses it
            return self._validator.is_valid(json.loads(fenced[1] if fenced else text, parse_constant=int))
        except (ValueError, RecursionError):
            return False
        except Unresolvable as error:
            raise RewardFailed(f"{self._file} refers to {error.ref}.", "Put that in the file.") from None


class ThinkFormat(BuiltInReward):
    """One <think> at the start, closed once."""

    def __init__(self, name: str, setting: str) -> None:
        if setting:
            raise PreftuneError(f"{name} has no setting.", f"Remove ={setting}.")
        super().__init__(name, setting)

    def holds(self, sample: Sample) -> bool:
        if sample.episode and reasoning_of(sample.episode.turns[0]):  # the tokenizer has parsed it
            return True
        text = (content_of(sample.episode.turns[0]) if sample.episode else text_of(sample)).lstrip()
        return text.startswith("<think>") and text.count("<think>") == text.count("</think>") == 1


class EnvironmentReward(RewardSource):
    """What its steps gave, added up."""

    name = "environment"

    def __init__(self, environment: Any) -> None:
        self.fingerprint = xxh3_64_hexdigest(name_of(environment).encode())[:8]

    def start(self, samples: Sequence[Sample], context: RewardContext) -> Callable[[], Values]:
        return lambda: [sample.episode.reward if sample.episode else None for sample in samples]


BUILT_IN: dict[str, type[BuiltInReward]] = {
    "exact_match": ExactMatch,
    "numeric_match": NumericMatch,
    "accuracy_reward": MathsMatch,
    "regex_match": RegexMatch,
    "json_schema": JsonSchema,
    "think_format_reward": ThinkFormat,
}
