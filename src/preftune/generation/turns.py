"""Between the tokens of an episode and its turns, by the model's own chat template."""

import json
import re
from collections.abc import Sequence
from os.path import commonprefix
from typing import Any

from preftune.data.examples import Message
from preftune.data.processors.dialogues import Chat
from preftune.data.processors.templates import MARK, ChatTemplate
from preftune.data.tools import as_call
from preftune.data.trees import Ids
from preftune.errors import BadRow, PreftuneError
from preftune.generation.generator import opens_a_thought
from preftune.models.loading.spec import ModelSpec

UNREADABLE = "unreadable_call"
"""Stands for the name in a call that could not be parsed."""

_TAGGED_CALL = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)
_BARE_CALL = re.compile(r'(?:<\|python_tag\|>)?\s*(\{\s*"(?:name|type)".*"parameters".*\})\s*', re.DOTALL)
_MOST_CHARACTERS_IN_A_TOKEN = 32
_USE_CHATML = "Use a model that was trained to call tools, or --chat_template chatml."


class TurnFormat:
    """It is refused unless a tool call and its result survive the template, and the call can be read back."""

    def __init__(self, spec: ModelSpec, tools: list[dict[str, Any]] | None) -> None:
        if spec.info.family != "decoder":
            raise PreftuneError("tools and environments need a decoder.", "Choose another --model.")
        self._tokenizer, self._vocabulary, self._tools = spec.tokenizer, spec.processor.vocabulary, tools
        self._template = ChatTemplate(
            spec.tokenizer, spec.processor.config.chat_template_kwargs, spec.end_ids
        )
        try:
            self._try_tools() if tools else self._try_reply({"role": "assistant", "content": "!"}, "user")
        except BadRow as error:
            raise PreftuneError(f"the model cannot hold an episode: {error.problem}", _USE_CHATML) from None

    def read(self, ids: list[int], prompt: Ids, number: int) -> Message:
        """The policy's turn, with any tool calls. `number` turns came before it."""
        content = [token for token in ids if self._vocabulary.is_content(token)]
        text = self._vocabulary.decode(content, tags=True)
        said = {"role": "assistant", "content": "<think>" * opens_a_thought(prompt, self._vocabulary) + text}
        if ids[-1] not in self._vocabulary.end_ids:
            return said
        try:
            turn = self._parsed(said["content"], ids, prompt)
            calls = [_name_and_arguments(call) for call in turn.pop("tool_calls", None) or ()]
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            turn, calls = {"content": ""}, [(UNREADABLE, {"text": text})]
        if calls and not self._tools:
            return said
        # Some templates want ids of nine letters and digits.
        numbered = [as_call(*call, f"c{number:04d}{place:04d}") for place, call in enumerate(calls)]
        return (
            said | turn | {"content": turn.get("content") or ""} | ({"tool_calls": numbered} if calls else {})
        )

    def after_its_turn(self, history: list[Message], replies: list[Message], room: int) -> Ids | None:
        """The tokens from the end of the policy's turn to the start of its next. None unless under `room`."""
        history, (first, *others) = self._vocabulary.defuse([history, replies])
        text, marked = (
            self._template.write([*history, reply, *others], self._tools, ask=True)
            for reply in (first, first | {"content": MARK})
        )
        ends = list(self._template.end.finditer(commonprefix([text, marked])))
        if text == marked or not ends:
            raise BadRow(f"the chat template leaves out {first['role']} turns, or ends none.", _USE_CHATML)
        # From the end token on, since SentencePiece puts a space before a text's start.
        rest = text[ends[-1].start() :].encode(errors="replace").decode()
        if len(rest) > _MOST_CHARACTERS_IN_A_TOKEN * room:
            return None
        ids = self._vocabulary.encode(rest).ids[1:]
        return ids if len(ids) < room else None

    def _parsed(self, text: str, ids: Sequence[int], prompt: Ids) -> Message:
        """By the tokenizer's own response template; else as JSON, in Hermes' tags or bare as Llama's."""
        if getattr(self._tokenizer, "response_template", None):
            return self._tokenizer.parse_response(list(ids), prefix=prompt.tolist(), tools=self._tools)
        if bare := _BARE_CALL.fullmatch(text):
            return {"content": "", "tool_calls": [json.loads(bare[1])]}
        calls = [json.loads(call) for call in _TAGGED_CALL.findall(text)]
        return {"content": _TAGGED_CALL.sub("", text).strip() if calls else text, "tool_calls": calls}

    def _try_tools(self) -> None:
        call = as_call("probe_tool", {"probe_key": "probe_value"}, "c00000000")
        turn = {"role": "assistant", "content": "", "tool_calls": [call]}
        chat = Chat(self._template, [{"role": "user", "content": "?"}], [turn], self._tools)
        if "tools_unused" in chat.ask().notes:
            raise BadRow("its chat template leaves out tools.", "")
        rendered = chat.render()
        start, end = rendered.scored[-1]
        before, own = (
            self._vocabulary.encode(text).ids for text in (rendered.text[:start], rendered.text[start:end])
        )
        if self.read(own.tolist(), before, 0).get("tool_calls") != [call]:
            raise PreftuneError(
                "the model's calls cannot be read: they are not JSON, and there is no response template.",
                "Set the tokenizer's response_template and save it, or use --chat_template chatml.",
            )
        self._try_reply(turn, "tool", name="probe_tool", tool_call_id=call["id"])

    def _try_reply(self, turn: Message, role: str, **keys: str) -> None:
        self.after_its_turn(
            [{"role": "user", "content": "?"}, turn], [{"role": role, "content": "?"} | keys], 1
        )


def _name_and_arguments(call: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    function = call.get("function", call)
    name, arguments = function["name"], function.get("arguments", function.get("parameters", {}))
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise TypeError
    return name, arguments
