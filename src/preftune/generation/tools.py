"""The user's functions, as tools that the policy may call. They run in this process, with no sandbox."""

import json
from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

from preftune.config.importing import find_functions, name_of
from preftune.data.examples import Message
from preftune.errors import PreftuneError, described, first_line
from preftune.generation.background import call_all
from preftune.generation.turns import UNREADABLE


class ToolResult(NamedTuple):
    turn: Message
    failed: bool


class Tools:
    def __init__(self, entries: list[Any], timeout: float) -> None:
        functions, self._timeout = find_functions(entries, "--tools"), timeout
        self.schemas = [*map(_schema_of, functions)]
        self._by_name = {s["function"]["name"]: own for s, own in zip(self.schemas, functions, strict=True)}
        if len(self._by_name) < len(functions):
            raise PreftuneError("two of the --tools have the same name.", "Rename one.")

    def run(self, calls: Sequence[dict[str, Any]]) -> list[ToolResult]:
        """An error or a timeout is what the policy then reads."""
        outcomes = call_all([partial(self._call, **call["function"]) for call in calls], self._timeout)
        return [_result(call, *outcome) for call, outcome in zip(calls, outcomes, strict=True)]

    def _call(self, name: str, arguments: dict[str, Any]) -> Any:
        if name == UNREADABLE:
            raise ValueError("the call is not a name with its arguments, in the expected form")
        if name not in self._by_name:
            raise NameError(f"there is no tool {name}, only {', '.join(self._by_name)}")
        return self._by_name[name](**deepcopy(arguments))


def _schema_of(function: Callable[..., Any]) -> dict[str, Any]:
    try:
        return get_json_schema(function)
    except (DocstringParsingException, TypeHintParsingException, AttributeError, NameError) as error:
        raise PreftuneError(
            f"the tool {name_of(function)} cannot be described to the model: {first_line(error)}.",
            "Give it type hints, and a docstring with a line for each argument under Args:.",
        ) from None


def _result(call: dict[str, Any], value: Any, error: BaseException | None) -> ToolResult:
    try:
        text = f"Error: {described(error)}" if error else _as_text(value)
    except Exception as second:  # such as a number with too many digits to print
        return _result(call, None, ValueError(f"the result cannot be shown ({type(second).__name__})"))
    turn = {"role": "tool", "name": call["function"]["name"], "tool_call_id": call["id"], "content": text}
    return ToolResult(turn, failed=error is not None)


def _as_text(value: Any) -> str:
    """JSON where it can be."""
    try:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError):
        return str(value)
