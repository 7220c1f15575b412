"""`check`."""

import re
from dataclasses import replace
from typing import Any

from preftune.config.common import ProcessorOptions
from preftune.config.inference import CheckOptions
from preftune.console import console_settings
from preftune.data.examples import KIND_NAMES, Example, Labelled
from preftune.data.files.sources import Part, open_sources
from preftune.data.layouts.columns import Columns
from preftune.data.layouts.recognition import Wanted, wanted_as
from preftune.data.layouts.stream import Stream
from preftune.data.splits.choosing import sources_of
from preftune.data.splits.findings import Findings, Reservoir, listing
from preftune.errors import PreftuneError
from preftune.evaluation.word_baseline import MOST_ROWS, describe_labels
from preftune.methods.dpo import DPO
from preftune.methods.kto import KTO
from preftune.methods.sft import SFT
from preftune.models.loading.record import saved_columns


def main(options: CheckOptions) -> dict[str, Any]:
    """The training split, or the one named, in full; and under `other_splits` the rest without a model."""
    given = [
        name
        for name in (*ProcessorOptions.__annotations__, "as_")
        if getattr(options, name) != getattr(CheckOptions, name)
    ]
    if given and options.model is None and not options.config:
        raise PreftuneError(f"--{given[0].rstrip('_')} is given, but no model.", "Add --model.")
    sources = sources_of(options, by_column=True)
    parts = [
        s.part(options.split or s.only_split or s.train_split or next(iter(s.splits)), "--split")
        for s in sources
    ]
    sources += [] if options.eval_data is None else open_sources(options.eval_data)
    others = [part for source in sources for part in source.splits.values() if part not in parts]

    sample = Reservoir(MOST_ROWS)
    report, findings = _examine(parts, options, sample, with_model=options.model is not None)
    report["baselines"] = describe_labels(sample.examples, report["unused"])
    report["methods"] = _rows_by_method(parts, options, report, findings)
    report["suggested"] = _suggested(report["methods"])
    report["other_splits"] = []
    for part in others:
        try:
            other, own = _examine([part], options, Reservoir(0), with_model=False)
            other["shared_prompts"] = listing(own.sharing_prompts_with(findings.prompts))
        except PreftuneError as error:
            other = {"source": part.label, "unreadable": error.problem}
        report["other_splits"].append(other)
    return report


def _rows_by_method(
    parts: list[Part], options: CheckOptions, report: dict[str, Any], findings: Findings
) -> dict[str, int]:
    """Before any are held out or truncated. Plain pairs and labels need no other pass."""
    used, layout = report["rows"]["used"], report["layout"]
    if report["kind"] == "prompts":
        return {}
    if re.fullmatch(r"pairs( \(.*\))?", layout) and report["kind"] == "pairs":
        return {"sft": used, "kto": 2 * used, "dpo": used}
    if layout.startswith("labelled") and report["kind"] == "unpaired" and not options.pairing:
        return {"sft": report["labels"]["good"], "kto": used, "dpo": findings.pairs_among_labelled()}
    if report["kind"] == "demonstrations" and not options.to:
        return {"sft": used, "kto": 0, "dpo": 0}
    counts = {}
    for method in (SFT, KTO, DPO):
        with console_settings(silent=True):
            try:
                stream = Stream(
                    parts, replace(options, skip_bad_rows=True), Wanted(method.kinds), _saved(options)
                )
                counts[method.name] = sum(_rows_for(method, example) for example in stream.examples())
            except PreftuneError:
                counts[method.name] = 0
    return counts


def _rows_for(method: type, example: Example) -> int:
    if method is SFT:
        return example.good if isinstance(example, Labelled) else 1
    return len(example.completions) if method is KTO else 1


def _suggested(rows: dict[str, int]) -> str | None:
    """Pairs teach the most, unless making them leaves out most of the ratings."""
    if not any(rows.values()):
        return None
    if rows["dpo"] and 4 * rows["dpo"] >= rows["kto"]:
        return "dpo"
    return "kto" if rows["kto"] > rows["sft"] else "sft"


def _saved(options: CheckOptions) -> Columns | None:
    return None if options.model is None else saved_columns(options.model, options.model_revision)


def _examine(
    parts: list[Part], options: CheckOptions, sample: Reservoir, *, with_model: bool
) -> tuple[dict[str, Any], Findings]:
    stream = Stream(parts, replace(options, skip_bad_rows=True), wanted_as(options.to), _saved(options))
    row_log, findings, tokens = stream.row_log, Findings(), {}
    if with_model:
        from preftune.evaluation.preview import preview_tokens

        # A first pass, since whether the model needs a template depends on all the rows.
        forms = {type(example.prompt) for example in stream.examples()}
        row_log.clear()
        tokens = preview_tokens(findings.watching(sample.watching(stream.examples())), stream, forms, options)
    else:
        for example in findings.watching(sample.watching(stream.examples())):
            if len(example.completions) == 2 and example.completions[0] == example.completions[1]:
                row_log.drop(example.row, "identical")
    report = {
        "source": row_log.source,
        "layout": stream.layout,
        "kind": KIND_NAMES[stream.kind],
        "rows": row_log.as_dict(),
        "dropped": {reason: listing(places) for reason, places in row_log.dropped.items()},
        "noted": {reason: listing(places) for reason, places in row_log.noted.items()},
        "unused": row_log.unused,
        **findings.metrics(),
        "warnings": [text for text, label in row_log.remarks.items() if label == "warning"],
        **tokens,
    }
    if "bad_row" in row_log.dropped and not options.skip_bad_rows:
        report["stops_at"] = row_log.dropped["bad_row"][0]
    return report, findings
