"""Decide which examples are trained on and which are held out."""

import hashlib
import json
import random
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from preftune.console import say
from preftune.data.columns import Columns, column_value
from preftune.data.examples import Example, Row
from preftune.data.layouts import columns_in, read_examples
from preftune.data.ledger import Ledger
from preftune.data.prompts import fit_to_open
from preftune.data.sources import Source, open_source
from preftune.errors import PreftuneError
from preftune.options.common import CommonOptions
from preftune.options.inference import SplitChoice
from preftune.options.sampling import PromptOptions
from preftune.options.training import TrainOptions

_DEFAULT_FRACTION = 0.05
_FEWEST_ROWS_TO_SPLIT = 200

Kinds = tuple[type[Example], ...]


@dataclass
class Split:
    examples: list[Example]
    ledger: Ledger
    rows: list[Row] = field(default_factory=list)
    """Every row that was read, the dropped ones too."""
    columns: Columns = field(default_factory=Columns)

    @property
    def forms(self) -> set[type]:
        """`str` if any example is made of strings, and `list` if any is made of messages."""
        return {type(example.prompt) for example in self.examples}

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
            self.examples = [self.examples[index] for index in sorted(kept)]


def training_splits(
    options: TrainOptions, kinds: Kinds, saved: Columns | None = None
) -> tuple[Split, Split | None]:
    """`saved` is how the model's earlier run read its data."""
    source = open_source(options.data, options.dataset_config)
    train_name = options.dataset_train_split or source.train_split
    train = _read(source, train_name, "--dataset_train_split", options, kinds, saved)

    name = options.dataset_test_split
    if options.eval_data is not None:
        source = open_source(options.eval_data)
        name = name or source.only_split or source.validation_split
    elif name is None:
        if (
            options.eval_fraction is not None
            or options.split_by
            or source.validation_split in (None, train_name)
        ):
            if unused := [split for split in source.splits if split != train_name]:
                say("note", f"not used unless named in --dataset_test_split: {', '.join(unused)}")
            return train, _hold_out(train, options)
        name = source.validation_split
    elif name == train_name:
        say("warning", f"the split {name} is both trained and evaluated on")
    return train, _read(source, name, "--dataset_test_split", options, kinds, saved)


def inference_split(options: SplitChoice, kinds: Kinds, saved: Columns | None = None) -> Split:
    source = open_source(options.data, options.dataset_config)
    name = options.split or source.only_split or source.validation_split
    return _read(source, name, "--split", options, kinds, saved)


def _read(
    source: Source, name: str | None, flag: str, options: CommonOptions, kinds: Kinds, saved: Columns | None
) -> Split:
    label, rows = source.read(name, flag)
    ledger = Ledger(label, options.skip_bad_rows)
    present = columns_in(rows)
    columns = Columns.of(options, saved, present)
    if columns.exceeds(options):
        say("note", f"reading {label} as the model was trained: {columns}")
    examples = read_examples(rows, ledger, kinds, columns)
    if isinstance(options, PromptOptions):
        examples = fit_to_open(examples, ledger, options)
    return Split(examples, ledger, rows, columns)


def _hold_out(train: Split, options: TrainOptions) -> Split | None:
    """Move whole groups, picked by a hash, so that the choice does not depend on the order of rows."""
    fraction = options.eval_fraction
    if fraction is None:
        fraction = (
            _DEFAULT_FRACTION if options.split_by or len(train.examples) >= _FEWEST_ROWS_TO_SPLIT else 0
        )
    if not fraction:
        return None
    groups = [_group(example, options) for example in train.examples]
    sizes = Counter(groups)
    if len(sizes) == 1:
        say("warning", "all rows are in one group, so none is held out; see --split_by and --eval_data")
        return None
    wanted = min(max(1, round(fraction * len(sizes))), len(sizes) - 1)
    held_groups = set(sorted(sizes)[:wanted])
    grouped = list(zip(train.examples, groups, strict=True))
    held = [example for example, group in grouped if group in held_groups]
    train.examples = [example for example, group in grouped if group not in held_groups]
    train.ledger.held_out = len(held)
    return Split(held, Ledger(f"held out of {train.ledger.source}", options.skip_bad_rows, read=len(held)))


def _group(example: Example, options: TrainOptions) -> bytes:
    key: object = example.prompt or sorted(map(str, example.answers))
    if options.split_by:
        key = column_value(example.row, options.split_by)
        if key is None:
            raise PreftuneError(
                f"{example.row.where}: {options.split_by} is missing.",
                "Give --split_by a column that every row has.",
            )
    return hashlib.sha256(json.dumps([options.seed, key], sort_keys=True, default=str).encode()).digest()
