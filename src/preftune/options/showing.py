"""A run's options for people to read, in the terminal and in the report."""

import json
from dataclasses import fields
from typing import Any


def changed(values: dict[str, Any], cls: type | None) -> dict[str, str]:
    """Those that differ from the defaults of `cls`. Without one, all that are set."""
    defaults = {field.name: field.default for field in fields(cls)} if cls else {}
    return {name: written(value) for name, value in values.items() if value != defaults.get(name)}


def written(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, list | tuple):
        return ", ".join(map(written, value))
    return json.dumps(value, ensure_ascii=False, default=str).removesuffix(".0")
