"""The examples of one split, in memory or in the cache."""

import hashlib
import json
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import asdict, dataclass, field, fields, replace
from itertools import zip_longest
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from preftune.config.reading import ReadOptions
from preftune.config.sampling import PromptOptions
from preftune.config.training import TrainOptions
from preftune.console import say
from preftune.data import cache
from preftune.data.cells import column_value
from preftune.data.clusters import KEYS, Keys, keys_in, keys_of
from preftune.data.examples import Example, Kinds, Row, prompt_hash
from preftune.data.files.sources import Part
from preftune.data.layouts.columns import Columns
from preftune.data.layouts.recognition import Wanted
from preftune.data.layouts.stream import Stream
from preftune.data.lazy import Lazy
from preftune.data.processors.prompts import fit_to_open
from preftune.data.row_log import RowLog
from preftune.data.splits.findings import Findings, in_short
from preftune.data.splits.stored import EXAMPLES, as_json, examples_in
from preftune.errors import PreftuneError


@dataclass
class Split:
    examples: Sequence[Example]
    row_log: RowLog
    columns: Columns
    forms: set[type]
    """`str` if any example is made of strings, and `list` if any is made of messages."""
    rows: Sequence[Row] = ()
    """Outside training, every row that was read, the dropped ones too."""
    overlap: dict[str, int] = field(default_factory=dict)
    """Of held-out data: how many of its `rows` are trained on, and of how many the `prompts`."""
    keys: Keys = field(default_factory=lambda: np.empty(0, KEYS))
    """In training, each example's."""
    groups: NDArray[np.uint64] = field(default_factory=lambda: np.empty(0, np.uint64))
    """Where rows are to be held out: a seeded hash of each example's prompt, or of its --split_by column."""
    clusters: int | None = None
    """Of rows that were held out of others: how many independent clusters they form."""

    def keep(self, places: Any) -> None:
        examples = self.examples
        self.examples = examples.take(places) if isinstance(examples, Lazy) else [examples[p] for p in places]
        if len(self.keys):
            self.keys = self.keys[places]
        if len(self.groups):
            self.groups = self.groups[places]

    def copy(self) -> Self:
        """With a row log of its own, since a run adds to it."""
        return replace(self, row_log=deepcopy(self.row_log))

    def limit(
        self, most: int | None, seed: int, *, spread: bool = False, reason: str = "over_max_eval_rows"
    ) -> None:
        """Keep a random sample, in order: a file's first rows are often all of one kind.

        It is of whole prompts or, with `spread`, of as many different ones as can be.
        """
        if most is not None and len(self.examples) > most:
            groups = defaultdict(list)
            for index, example in enumerate(self.examples):
                groups[prompt_hash(example) if example.prompt else index].append(index)
            draw = random.Random(seed)
            shuffled = [
                draw.sample(group, len(group)) for group in draw.sample([*groups.values()], len(groups))
            ]
            rounds = zip_longest(*shuffled) if spread else shuffled
            kept = set([index for part in rounds for index in part if index is not None][:most])
            for index, example in enumerate(self.examples):
                if index not in kept:
                    self.row_log.drop(example.row, reason)
            self.keep(sorted(kept))


def read_for_training(
    parts: list[Part], options: TrainOptions, kinds: Kinds, saved: Columns | None, *, grouped: bool
) -> Split:
    if isinstance(options, PromptOptions):  # rewards need whole rows, so these stay in memory
        stream, findings = Stream(parts, options, Wanted(kinds), saved), Findings()
        examples = fit_to_open(
            [*findings.watching(stream.examples(options.weight_by))], stream.row_log, options
        )
        _report(findings, stream.row_log)
        groups = np.array([_group(example, options) for example in examples if grouped], dtype=np.uint64)
        keys = keys_in(examples)
        return Split(examples, stream.row_log, stream.columns, findings.forms, keys=keys, groups=groups)

    key = _key(
        parts,
        options,
        [
            kinds,
            saved,
            options.weight_by,
            options.reads_columns,
            grouped and (options.seed, options.split_by),
        ],
    )
    if cached := cache.find(key) if key else None:
        for text, label in cached.metadata["ledger"]["remarks"].items():
            say(label, text)
    else:
        cached = _read_into_cache(key, Stream(parts, options, Wanted(kinds), saved), options, grouped=grouped)
    metadata, table = cached.metadata, cached.table
    forms: set[type] = {form for form in (str, list) if form.__name__ in metadata["forms"]}
    split = Split(examples_in(cached), RowLog(**metadata["ledger"]), Columns(**metadata["columns"]), forms)
    keys = np.frombuffer(table["keys"].combine_chunks().buffers()[1], KEYS, len(table))
    return replace(split, keys=keys, groups=table["group"].to_numpy()[: None if grouped else 0])


def _read_into_cache(
    key: str | None, stream: Stream, options: TrainOptions, *, grouped: bool
) -> cache.CachedTable:
    findings = Findings()

    def records() -> Iterator[dict[str, Any]]:
        for example in findings.watching(stream.examples(options.weight_by)):
            group = _group(example, options) if grouped else 0
            yield {
                "example": as_json(example, whole_row=options.reads_columns or stream.columns.makes_prompt),
                "group": group,
                "keys": keys_of(example),
            }
        _report(findings, stream.row_log)

    def metadata() -> dict[str, Any]:
        forms = [form.__name__ for form in findings.forms]
        return {"ledger": asdict(stream.row_log), "columns": asdict(stream.columns), "forms": forms}

    return cache.store(key, EXAMPLES, records(), metadata)


def _report(findings: Findings, row_log: RowLog) -> None:
    if summary := in_short(findings.metrics()):
        row_log.remark("check", f"{row_log.source}: {summary}")


def _key(parts: list[Part], options: TrainOptions, more: list[Any]) -> str | None:
    """None where only reading the rows would tell whether they are the same."""
    if not all(part.files and all(map(Path.is_file, part.files)) for part in parts):
        return None
    settings = [
        getattr(options, f.name) for f in fields(ReadOptions) if f.name not in ("data", "config", "quiet")
    ]
    try:
        contents = [(part.label, [(str(f), cache.digest_of(f)) for f in part.files]) for part in parts]
    except OSError:  # the reader will say so
        return None
    return cache.key_of(contents, settings, more)


def _group(example: Example, options: TrainOptions) -> int:
    key: object = example.prompt or sorted(map(str, example.completions))
    if options.split_by:
        key = column_value(example.row, options.split_by)
        if key is None:
            raise PreftuneError(
                f"{example.row.where}: {options.split_by} is missing.",
                "Give --split_by a column that every row has.",
            )
    digest = hashlib.sha256(json.dumps([options.seed, key], sort_keys=True, default=str).encode()).digest()
    return int.from_bytes(digest[:8])
