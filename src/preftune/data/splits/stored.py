"""Examples and their tokens as rows of Arrow tables."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, fields
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import pyarrow

from preftune.data import cache
from preftune.data.cache import CachedTable
from preftune.data.cells import native
from preftune.data.clusters import KEYS
from preftune.data.examples import KIND_NAMES, Example, Row
from preftune.data.lazy import Lazy
from preftune.data.processors.base import Processor
from preftune.data.row_log import RowLog
from preftune.data.trees import Item, Tokens, Tree
from preftune.progress import progress
from preftune.version import version_of

EXAMPLES = pyarrow.schema(
    {
        "example": pyarrow.large_string(),
        "group": pyarrow.uint64(),
        "keys": pyarrow.binary(KEYS.itemsize),
    }
)
_TOKENS = pyarrow.schema(
    {
        "example": pyarrow.int64(),
        "ids": pyarrow.large_list(pyarrow.int32()),
        "scored": pyarrow.large_list(pyarrow.uint8()),
        "trees": pyarrow.list_(pyarrow.list_(pyarrow.int32())),  # the lengths of each prefix and its branches
    }
)
_KINDS = {kind.__name__: kind for kind in KIND_NAMES}
_LONGEST_VALUE = 64

Select = Callable[[Example, RowLog], Example | None]


def as_json(example: Example, *, whole_row: bool) -> str:
    """Without `whole_row` only its short values are kept, since tokens may depend on a language."""
    values = ((str(name), native(value)) for name, value in example.row.values.items())
    kept = {
        name: value
        for name, value in values
        if whole_row
        or isinstance(value, int | float)
        or (isinstance(value, str) and len(value) <= _LONGEST_VALUE)
    }
    own = {field.name: getattr(example, field.name) for field in fields(example) if field.name != "row"}
    return json.dumps([type(example).__name__, example.row.where, kept, own], default=_jsonable)


def _jsonable(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def examples_in(cached: CachedTable) -> Lazy[Example]:
    column = cached.table["example"]

    def make(index: int) -> Example:
        cached.count_a_read()
        kind, where, values, own = json.loads(column[index].as_py())
        return _KINDS[kind](row=Row(values, where), **own)

    return Lazy(make, np.arange(len(column)), cached.checksum)


def tokenised(
    examples: Lazy[Example],
    row_log: RowLog,
    processor: Processor,
    select: Select,
    select_key: object,
    **settings: bool,
) -> Lazy[Item]:
    """`select_key` is what `select` depends on, if known. The row log is filled from the cache too."""
    key = cache.key_of(examples.digest, select_key, settings, row_log.skip_bad_rows, *_identity(processor))
    if cached := cache.find(key) if select_key else None:
        row_log.remark("tokens", "read from the cache")
        for text, label in cached.metadata["remarks"].items():
            row_log.remark(label, text)
    else:
        own = RowLog(row_log.source, row_log.skip_bad_rows, read=len(examples))
        records = _records(examples, own, processor, select, settings)
        cached = cache.store(key if select_key else None, _TOKENS, records, lambda: asdict(own))
    row_log.absorb(RowLog(**cached.metadata))
    places, ids, scored, trees = cached.table.columns

    def make(index: int) -> Item:
        cached.count_a_read()
        example = select(examples[places[index].as_py()], RowLog(""))
        assert example
        tokens = Tokens(ids[index].values.to_numpy().copy(), scored[index].values.to_numpy().astype(np.bool_))
        return Item(example, *_trees(tokens, trees[index].as_py()))

    return Lazy(make, np.arange(len(places)), cached.checksum)


def _records(
    examples: Sequence[Example],
    row_log: RowLog,
    processor: Processor,
    select: Select,
    settings: dict[str, Any],
) -> Iterator[dict[str, Any]]:
    place = 0

    def selected() -> Iterator[Example]:
        nonlocal place
        with progress("tokenising", len(examples)) as advance:
            for place, example in enumerate(examples):  # noqa: B007
                if chosen := select(example, row_log):
                    yield chosen
                advance(1, "")

    for item in processor.stream(selected(), row_log, **settings):
        parts = [[Tokens.of(tree.prefix, scored=False), *tree.branches] for tree in item.trees]
        flat = [tokens for tree in parts for tokens in tree]
        yield {
            "example": place,
            "ids": np.concatenate([tokens.ids for tokens in flat]),
            "scored": np.concatenate([tokens.scored for tokens in flat]).view(np.uint8),
            "trees": [[*map(len, tree)] for tree in parts],
        }


def _trees(tokens: Tokens, shapes: list[list[int]]) -> Iterator[Tree]:
    for lengths in shapes:
        prefix, *branches = (tokens[start:stop] for start, stop in pairwise(accumulate(lengths, initial=0)))
        yield Tree(prefix.ids, tuple(branches))
        tokens = tokens[sum(lengths) :]


def _identity(processor: Processor) -> list[Any]:
    """All that a processor's tokens depend on."""
    vocabulary = processor.vocabulary
    tokenizer = vocabulary.tokenizer
    if hasattr(tokenizer, "backend_tokenizer"):
        spelling = tokenizer.backend_tokenizer.to_str()
    else:
        spelling = [tokenizer.sp_model.serialized_model_proto(), sorted(tokenizer.get_vocab().items())]
    special = [tokenizer.chat_template, tokenizer.special_tokens_map, vocabulary.opening, vocabulary.closing]
    libraries = [version_of(name) for name in ("transformers", "tokenizers")]
    return [
        processor.manner,
        processor.config,
        vocabulary.end_ids,
        vocabulary.size,
        spelling,
        special,
        libraries,
    ]
