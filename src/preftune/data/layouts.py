"""Recognise a layout by its columns, and turn its rows into typed examples."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from preftune.console import quote, say
from preftune.data import transcripts
from preftune.data.columns import Columns, column_value, plain
from preftune.data.examples import (
    Demonstration,
    Example,
    Labelled,
    Message,
    Opening,
    Pair,
    Row,
    Text,
    content_of,
)
from preftune.data.fields import (
    holds_messages_as_text,
    read_label,
    read_margin,
    read_text,
    read_tools,
    unpack_messages,
)
from preftune.data.ledger import Ledger
from preftune.errors import BadRow, PreftuneError, nearest

Fields = dict[str, Any]

_PROMPT_LIKE = ("question", "instruction", "query", "input")


@dataclass(frozen=True)
class Layout:
    kind: type[Example]
    required: tuple[str, ...]
    build: Callable[[Row, Fields], Example]
    optional: tuple[str, ...] = ()


def columns_in(rows: list[Row]) -> list[str]:
    return list(dict.fromkeys(plain(column) for row in rows for column in row.values))


def read_examples(
    rows: list[Row], ledger: Ledger, kinds: tuple[type[Example], ...], columns: Columns
) -> list[Example]:
    """Read the rows in the first layout that gives one of the `kinds` and whose fields they have."""
    ledger.read += len(rows)
    for row in rows:
        if row.damage:
            with ledger.reading(row):
                raise row.damage
    ledger.require_rows()
    present = columns_in(rows)
    offered = columns.fields(present, rows[0].where)
    layout = _recognise(offered, kinds, rows[0].where, named=set(columns.names))
    names = [name for name in offered if name in (*layout.required, *layout.optional, "tools")]
    if columns.makes_prompt and "prompt" not in names:
        raise PreftuneError(
            f"{ledger.source} is read as {layout.required[0]}, which has no prompt to make.",
            "Give it prompt and completion columns, or pass --prefixes '{}'.",
        )
    copied = [name for name in names if name != "prompt" or not columns.prompt_template]
    used = [*map(columns.column_of, copied), *columns.prompt_columns]
    if unused := [column for column in present if column not in used]:
        say("note", f"columns of {ledger.source} that the model does not see: {', '.join(unused)}")

    packed = [
        name
        for name in names
        if holds_messages_as_text(column_value(row, columns.column_of(name)) for row in rows)
    ]
    examples = []
    for row in rows:
        if not row.damage:
            with ledger.reading(row):
                fields = {name: columns.value(row, name) for name in names}
                fields |= {name: unpack_messages(name, fields[name]) for name in packed}
                example = replace(layout.build(row, fields), tools=read_tools(fields.get("tools")))
                examples.append(columns.prefixed(example) if columns.prefixes else example)
    ledger.require_rows()
    misnamed = [column for column in unused if column in _PROMPT_LIKE or nearest(column, ["prompt"])]
    if (
        misnamed
        and "prompt" not in offered
        and "chosen" in layout.required
        and not any(e.prompt for e in examples)
    ):
        raise PreftuneError(
            f"{ledger.source} has no prompt column, but it has {quote(misnamed[0])}.",
            "Rename that column to prompt or name it in --columns, or remove it if the answers stand alone.",
        )
    return examples


def _recognise(columns: list[str], kinds: tuple[type[Example], ...], where: str, named: set[str]) -> Layout:
    """Layouts that use what was `named` in --columns come first."""
    layouts = [layout for layout in _LAYOUTS if layout.kind in kinds]
    layouts.sort(key=lambda layout: -len(named & set(layout.required) - {"prompt"}))
    for layout in layouts:
        if set(layout.required) <= set(columns):
            return layout
    closest = max(layouts, key=lambda layout: len(set(layout.required) & set(columns)))
    missing = [name for name in closest.required if name not in columns]
    guess = nearest(missing[0], set(columns) - set(closest.required))
    raise PreftuneError(
        f"{where}: no column named {' or '.join(missing)}. The columns are {quote(columns, 200)}.",
        (f"Rename {quote(guess)} to {missing[0]}. " if guess else "")
        + f"This command needs {'; or '.join(', '.join(layout.required) for layout in layouts)}. "
        "--columns says which column is which.",
    )


def _prompt_and_answers(fields: Fields, *names: str) -> tuple[Text, list[Text]]:
    """The result is all strings or all messages, and whole transcripts are parted."""
    prompt = read_text("prompt", fields.get("prompt", ""))
    answers = [read_text(name, fields[name]) for name in names]
    strings = [answer for answer in answers if isinstance(answer, str)]
    if len(strings) == len(answers) and (isinstance(prompt, str) or not prompt):
        if prompt and not all(_repeats(prompt, answer) for answer in strings):
            return prompt, answers
        prompt, strings = transcripts.split_shared(*strings)
        return prompt, list(strings)

    context = _as_turn(prompt, "user") if prompt else []
    replies = [_as_turn(answer, "assistant") for answer in answers]
    repeated = all(_repeats(context, reply) for reply in replies)
    if repeated:
        context = [turn for turn in context if turn["role"] == "system" and turn not in replies[0]]
    replies = [context + reply for reply in replies]
    for name, conversation in zip(names, replies, strict=True):
        if not conversation or conversation[-1]["role"] != "assistant":
            raise BadRow(f"{name} does not end in an assistant turn.", "Add the answer")
    shared = len(context) if len(names) == 1 and not repeated else _shared_turns(replies)
    return replies[0][:shared], [conversation[shared:] for conversation in replies]


def _repeats(prompt: Text, answer: Text) -> bool:
    """Whether the answer is a whole dialogue that already holds the prompt."""
    if isinstance(prompt, str) and isinstance(answer, str):
        return prompt.strip() in answer and bool(transcripts.find_turns(answer))
    turns = _as_turn(answer, "assistant")
    return (
        bool(turns)
        and turns[0]["role"] != "assistant"
        and _questions(_as_turn(prompt, "user")) <= _questions(turns)
    )


def _questions(turns: list[Message]) -> set[str]:
    return {content_of(turn).strip() for turn in turns if turn["role"] == "user"}


def _as_turn(text: Text, role: str) -> list[Message]:
    return [{"role": role, "content": text}] if isinstance(text, str) else text


def _shared_turns(conversations: list[list[Message]]) -> int:
    """How many turns the conversations begin with in common. Each keeps its last turn."""
    heads: Iterable[tuple[Message, ...]] = zip(*(turns[:-1] for turns in conversations), strict=False)
    shared = 0
    for turns in heads:
        if any(turn != turns[0] for turn in turns):
            break
        shared += 1
    return shared


def _pair(row: Row, fields: Fields) -> Pair:
    prompt, (chosen, rejected) = _prompt_and_answers(fields, "chosen", "rejected")
    return Pair(
        row=row, prompt=prompt, chosen=chosen, rejected=rejected, margin=read_margin(fields.get("margin"))
    )


def _labelled(row: Row, fields: Fields) -> Labelled:
    prompt, (completion,) = _prompt_and_answers(fields, "completion")
    return Labelled(row=row, prompt=prompt, completion=completion, good=read_label(fields["label"]))


def _completion(row: Row, fields: Fields) -> Demonstration:
    prompt, (completion,) = _prompt_and_answers(fields, "completion")
    return Demonstration(row=row, prompt=prompt, completion=completion)


def _conversation(row: Row, fields: Fields) -> Demonstration:
    prompt, (completion,) = _prompt_and_answers(fields, "messages")
    if isinstance(completion, str):
        raise BadRow("messages is text, not a list of messages.", "Name the column text")
    return Demonstration(row=row, prompt=prompt, completion=completion, scope="conversation")


def _document(row: Row, fields: Fields) -> Demonstration:
    text = read_text("text", fields["text"])
    if not isinstance(text, str):
        raise BadRow("text is a list.", "Name the column messages")
    return Demonstration(row=row, prompt="", completion=text, scope="document")


def _question(row: Row, prompt: Text) -> Example:
    if not isinstance(prompt, str) and prompt and prompt[-1]["role"] == "assistant":
        raise BadRow("the prompt ends in an assistant turn.", "End it in the turn that is to be answered")
    return Example(row=row, prompt=prompt or "")


def read_prompt(row: Row, fields: Fields) -> Example:
    return _question(row, read_text("prompt", fields["prompt"]))


def _prompt_of_pair(row: Row, fields: Fields) -> Example:
    return _question(row, _pair(row, fields).prompt)


def _prompt_of_conversation(row: Row, fields: Fields) -> Example:
    turns = read_text("messages", fields["messages"])
    if isinstance(turns, str):
        raise BadRow("messages is text, not a list of messages.", "Name the column prompt")
    return _question(row, turns[:-1] if turns and turns[-1]["role"] == "assistant" else turns)


def _opening(row: Row, fields: Fields) -> Opening:
    return Opening(row=row, prompt=_document(row, fields).completion)


_LAYOUTS = (
    Layout(Pair, ("chosen", "rejected"), _pair, optional=("prompt", "margin")),
    Layout(Labelled, ("prompt", "completion", "label"), _labelled),
    Layout(Demonstration, ("prompt", "completion"), _completion),
    Layout(Demonstration, ("messages",), _conversation),
    Layout(Demonstration, ("text",), _document),
    Layout(Example, ("prompt",), read_prompt),
    Layout(Example, ("chosen", "rejected"), _prompt_of_pair),
    Layout(Example, ("messages",), _prompt_of_conversation),
    Layout(Opening, ("text",), _opening),
)
