"""Strict readers for the values in a row."""

import ast
import json
import math
import re
from collections.abc import Iterable
from typing import Any

from preftune.console import quote
from preftune.data.examples import Message, Text
from preftune.errors import BadRow

_LABELS = {
    **dict.fromkeys(("true", "1", "1.0", "yes", "good"), True),
    **dict.fromkeys(("false", "0", "0.0", "no", "bad"), False),
}
_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")
_MESSAGE_FORM = 'Write each message as {"role": "user", "content": "…"}'


def holds_messages_as_text(column: Iterable[Any]) -> bool:
    """As a CSV file must. The majority decides, since a single answer may just quote such a list."""
    looks = [bool(_MESSAGES_AS_TEXT.match(value)) for value in column if isinstance(value, str) and value]
    return sum(looks) > len(looks) / 2


def unpack_messages(name: str, value: Any) -> Any:
    return _unpack(name, value) if isinstance(value, str) and _MESSAGES_AS_TEXT.match(value) else value


def read_text(name: str, value: Any) -> Text:
    """A string, or a list of messages."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict) and "role" in value:
        value = [value]
    if isinstance(value, str):
        return _checked(name, value)
    if isinstance(value, list | tuple):
        return [_read_message(name, message) for message in value]
    if value is None:
        raise BadRow(f"{name} is missing.", f"Give the row a {name}")
    raise BadRow(
        f"{name} is {quote(value)}, which is neither text nor a list of messages.", "Put it in quotes"
    )


def read_label(value: Any) -> bool:
    label = _LABELS.get(str(value).strip().lower())
    if label is None:
        raise BadRow(
            f"label is {quote(value)}, which is neither good nor bad.",
            "Use true/false, 1/0, yes/no or good/bad",
        )
    return label


def read_margin(value: Any) -> float:
    try:
        margin = 0.0 if value in (None, "") else float(str(value))
    except ValueError:
        margin = math.nan
    if not math.isfinite(margin):
        raise BadRow(f"margin is {quote(value)}, which is not a number.", "Write it like 0.5")
    return margin


def finite_number(value: Any) -> float | None:
    try:
        number = math.nan if isinstance(value, str) else float(value)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        return None
    return number if math.isfinite(number) else None


def read_tools(value: Any) -> list[dict[str, Any]] | None:
    tools = _unpack("tools", value) if isinstance(value, str) and value else value
    if tools and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise BadRow(f"tools is {quote(value)}.", "Give a list of JSON schemas")
    return tools or None


def _read_message(name: str, message: Any) -> Message:
    if not isinstance(message, dict) or "role" not in message:
        raise BadRow(f"{name} holds {quote(message)}, which is not a message.", _MESSAGE_FORM)
    if message["role"] not in _ROLES:
        raise BadRow(
            f"{name} has a turn with the role {quote(message['role'])}.",
            "Use system, user, assistant or tool",
        )
    content = message.get("content")
    if content is None and message.get("tool_calls"):
        content = ""
    if not isinstance(content, str):
        raise BadRow(f"{name} has a turn whose content is {quote(content)}, not text.", _MESSAGE_FORM)
    # Arrow fills in the keys that only other messages have, and templates test for keys.
    present = {key: value for key, value in message.items() if value is not None}
    return present | {"content": _checked(name, content)}


def _checked(name: str, text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise BadRow(f"{name} holds half a character ({text[error.start]!a}).", "Remove it") from None
    return text


def _unpack(name: str, text: str) -> Any:
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text.strip())
        except (ValueError, SyntaxError, RecursionError):
            continue
    raise BadRow(f"{name} looks like a list, but is not valid JSON: {quote(text)}.", "Correct it")
