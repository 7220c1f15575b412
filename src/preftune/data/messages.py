"""One reading of a message, whichever API or tool wrote it."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from preftune.console import quote
from preftune.data.cells import filled, is_blank, native, unpacked
from preftune.data.examples import REASONING_KEYS, WEIGHT_KEYS, E, Message, Text, has_a_system_turn
from preftune.data.tools import as_call, read_tool_calls
from preftune.data.transcripts import to_messages
from preftune.errors import BadRow

ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "function", "ipython")},
    **dict.fromkeys(("human", "prompter", "customer"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "ai", "bard", "bing", "agent"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("observation", "tool_response"), "tool"),
}
ROLE_KEYS = ("role", "from", "sender", "speaker", "author", "type")
CONTENT_KEYS = ("content", "parts", "text", "value", "message")
TEMPLATE_KEYS = {"role", "content", "tool_calls", "tool_call_id", "name", *REASONING_KEYS}
"""Those that chat templates read."""

_MESSAGE_FORM = 'Write each message as {"role": "user", "content": "…"}'
_BEGINS_LIKE_MESSAGES = re.compile(
    r"""\s*\[\s*\{\s*["'](role|content)["']\s*:"""
    r"""|\s*(\[\s*)?\{\s*["']from["']\s*:\s*["']\w+["'],\s*["']value["']\s*:"""
)
_BEGINS_LIKE_PARTS = re.compile(
    r"""\s*(\{\s*["']parts["']\s*:\s*)?\[\s*\{\s*["'](type["']\s*:\s*["'])?text["']"""
)
_MAY_BE_MESSAGES = re.compile(r"""\s*(\[\s*"?)?\{""")
_WRAPPERS = ("messages", "choices", "generations", "message", "kwargs", "data")
_NEMO_TURN = re.compile(r"\n?<extra_id_1>(User|Assistant)\n")

Unread = set[str]
"""The keys that were met and not understood."""


def read_text(name: str, value: Any, unread: Unread | None = None) -> Text:
    """A string, or a list of messages. Their other keys stay on them, for a template that knows them."""
    if isinstance(value, str):
        return _checked(name, value)
    value, unread = native(value), set() if unread is None else unread
    if isinstance(value, list | tuple) or role_of(value):
        return _with_calls_joined(
            [own for entry in _entries(value, unread) for own in _read(name, entry, unread)]
        )
    if value is None:
        raise BadRow(f"{name} is missing.", f"Give the row a {name}")
    nested = isinstance(value, dict) and value
    raise BadRow(
        f"{name} is {quote(value)}, which is neither text nor a list of messages.",
        "Name the field that holds the text in --columns, as column.field" if nested else "Put it in quotes",
    )


def with_system_prompt(example: E, system_prompt: str | None) -> E:
    """Of a prompt alone. A string becomes the user's turn."""
    if system_prompt is None:
        return example
    turns = to_messages(example.prompt, "")[0] if isinstance(example.prompt, str) else example.prompt
    if has_a_system_turn(turns):
        raise BadRow("the prompt has a system turn of its own.", "Remove that, or --system_prompt")
    return replace(example, prompt=[{"role": "system", "content": system_prompt}, *turns])


def read_string(name: str, value: Any, unread: Unread | None = None) -> str:
    """Text alone, also as a list of parts or as one message."""
    value, unread = native(value), set() if unread is None else unread
    if isinstance(value, dict) and (key := _first_of(CONTENT_KEYS, value)):
        unread.update(filled(value).keys() - {key, "role"})
        value = native(value[key])
    if isinstance(value, list | tuple):
        if any(map(role_of, value)):
            raise BadRow(f"{name} is a list of messages, where text is needed.", "Make it text")
        value = _Parts.of(name, value, unread).text
    return str(read_text(name, value))


def role_of(value: Any, place: int = 0) -> str | None:
    """Of a message, or of the one at a place among several. None for anything else."""
    with suppress(BadRow):
        entries = _entries(value, set())
        if entries and isinstance(entry := entries[place], dict) and (role := _role_in(entry)[1]):
            return ROLES.get(role, role)
    return None


def holds_messages(text: str) -> bool:
    """Whether a text is one or more messages, written as JSON or by Python."""
    if not _MAY_BE_MESSAGES.match(text):
        return False
    if _BEGINS_LIKE_MESSAGES.match(text):
        return True
    with suppress(BadRow):
        entries = _entries(unpacked("", text), set())
        return all(
            (str(entry.get("role")) in ROLES or '"lc"' in text)
            and _first_of(("content", "parts", "tool_calls"), entry)
            for entry in entries
            if isinstance(entry, dict)
        ) and any(isinstance(entry, dict) for entry in entries)
    return False


def holds_parts(text: str) -> bool:
    """Whether a text is a list of text parts, written as JSON or by Python."""
    return bool(_BEGINS_LIKE_PARTS.match(text))


def is_padded(turns: Any) -> bool:
    """Whether they went through Arrow before they were written: a user's turn has no calls of its own."""
    return isinstance(turns, list) and any(
        isinstance(turn, dict) and turn.get("role") == "user" and turn.get("tool_calls", "") is None
        for turn in turns
    )


def with_marked_turns(prompt: Text) -> Text:
    """HelpSteer and NeMo write a dialogue as one prompt, with `<extra_id_1>` before each later turn."""
    if not isinstance(prompt, str) or not _NEMO_TURN.search(prompt):
        return prompt
    pieces = ["User", *_NEMO_TURN.split(prompt)]
    turns = zip(pieces[::2], pieces[1::2], strict=True)
    return [{"role": role.lower(), "content": text} for role, text in turns if text.strip()]


def _first_of(keys: tuple[str, ...], values: dict[str, Any]) -> str | None:
    return next((key for key in keys if values.get(key) is not None), None)


def _role_in(message: dict[str, Any]) -> tuple[str | None, str | None]:
    """The key, and the role as it is written."""
    for key in ROLE_KEYS:
        role = message.get(key)
        role = role.get("role") if isinstance(role, dict) else role
        if isinstance(role, str) and (key in ("role", "from") or role.lower() in ROLES):
            return key, role.strip().lower()
    return None, None


def _entries(value: Any, unread: Unread) -> list[Any]:
    """The messages themselves, out of the lists, API responses and LangChain objects around them."""
    value = native(value)
    if isinstance(value, list | tuple):
        items = (
            unpacked("a message", own) if isinstance(own, str) and holds_messages(own) else own
            for own in value
        )
        return [entry for item in items for entry in _entries(item, unread)]
    if not isinstance(value, dict) or value.get("role") is not None:
        return [value]
    if {"human", "assistant"} <= value.keys():  # ms-swift's ShareGPT
        unread.update(value.keys() - {"human", "assistant"})
        return [{"role": role, "content": value[role]} for role in ("human", "assistant")]
    key = next((key for key in _WRAPPERS if isinstance(native(value.get(key)), dict | list)), None)
    if key is None:
        return [value]
    inner = native(value[key])
    unread.update(filled(value).keys() - {key, "lc", "type", "text", *(["id"] if "lc" in value else [])})
    if key in ("choices", "generations") and len(_entries(inner, set())) > 1:
        raise BadRow(f"a response has several {key}.", "Keep the one that was shown")
    if key in ("kwargs", "data") and isinstance(inner, dict) and not _role_in(inner)[1]:
        kind = value["id"][-1] if key == "kwargs" and isinstance(value.get("id"), list) else value.get("type")
        inner = inner | {"type": str(kind).lower().partition("message")[0]}
    return _entries(inner, unread)


def _read(name: str, message: Any, unread: Unread) -> list[tuple[Message, bool]]:
    """Its turns, each with whether it is a bare tool call. A tool's result in it is a turn of its own."""
    role_key, written = _role_in(message) if isinstance(message, dict) else (None, None)
    if written is None or (role_key == "from" and "value" not in message and "content" not in message):
        raise BadRow(f"{name} holds {quote(message)}, which is not a message.", _MESSAGE_FORM)
    if written not in ROLES:
        raise BadRow(
            f"{name} has a turn with the role {quote(written)}.", "Use system, user, assistant or tool"
        )
    content_key = _first_of(CONTENT_KEYS, message)
    content = native(message[content_key]) if content_key else None
    others = {
        key: value
        for key, value in filled(message).items()
        if key not in (role_key, content_key, "tool_calls", "function_call")
    }
    is_call = written in ("function_call", "tool_call")
    calls = read_tool_calls(content if is_call else message.get("tool_calls") or message.get("function_call"))
    if is_call or message.get("function_call"):
        calls = [call if "function" in call else {"type": "function", "function": call} for call in calls]
    if is_call or (content is None and calls):
        content = ""
    if isinstance(content, dict) and "parts" in content:
        unread.update(filled(content).keys() - {"parts"})
        content = native(content["parts"])
    if not isinstance(content, str | list | tuple):
        raise BadRow(f"{name} has a turn whose content is {quote(content)}, not text.", _MESSAGE_FORM)

    parts = _Parts(content) if isinstance(content, str) else _Parts.of(name, content, unread)
    turn: Message = {"role": ROLES[written], "content": _checked(name, parts.text)} | _jsonable(others)
    turn |= {"reasoning_content": parts.reasoning} if parts.reasoning else {}
    turn |= {"tool_calls": calls or parts.calls} if calls or parts.calls else {}
    weights = _weight_keys(name, turn)
    unread.update(key for key in others.keys() - TEMPLATE_KEYS - weights if not is_blank(others[key]))
    results = [(result, False) for result in parts.results]
    return results if results and not parts.text.strip() else [*results, (turn, is_call)]


def _weight_keys(name: str, turn: Message) -> set[str]:
    """Those that say whether it is trained on, which only an assistant turn can be."""
    keys = {key for key in WEIGHT_KEYS if key in turn}
    for key in keys if turn["role"] == "assistant" else ():
        word = str(turn[key]).strip().lower().removesuffix(".0")
        if word not in ("0", "1", "true", "false"):
            raise BadRow(
                f"{name} has a turn whose {key} is {quote(turn[key])}.",
                "Give 1 to train on it or 0 for context only; call a rating score",
            )
        turn[key] = int(word in ("1", "true")) if isinstance(turn[key], str) else turn[key]
    return {key for key in keys if turn["role"] == "assistant" or not turn[key]}


def _with_calls_joined(read: list[tuple[Message, bool]]) -> list[Message]:
    """ms-swift writes each of a turn's calls as a message of its own."""
    turns: list[Message] = []
    for turn, is_call in read:
        if is_call and turns and turns[-1]["role"] == "assistant":
            turns[-1] = turns[-1] | {
                "tool_calls": [*turns[-1].get("tool_calls", []), *turn.get("tool_calls", [])]
            }
        else:
            turns.append(turn)
    return turns


@dataclass
class _Parts:
    """A content list of OpenAI, Anthropic, Gemini or Bedrock."""

    text: str = ""
    reasoning: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)

    @classmethod
    def of(cls, name: str, content: Any, unread: Unread) -> "_Parts":
        parts = cls()
        for part in content:
            parts._add(name, filled(part) if isinstance(part, dict) else {"text": part}, unread)
        return parts

    def _add(self, name: str, part: dict[str, Any], unread: Unread) -> None:
        kind = part.pop("type", None)
        if kind is None:  # Gemini and Bedrock name the kind by a key
            kind = next((key for key in part if _kind(key)), None) or next(iter(part), "text")
            part = part | filled(part.pop(kind)) if isinstance(part.get(kind), dict) else part

        def take(*keys: str) -> Any:
            return part.pop(_first_of(keys, part) or "", None)

        match _kind(kind):
            case "text" | "reasoning" as own:
                text = take("text", "thinking", "reasoning", "reasoningText") or ""
                text = read_string(name, text, unread)
                if take("thought") or own == "reasoning":
                    self.reasoning += text
                else:
                    self.text += text
            case "call":
                self.calls.append(
                    as_call(take("name"), take("input", "args", "arguments"), take("id", "toolUseId"))
                )
            case "result":
                result = {"tool_call_id": take("tool_use_id", "toolUseId", "id"), "name": take("name")}
                content = _result_text(name, take("content", "response"), unread)
                self.results.append({"role": "tool", "content": content} | filled(result))
            case "other":
                part = {kind: True}
            case _:
                raise BadRow(f"{name} has a part that is not text: {quote(kind)}.", "Keep only rows of text")
        unread.update(key for key, value in part.items() if not is_blank(value))


_KINDS = {
    "text": "text inputtext outputtext",
    "reasoning": "thinking reasoning reasoningcontent",
    "call": "tooluse toolcall functioncall",
    "result": "toolresult functionresponse",
    "other": "redactedthinking cachepoint",
}
_KIND_OF = {word: kind for kind, words in _KINDS.items() for word in words.split()}


def _kind(word: Any) -> str | None:
    return _KIND_OF.get(str(word).replace("_", "").lower())


def _result_text(name: str, content: Any, unread: Unread) -> str:
    if isinstance(content := native(content), list | tuple):
        items = [own["json"] if isinstance(own, dict) and own.get("json") else [own] for own in content]
        return "".join(
            read_string(name, own, unread) if isinstance(own, list) else json.dumps(own, ensure_ascii=False)
            for own in items
        )
    return content if isinstance(content, str) else json.dumps(content, ensure_ascii=False, default=str)


def _checked(name: str, text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise BadRow(f"{name} holds half a character ({text[error.start]!a}).", "Remove it") from None
    return text


def _jsonable(value: Any) -> Any:
    value = native(value)
    if isinstance(value, list | tuple):
        return [_jsonable(item) for item in value]
    if isinstance(value, dict):
        return {str(key): _jsonable(item) for key, item in filled(value).items()}
    return value if isinstance(value, str | int | float | None) else str(value)
