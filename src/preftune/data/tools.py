"""Tools and their calls in one form, so that a file and an Arrow table give the same tokens."""

from typing import Any

from preftune.console import quote
from preftune.data.cells import is_blank, native, unpacked
from preftune.errors import BadRow

_FIRST = (
    "id",
    "type",
    "function",
    "name",
    "description",
    "parameters",
    "arguments",
    "properties",
    "required",
)


def in_one_form(value: Any) -> Any:
    """Arrow gives each object the keys of all the others, as nulls and in their order."""
    value = native(value)
    if isinstance(value, list | tuple):
        return [in_one_form(item) for item in value]
    if isinstance(value, dict):
        keys = [key for key in _FIRST if key in value] + sorted(value.keys() - set(_FIRST), key=str)
        return {str(key): in_one_form(value[key]) for key in keys if native(value[key]) is not None}
    return value if isinstance(value, str | int | float | None) else str(value)


def read_tools(value: Any) -> list[dict[str, Any]] | None:
    return _objects("tools", value, "Give a list of JSON schemas")


def read_tool_calls(value: Any) -> list[dict[str, Any]] | None:
    """Templates write the arguments as JSON, so any that are JSON text already would be encoded twice."""
    calls = _objects("tool_calls", value, "Give a list of calls, each with a name and arguments")
    for call in calls or []:
        function = call["function"] if isinstance(call.get("function"), dict) else call
        if isinstance(arguments := function.get("arguments"), str):
            function["arguments"] = in_one_form(unpacked("arguments", arguments.strip() or "{}"))
    return calls


def _objects(name: str, value: Any, remedy: str) -> list[dict[str, Any]] | None:
    items = unpacked(name, native(value))
    if is_blank(items):
        return None
    objects = [unpacked(name, item) for item in items] if isinstance(items, list | tuple) else [None]
    if not all(isinstance(item, dict) for item in objects):
        raise BadRow(f"{name} is {quote(value)}.", remedy)
    return in_one_form(objects)
