"""Decide which examples are trained on and which are held out."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from preftune.config.inference import SplitChoice
from preftune.config.reading import ReadOptions
from preftune.config.sampling import PromptOptions
from preftune.config.training import TrainOptions
from preftune.console import count, say
from preftune.data.clusters import clusters_of, is_an_instruction
from preftune.data.examples import Example, Kinds, Row
from preftune.data.files.sources import Part, Source, by_split_column, open_sources
from preftune.data.files.text import Dialect
from preftune.data.layouts.columns import Columns
from preftune.data.layouts.names import is_column
from preftune.data.layouts.recognition import Wanted
from preftune.data.layouts.stream import Stream
from preftune.data.processors.prompts import fit_to_open
from preftune.data.row_log import RowLog
from preftune.data.spill import Spill, spilled
from preftune.data.splits.overlap import hashes_of, overlap_of
from preftune.data.splits.split import Split, read_for_training
from preftune.errors import PreftuneError

_DEFAULT_FRACTION = 0.05
_FEWEST_ROWS_TO_SPLIT = 200
_DOMINANT = 10
"""Times the mean size of a cluster."""


def sources_of(options: ReadOptions, *, by_column: bool) -> list[Source]:
    """With `by_column`, --split_column makes splits. Commands that hand every row back go without."""
    sources = open_sources(options.data, options.dataset_config, options.dataset_revision, options.data_dir)
    dialect = Dialect(options.encoding, options.sheet, options.csv_quoting, is_column, lambda *_: None)
    column = options.split_column
    by_column = by_column and column != "none"
    return [(by_column and by_split_column(source, column, dialect)) or source for source in sources]


def inference_parts(options: SplitChoice) -> list[Part]:
    return _parts(sources_of(options, by_column=bool(options.split)), options.split, "--split", held_out=True)


def inference_split(
    options: SplitChoice,
    kinds: Kinds,
    saved: Columns | None = None,
    *,
    row_by_row: bool = False,
    richest: bool = False,
) -> Split:
    """The rows of files are kept on disk. With `row_by_row`, each example is one whole row."""
    parts = inference_parts(options)
    stream = Stream(parts, options, Wanted(kinds, richest, row_by_row), saved)
    examples: Sequence[Example]
    rows: Sequence[Row]
    if all(part.files for part in parts):
        spill = Spill()
        examples, rows = spilled(stream.examples(keep=spill.append)), spill.values()
    else:
        rows = []
        examples = list(stream.examples(keep=rows.append))
    if row_by_row and stream.row_log.added:
        raise PreftuneError(
            f"a row of {stream.row_log.source} has several pairs or labelled completions.",
            "Write them one a row with `preftune convert` first.",
        )
    if isinstance(options, PromptOptions):
        examples = fit_to_open(examples, stream.row_log, options)
    return Split(examples, stream.row_log, stream.columns, {type(e.prompt) for e in examples}, rows)


def training_splits(
    options: TrainOptions, kinds: Kinds, saved: Columns | None = None
) -> tuple[Split, Split | None]:
    """`saved` is how the model's earlier run read its data."""
    sources, name = (
        sources_of(options, by_column=options.split_by != options.split_column),
        options.dataset_test_split,
    )
    parts = _parts(sources, options.dataset_train_split, "--dataset_train_split", held_out=False)
    if options.source_weights and len(options.source_weights) != len(parts):
        raise PreftuneError(
            f"--source_weights has {count(len(options.source_weights), 'number')} for "
            f"{count(len(parts), 'source')}.",
            "Give one for each.",
        )
    if options.eval_data is not None:
        given = open_sources(options.eval_data)
        if name and not any(source.has_splits for source in given):
            say("note", f"--eval_data has no splits, so all of it is held out, in place of the split {name}")
            name = None
        others = _parts(given, name, "--dataset_test_split", held_out=True)
    elif name:
        others = _parts([s for s in sources if name in s.choices] or sources, name, "--dataset_test_split")
        if any(other in parts for other in others):
            say("warning", f"the split {name} is both trained and evaluated on")
    else:
        own = options.eval_fraction is None and not options.split_by
        others = [s.splits[s.validation_split] for s in sources if own and s.validation_split]
        others = [other for other in others if other not in parts]
        used = {file for part in (*parts, *others) for file in part.files}
        unused = [
            split
            for s in sources
            for split, part in s.splits.items()
            if part not in (*parts, *others) and not (s.if_named and used.issuperset(part.files))
        ]
        if unused:
            say("note", f"not used unless named in --dataset_test_split: {', '.join(dict.fromkeys(unused))}")

    train = read_for_training(parts, options, kinds, saved, grouped=not others and options.eval_fraction != 0)
    if others:
        unweighted = replace(options, weight_by=None, weights=None)
        held_out: Split | None = read_for_training(others, unweighted, kinds, saved, grouped=False)
    else:
        by_default = _DEFAULT_FRACTION * (
            bool(options.split_by) or len(train.examples) >= _FEWEST_ROWS_TO_SPLIT
        )
        fraction = by_default if options.eval_fraction is None else options.eval_fraction
        held_out = hold_out(train, fraction, options) if fraction else None
    train.limit(options.max_train_rows, options.seed, reason="over_max_train_rows")
    if held_out:
        held_out.limit(options.max_eval_rows, options.seed)
        if others or options.split_by or not options.split_clusters:
            held_out.overlap = overlap = overlap_of(held_out.keys, hashes_of(train.keys))
            if shared := max(overlap.values()):
                what = (
                    "also"
                    if overlap["rows"] == shared and is_an_instruction(train.keys)
                    else "with a prompt that is"
                )
                say("warning", f"{count(shared, 'held-out row')} {what} trained on; see `preftune check`")
    return train, held_out


def _parts(sources: list[Source], name: str | None, flag: str, *, held_out: bool = False) -> list[Part]:
    """Among several sources, one without splits is taken whole, whatever split is named."""

    def choice(source: Source) -> str | None:
        if name and (len(sources) == 1 or not source.only_split):
            return name
        if held_out or name:
            return source.only_split or source.validation_split
        return source.train_split

    return [source.part(choice(source), flag) for source in sources]


def hold_out(train: Split, fraction: float, options: TrainOptions) -> Split | None:
    """Move whole clusters, picked by a hash, so that the choice does not depend on the order of rows."""
    clustered = options.split_clusters and not options.split_by
    groups = _by_cluster(train, options.seed) if clustered or not len(train.groups) else train.groups
    distinct, sizes = np.unique(groups, return_counts=True)
    if len(distinct) == 1:
        say("warning", "all rows are in one group, so none is held out; see --split_by and --eval_data")
        return None
    wanted = min(max(1, round(fraction * len(distinct))), len(distinct) - 1)
    if clustered:  # one that large would be most of the held-out data, and a great loss to training
        distinct = distinct[sizes <= max(fraction * len(groups), _DOMINANT * sizes.mean())]
    is_held = np.isin(groups, distinct[:wanted])
    held = replace(train, clusters=len(distinct[:wanted]))
    held.keep(np.flatnonzero(is_held))
    train.keep(np.flatnonzero(~is_held))
    train.row_log.held_out += len(held.examples)
    held.row_log = RowLog(
        f"held out of {train.row_log.source}", options.skip_bad_rows, read=len(held.examples)
    )
    held.row_log.model_labelled_by = train.row_log.model_labelled_by
    return held


def _by_cluster(split: Split, seed: int) -> NDArray[np.uint64]:
    """Each row gets the hash of one row of its cluster."""
    keys, hashes = split.keys, split.groups
    if not len(hashes) or (is_an_instruction(keys) and keys["prompt"][0]):
        own = np.column_stack([keys["prompt"], np.sort(keys["completions"])])
        if is_an_instruction(keys) and not keys["completions"].any():  # one prompt, to be sampled many times
            own = np.arange(len(keys))
        hashes = np.fromiter((xxh3_64_intdigest(row.tobytes(), seed) for row in own), np.uint64)
    clusters = clusters_of(keys)
    # By its low bits, since taking the smallest hash would hold out large clusters first.
    order = np.argsort(hashes.byteswap())
    numbers, first = np.unique(clusters[order], return_index=True)
    return hashes[order[first]][np.searchsorted(numbers, clusters)]
