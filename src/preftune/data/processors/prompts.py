"""Prompts to generate from: the openings of texts, and the room that a completion needs."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from preftune.config.sampling import PromptOptions
from preftune.data.examples import Example, Opening
from preftune.data.lazy import taken
from preftune.data.row_log import RowLog
from preftune.data.spill import kept_like
from preftune.errors import BadRow, PreftuneError

if TYPE_CHECKING:
    from preftune.data.processors.base import Processor
    from preftune.data.trees import Item

_DEFAULT_BUDGET = 128


def fit_to_open(examples: Sequence[Example], row_log: RowLog, options: PromptOptions) -> Sequence[Example]:
    """The examples that prompts can be taken from."""
    if isinstance(examples[0], Opening) and not options.prompt_tokens:
        raise PreftuneError(
            f"{row_log.source} has texts, but no prompts.",
            """Take their first tokens, as in --prompt_tokens 2 7, or pass --columns '{"prompt": "text"}'.""",
        )
    if not options.prompt_tokens:
        return examples
    kept = []
    for place, example in enumerate(examples):
        with row_log.reading(example.row):
            if not isinstance(example.prompt, str):
                raise BadRow("a list of messages has no first tokens.", "Remove --prompt_tokens")
            if len(example.prompt) < options.min_text_length:
                row_log.drop(example.row, "short_text")
            else:
                kept.append(place)
    row_log.require_rows()
    return kept_like(examples, taken(examples, kept))


def completion_budgets(options: PromptOptions, processor: Processor) -> range:
    """The numbers of tokens that a row's completions may be allowed."""
    config = processor.config
    most = (
        options.max_new_tokens
        or options.max_completion_length
        or config.max_completion_length
        or min(_DEFAULT_BUDGET, config.max_length // 2)
    )
    require_room(most, processor)
    if (options.min_reply_budget or 0) > most:
        raise PreftuneError(
            f"--min_reply_budget is {options.min_reply_budget}, but completions may have only {most} tokens.",
            "Lower it, or raise --max_new_tokens.",
        )
    return range(options.min_reply_budget or most, most + 1)


def require_room(budget: int, processor: Processor) -> None:
    if budget > processor.longest_completion:
        raise PreftuneError(
            f"completions may have {budget:,} tokens, but --max_length {processor.config.max_length} "
            f"leaves room for {processor.longest_completion:,}.",
            "Lower --max_new_tokens, or raise --max_length.",
        )


def encode_prompts(
    examples: Sequence[Example],
    row_log: RowLog,
    processor: Processor,
    options: PromptOptions,
    seed: int,
    pose: Callable[[Example], Example],
) -> Sequence[Item]:
    """`pose` adds whatever the policy gets with each prompt."""

    def prompts(sizes: list[int] | None) -> Iterator[Example]:
        draw = random.Random(seed)
        for example in examples:
            with row_log.reading(example.row):
                yield (
                    _opening(example, draw.randint(sizes[0], sizes[-1]), processor)
                    if sizes
                    else pose(example)
                )

    items = processor.stream(
        prompts(options.prompt_tokens),
        row_log,
        drop_overlong=options.overlong == "drop",
        completion_budget=completion_budgets(options, processor)[-1],
    )
    return kept_like(examples, items)


def _opening(example: Example, tokens: int, processor: Processor) -> Example:
    assert isinstance(example.prompt, str)
    ends = processor.vocabulary.encode(example.prompt[: max(50_000, 32 * tokens)]).ends
    return replace(example, prompt=example.prompt[: ends[:tokens].max(initial=0)])
