"""The shapes that feedback comes in, and the example that a row of each stands for."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from preftune.console import count
from preftune.data.cells import is_blank
from preftune.data.examples import (
    Demonstration,
    Example,
    Labelled,
    Opening,
    Pair,
    Rated,
    Row,
    Text,
    Unranked,
    is_trained_on,
)
from preftune.data.fields import read_label, read_list, read_margin, read_score
from preftune.data.layouts.parting import asked, parted
from preftune.data.layouts.published import Fields
from preftune.data.messages import read_text
from preftune.errors import BadRow, LeftOut

_CONTEXT = ("prompt", "input", "system", "history", "tools")
_UNRANKED = ("chosen", "rejected", "completion", "messages")


@dataclass(frozen=True)
class Layout:
    name: str
    kind: type[Example]
    required: tuple[str, ...]
    build: Callable[[Row, Fields], Example]
    optional: tuple[str, ...] = _CONTEXT

    @property
    def one_completion_a_row(self) -> bool:
        return self.kind is Rated and bool({"completion", "messages"} & set(self.required))


def _pair(row: Row, fields: Fields) -> Pair:
    prompt, (chosen, rejected) = parted(
        asked(fields), {name: fields[name] for name in ("chosen", "rejected")}
    )
    margin = read_margin(fields.get("margin"))
    return Pair(row=row, prompt=prompt, chosen=chosen, rejected=rejected, margin=margin)


def _rated(row: Row, fields: Fields, name: str, marks: list[Any], sign: int = 1) -> Rated:
    """A place with neither a completion nor a mark is a spare column."""
    completions = read_list("answers", fields["answers"])
    if len(marks) != len(completions):
        raise BadRow(
            f"there are {count(len(completions), 'completion')}, but {len(marks)} in {name}.", "Give each one"
        )
    used = [
        place
        for place, pair in enumerate(zip(completions, marks, strict=True))
        if not all(map(is_blank, pair))
    ]
    if not used:
        raise BadRow("there is no completion.", "Give the row two or more")
    prompt, candidates = parted(
        asked(fields), {f"completion {place + 1}": completions[place] for place in used}
    )
    if all(map(is_blank, marks)):
        raise LeftOut("unrated")
    scores = tuple(sign * read_score(name, marks[place]) for place in used)
    return Rated(row=row, prompt=prompt, candidates=tuple(candidates), scores=scores)


def _scored(row: Row, fields: Fields) -> Rated:
    rated = _rated(row, fields, "scores", read_list("scores", fields["scores"]))
    outvoted = not is_blank(fields.get("ties")) and read_score("ties", fields["ties"]) > max(rated.scores)
    return replace(rated, scores=(0.0,) * len(rated.scores)) if outvoted else rated


def _with_ranks(row: Row, fields: Fields) -> Rated:
    return _rated(row, fields, "ranks", read_list("ranks", fields["ranks"]), sign=-1)


def _of_lists(row: Row, fields: Fields) -> Rated:
    good, bad = (read_list(name, fields[name]) for name in ("good", "bad"))
    return _rated(row, fields | {"answers": good + bad}, "scores", [1] * len(good) + [0] * len(bad))


def _ranked(row: Row, fields: Fields) -> Rated:
    completions = read_list("answers", fields["ranked"])
    return _rated(row, fields | {"answers": completions}, "ranks", list(range(len(completions))), sign=-1)


def _unranked(row: Row, fields: Fields) -> Unranked:
    """`generate` gives a row that it left out no completion."""
    if "answers" in fields:
        listed = enumerate(read_list("answers", fields["answers"]), 1)
        given = {f"completion {number}": own for number, own in listed if own is not None}
    else:
        given = {name: own for name in _UNRANKED if (own := fields.get(name)) is not None}
    if not given:
        raise LeftOut("empty")
    prompt, candidates = parted(asked(fields), given)
    return Unranked(row=row, prompt=prompt, candidates=tuple(candidates))


def _one_completion(fields: Fields) -> tuple[Text, Text]:
    name = "completion" if "completion" in fields else "messages"
    if name == "messages" and isinstance(fields[name], str):
        raise BadRow("messages is text, not a list of messages.", "Name the column text")
    prompt, (completion,) = parted(asked(fields), {name: fields[name]})
    return prompt, completion


def _labelled(row: Row, fields: Fields) -> Labelled:
    prompt, completion = _one_completion(fields)
    return Labelled(row=row, prompt=prompt, completion=completion, good=read_label(fields["label"]))


def _one_scored(row: Row, fields: Fields) -> Rated:
    prompt, completion = _one_completion(fields)
    score = read_score("score", fields["score"]) if "score" in fields else -read_score("rank", fields["rank"])
    return Rated(row=row, prompt=prompt, candidates=(completion,), scores=(score,))


def _demonstration(row: Row, fields: Fields) -> Demonstration:
    prompt, completion = _one_completion(fields)
    whole = "messages" in fields
    if not isinstance(prompt, str) and not isinstance(completion, str) and not is_trained_on(completion[-1]):
        turns = [*prompt, *completion]
        places = [
            place
            for place, turn in enumerate(turns)
            if is_trained_on(turn) and (whole or place >= len(prompt))
        ]
        if not places:
            raise LeftOut("zero_weight")
        prompt, completion = (
            turns[: min(len(prompt), places[-1])],
            turns[min(len(prompt), places[-1]) : places[-1] + 1],
        )
    return Demonstration(
        row=row, prompt=prompt, completion=completion, scope="conversation" if whole else "completion"
    )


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
    return _question(row, asked(fields))


def _prompt_of_pair(row: Row, fields: Fields) -> Example:
    return _question(row, _pair(row, fields).prompt)


def _prompt_of_completions(row: Row, fields: Fields) -> Example:
    return _question(row, _ranked(row, fields | {"ranked": fields["answers"]}).prompt)


def _prompt_of_conversation(row: Row, fields: Fields) -> Example:
    turns = asked(fields | {"prompt": fields["messages"]})
    if isinstance(fields["messages"], str) or isinstance(turns, str):
        raise BadRow("messages is text, not a list of messages.", "Name the column prompt")
    return _question(row, turns[:-1] if turns and turns[-1]["role"] == "assistant" else turns)


def _opening(row: Row, fields: Fields) -> Opening:
    return Opening(row=row, prompt=_document(row, fields).completion)


_OF_MESSAGES = ("system", "tools")
LAYOUTS = (
    Layout("lists of chosen and rejected", Rated, ("good", "bad"), _of_lists),
    Layout("pairs", Pair, ("chosen", "rejected"), _pair, (*_CONTEXT, "margin")),
    Layout("answers and a winner", Rated, ("answers", "winner"), _scored, (*_CONTEXT, "models", "turn")),
    Layout("answers with scores", Rated, ("answers", "scores"), _scored, (*_CONTEXT, "ties")),
    Layout("answers with ranks", Rated, ("answers", "ranks"), _with_ranks),
    Layout("answers and their order", Rated, ("answers", "order"), _with_ranks),
    Layout("a ranked list", Rated, ("ranked",), _ranked),
    Layout("labelled answers", Labelled, ("prompt", "completion", "label"), _labelled),
    Layout("labelled conversations", Labelled, ("messages", "label"), _labelled, _OF_MESSAGES),
    Layout("scored answers", Rated, ("prompt", "completion", "score"), _one_scored),
    Layout("ranked answers", Rated, ("prompt", "completion", "rank"), _one_scored),
    Layout("scored conversations", Rated, ("messages", "score"), _one_scored, _OF_MESSAGES),
    Layout("prompts with answers", Demonstration, ("prompt", "completion"), _demonstration),
    Layout("conversations", Demonstration, ("messages",), _demonstration, _OF_MESSAGES),
    Layout("texts", Demonstration, ("text",), _document, ()),
    Layout("prompts", Example, ("prompt",), read_prompt),
    Layout("the prompts of pairs", Example, ("chosen", "rejected"), _prompt_of_pair),
    Layout("the prompts of conversations", Example, ("messages",), _prompt_of_conversation, _OF_MESSAGES),
    Layout("the prompts of compared dialogues", Example, ("answers",), _prompt_of_completions, _OF_MESSAGES),
    Layout("texts", Opening, ("text",), _opening, ()),
    Layout("answers to compare", Unranked, ("answers",), _unranked),
    Layout("pairs", Unranked, ("chosen", "rejected"), _unranked),
    Layout("prompts with answers", Unranked, ("prompt", "completion"), _unranked),
    Layout("conversations", Unranked, ("messages",), _unranked, _OF_MESSAGES),
)
"""The first that fits is taken. Before a row is built, a winner becomes scores, and an order ranks."""
