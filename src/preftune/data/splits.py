"""Decide which examples are trained on and which are held out."""

import hashlib
import json
import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

import numpy as np

from preftune.console import count, say
from preftune.data import shelf
from preftune.data.cells import column_value
from preftune.data.columns import Columns
from preftune.data.examples import Example, Kinds, Row
from preftune.data.findings import Findings, in_short, shared_prompts
from preftune.data.ledger import Ledger
from preftune.data.prompts import fit_to_open
from preftune.data.recognition import Wanted
from preftune.data.shelf import Lazy
from preftune.data.sources import Part, Source, open_sources
from preftune.data.stored import EXAMPLES, as_json, examples_in
from preftune.data.stream import Stream
from preftune.errors import PreftuneError
from preftune.options.inference import SplitChoice
from preftune.options.reading import ReadOptions
from preftune.options.sampling import PromptOptions
from preftune.options.training import TrainOptions

_DEFAULT_FRACTION = 0.05
_FEWEST_ROWS_TO_SPLIT = 200


@dataclass
class Split:
    examples: Sequence[Example]
    ledger: Ledger
    columns: Columns
    forms: set[type]
    """`str` if any example is made of strings, and `list` if any is made of messages."""
    rows: list[Row] = field(default_factory=list)
    """Outside training, every row that was read, the dropped ones too."""

    def take(self, places: Any) -> Sequence[Example]:
        if isinstance(self.examples, Lazy):
            return self.examples.take(places)
        return [self.examples[place] for place in places]

    def limit(self, most: int | None, seed: int) -> None:
        """Keep a random sample of whole prompts, in order: a file's first rows are often all of one kind."""
        if most is not None and len(self.examples) > most:
            groups = defaultdict(list)
            for index, example in enumerate(self.examples):
                groups[str(example.prompt) if example.prompt else index].append(index)
            draw = random.Random(seed)
            shuffled = [
                draw.sample(group, len(group)) for group in draw.sample([*groups.values()], len(groups))
            ]
            kept = set([index for group in shuffled for index in group][:most])
            for index, example in enumerate(self.examples):
                if index not in kept:
                    self.ledger.drop(example.row, "over_max_eval_rows")
            self.examples = self.take(sorted(kept))


def sources_of(options: ReadOptions) -> list[Source]:
    return open_sources(options.data, options.dataset_config, options.dataset_revision)


def inference_split(
    options: SplitChoice, kinds: Kinds, saved: Columns | None = None, *, row_by_row: bool = False
) -> Split:
    """In memory. With `row_by_row`, each example is one whole row."""
    parts = _parts(sources_of(options), options.split, "--split", held_out=True)
    stream, rows = Stream(parts, options, Wanted(kinds, row_by_row=row_by_row), saved), list[Row]()
    examples = list(stream.examples(rows=rows))
    if row_by_row and stream.ledger.added:
        raise PreftuneError(
            f"a row of {stream.ledger.source} has several pairs or labelled answers.",
            "Write them one a row with `preftune convert` first.",
        )
    if isinstance(options, PromptOptions):
        examples = fit_to_open(examples, stream.ledger, options)
    return Split(examples, stream.ledger, stream.columns, {type(e.prompt) for e in examples}, rows)


def training_splits(
    options: TrainOptions, kinds: Kinds, saved: Columns | None = None
) -> tuple[Split, Split | None]:
    """`saved` is how the model's earlier run read its data."""
    sources, name = sources_of(options), options.dataset_test_split
    parts = _parts(sources, options.dataset_train_split, "--dataset_train_split", held_out=False)
    if options.source_weights and len(options.source_weights) != len(parts):
        raise PreftuneError(
            f"--source_weights has {count(len(options.source_weights), 'number')} for "
            f"{count(len(parts), 'source')}.",
            "Give one for each.",
        )
    if options.eval_data is not None:
        others = _parts(open_sources(options.eval_data), name, "--dataset_test_split", held_out=True)
    elif name:
        others = _parts([s for s in sources if name in s.splits] or sources, name, "--dataset_test_split")
        if any(other in parts for other in others):
            say("warning", f"the split {name} is both trained and evaluated on")
    else:
        own = options.eval_fraction is None and not options.split_by
        others = [s.splits[s.validation_split] for s in sources if own and s.validation_split]
        others = [other for other in others if other not in parts]
        unused = [split for s in sources for split, part in s.splits.items() if part not in parts]
        if unused and not others:
            say("note", f"not used unless named in --dataset_test_split: {', '.join(dict.fromkeys(unused))}")

    train = _Read(parts, options, kinds, saved, grouped=not others and options.eval_fraction != 0)
    if not others:
        return train.split, _hold_out(train.split, train.groups, options)
    held_out = _Read(others, replace(options, weight_by=None, weights=None), kinds, saved, grouped=False)
    if shared := int(shared_prompts(held_out.prompts, train.prompts).sum()):
        say(
            "warning",
            f"{count(shared, 'held-out row')} with a prompt that is trained on; see `preftune check`",
        )
    return train.split, held_out.split


def _parts(sources: list[Source], name: str | None, flag: str, *, held_out: bool = False) -> list[Part]:
    """Among several sources, one without splits is taken whole, whatever split is named."""

    def choice(source: Source) -> str | None:
        if name and (len(sources) == 1 or not source.only_split):
            return name
        if held_out or name:
            return source.only_split or source.validation_split
        return source.train_split

    return [source.part(choice(source), flag) for source in sources]


class _Read:
    """A split of a run. It lies on disk, unless it is prompts, whose rewards need whole rows."""

    def __init__(
        self, parts: list[Part], options: TrainOptions, kinds: Kinds, saved: Columns | None, *, grouped: bool
    ) -> None:
        key = _key(
            parts, options, [kinds, saved, options.weight_by, grouped and (options.seed, options.split_by)]
        )
        shelved = shelf.find(key) if key else None
        examples: Sequence[Example]
        if shelved:
            ledger = Ledger(**shelved.account["ledger"] | {"remarks": {}})
            for text, label in shelved.account["ledger"]["remarks"].items():
                ledger.remark(label, text)
        else:
            stream, findings = Stream(parts, options, Wanted(kinds), saved), Findings()
            ledger, read = stream.ledger, findings.watching(stream.examples(options.weight_by))
            if isinstance(options, PromptOptions):
                examples = fit_to_open(list(read), ledger, options)
                self.split = Split(examples, ledger, stream.columns, findings.forms)
                self.groups = np.array([_group(e, options) for e in examples if grouped], dtype=np.uint64)
                self.prompts = findings.prompts
                return

            def account() -> dict[str, Any]:
                if summary := in_short(findings.figures()):
                    ledger.remark("check", f"{ledger.source}: {summary}")
                return {
                    "ledger": asdict(ledger),
                    "columns": asdict(stream.columns),
                    "forms": [*map(repr, findings.forms)],
                }

            records = (
                {
                    "example": as_json(e),
                    "group": _group(e, options) if grouped else 0,
                    "prompt": findings.latest_prompt,
                }
                for e in read
            )
            shelved = shelf.store(key, EXAMPLES, records, account)
        forms: set[type] = {form for form in (str, list) if repr(form) in shelved.account["forms"]}
        self.split = Split(examples_in(shelved), ledger, Columns(**shelved.account["columns"]), forms)
        self.groups, self.prompts = (shelved.table[name].to_numpy() for name in ("group", "prompt"))


def _key(parts: list[Part], options: TrainOptions, more: list[Any]) -> str | None:
    """None where only reading the rows would tell whether they are the same."""
    if isinstance(options, PromptOptions) or not all(
        p.files and all(f.is_file() for f in p.files) for p in parts
    ):
        return None
    settings = [getattr(options, f.name) for f in fields(ReadOptions) if f.name not in ("data", "config")]
    try:
        contents = [(part.label, [(str(f), shelf.digest_of(f)) for f in part.files]) for part in parts]
    except OSError:  # the reader will say so
        return None
    return shelf.key_of(contents, settings, more)


def _hold_out(train: Split, groups: Any, options: TrainOptions) -> Split | None:
    """Move whole groups, picked by a hash, so that the choice does not depend on the order of rows."""
    fraction = options.eval_fraction
    if fraction is None:
        fraction = (
            _DEFAULT_FRACTION if options.split_by or len(train.examples) >= _FEWEST_ROWS_TO_SPLIT else 0
        )
    if not fraction:
        return None
    distinct = np.unique(groups)
    if len(distinct) == 1:
        say("warning", "all rows are in one group, so none is held out; see --split_by and --eval_data")
        return None
    is_held = groups < distinct[min(max(1, round(fraction * len(distinct))), len(distinct) - 1)]
    held, train.examples = (train.take(np.flatnonzero(side)) for side in (is_held, ~is_held))
    train.ledger.held_out = len(held)
    ledger = Ledger(f"held out of {train.ledger.source}", options.skip_bad_rows, read=len(held))
    return Split(held, ledger, train.columns, train.forms)


def _group(example: Example, options: TrainOptions) -> int:
    key: object = example.prompt or sorted(map(str, example.answers))
    if options.split_by:
        key = column_value(example.row, options.split_by)
        if key is None:
            raise PreftuneError(
                f"{example.row.where}: {options.split_by} is missing.",
                "Give --split_by a column that every row has.",
            )
    digest = hashlib.sha256(json.dumps([options.seed, key], sort_keys=True, default=str).encode()).digest()
    return int.from_bytes(digest[:8])
