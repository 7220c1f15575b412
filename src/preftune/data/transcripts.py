"""Dialogues written as one string: `Human: … Assistant: …`, turns parted by an empty line."""

import json
import math
import re
from dataclasses import replace
from os.path import commonprefix
from typing import NamedTuple

from preftune.data.examples import E, Example, Message, Text, content_of, reasoning_of, with_completions

_LABELS = {"system": "System", "user": "Human", "assistant": "Assistant"}
_ROLES = {label: role for role, label in _LABELS.items()}
_MARKER = re.compile(r"\A\s*(System|Human):|(?:\r?\n){2}(Human|Assistant):")
_USUAL_LENGTH = 200


class Turn(NamedTuple):
    role: str
    start: int
    content_start: int
    end: int


def find_turns(text: str) -> list[Turn]:
    """The turns of a transcript, or none if the text is not one."""
    if not _MARKER.match(text):
        return []
    markers = list(_MARKER.finditer(text))
    ends = [marker.start() for marker in markers[1:]] + [len(text)]
    turns = [
        Turn(_ROLES[marker[1] or marker[2]], marker.start(), marker.end(), end)
        for marker, end in zip(markers, ends, strict=True)
    ]
    return turns if any(turn.role == "assistant" for turn in turns) else []


def prompt_turns(prompt: str) -> list[Turn]:
    """As `find_turns`, for a dialogue that may not have reached an assistant turn yet."""
    return find_turns(prompt + "\n\nAssistant:")


def split_shared(*texts: str) -> tuple[str, list[str]]:
    """Part whole texts into a prompt and completions, at the last turn boundary that they share."""
    all_turns = [find_turns(text) for text in texts]
    if not all(all_turns):
        return "", list(texts)
    same_until = len(commonprefix(texts))
    boundary = 0
    for turns in zip(*all_turns, strict=False):
        if len({turn.content_start for turn in turns}) > 1 or turns[0].content_start > same_until:
            break
        boundary = turns[0].content_start if turns[0].role == "assistant" else turns[0].start
    return texts[0][:boundary], [text[boundary:] for text in texts]


def to_messages(prompt: str, completion: str) -> tuple[list[Message], list[Message]]:
    """A prompt and its completion as turns: several if they form a transcript, else one each."""
    text = prompt + completion
    turns = find_turns(text)
    if not turns:
        return [{"role": "user", "content": prompt}], [{"role": "assistant", "content": completion}]
    if turns[-1].role != "assistant" and turns[-1].start < len(prompt):
        return to_messages(f"{prompt}\n\nAssistant:", completion)
    messages = [{"role": turn.role, "content": text[turn.content_start : turn.end].strip()} for turn in turns]
    shared = sum(turn.content_start < len(prompt) and turn.end <= len(prompt) for turn in turns[:-1])
    return messages[:shared], messages[shared:]


def as_turns(example: E) -> E:
    """With messages for its strings. A text without a prompt has no turns to make."""
    prompt = example.prompt
    if not isinstance(prompt, str) or not prompt:
        return example
    parts = [to_messages(prompt, str(completion)) for completion in example.completions or [""]]
    completions = [[turn | {"content": turn["content"].strip()} for turn in own] for _, own in parts]
    return replace(with_completions(example, completions[: len(example.completions)]), prompt=parts[0][0])


def labelled(messages: list[Message]) -> str:
    return "".join(f"\n\n{_LABELS.get(m['role'], m['role'].title())}: {content_of(m)}" for m in messages)


def to_transcript(prompt: list[Message], completion: list[Message]) -> tuple[str, str]:
    """The reverse: messages under plain role labels, for a model that has no chat template."""
    opening = "\n\nAssistant:" if completion[0]["role"] == "assistant" else ""
    return labelled(prompt) + opening, labelled(completion).removeprefix(opening)


def readable_turns(text: Text, role: str) -> list[tuple[str, str]]:
    """Who says what, for a judge or a person. A string that is no transcript is one turn of `role`."""
    if isinstance(text, str):
        turns = prompt_turns(text) if role == "user" else []
        said = [(turn.role, text[turn.content_start : turn.end].strip()) for turn in turns]
        return [turn for turn in said if turn[1]] if said else [(role, text.strip())]
    turns_shown = []
    for message in text:
        calls = [call.get("function", call) for call in message.get("tool_calls") or ()]
        turns_shown += [("reasoning", thought)] if (thought := reasoning_of(message)) else []
        turns_shown += [(message["role"], content_of(message))] if content_of(message) or not calls else []
        turns_shown += [("tool_call", json.dumps(call, ensure_ascii=False, default=str)) for call in calls]
    return turns_shown


def last_completion(prompt: Text, completion: Text) -> str:
    """What the assistant said last, without surrounding white space."""
    if isinstance(completion, str):
        if (
            "Assistant:" not in completion
            and "Human:" not in completion
            and str(prompt).endswith("\n\nAssistant:")
        ):
            return completion.strip()
        completion = to_messages(prompt if isinstance(prompt, str) else "", completion)[1]
    return content_of(completion[-1]).strip()


def log_lengths(example: Example) -> list[float]:
    """Of each completion, in characters, so that one of a usual length has about 0."""
    return [
        math.log((len(last_completion(example.prompt, own)) + 1) / _USUAL_LENGTH)
        for own in example.completions
    ]
