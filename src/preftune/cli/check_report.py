"""What `check` found, for a person."""

from collections.abc import Iterator
from textwrap import fill, indent

from preftune.console import count, printable
from preftune.data.row_log import DROPS, NOTES, unknown_shares
from preftune.data.splits.findings import REMARKS
from preftune.evaluation.text import LINES, aligned, baseline_table, remarks_on_labels
from preftune.kinds import Metrics

_PLACES_SHOWN = 5
_WIDTH, _FULL_BAR = 110, 60


def check_report(report: Metrics) -> str:
    blocks = ["\n".join(_of_split(split, report["source"])) for split in (report, *report["other_splits"])]
    if report["baselines"]:
        blocks += _of_the_labels(report["baselines"])
    if report["suggested"]:
        rows = ", ".join(f"{number:,} for {name}" for name, number in report["methods"].items())
        blocks.append(f"Rows to train on: {rows}. Start with `preftune {report['suggested']}`.")
    if report.get("preview"):
        blocks += [
            "As the model reads them, with the scored tokens in ⟦brackets⟧:",
            *map(_of_row, report["preview"]),
        ]
    return printable("\n\n".join(blocks))


def _of_split(split: Metrics, first: str) -> Iterator[str]:
    if "unreadable" in split:
        yield f"{split['source']}: cannot be read the same way: {split['unreadable']}"
        return
    rows = split["rows"]
    yield f"{split['source']}: {split['layout']}"
    usable = f"{rows['used']:,} usable, as {split['kind']}"
    yield f"  {count(rows['read'], 'row')} read; {usable}; {count(split['prompts'], 'prompt')}"
    if labels := split.get("labels"):
        yield f"  {labels['good']:,} good and {labels['bad']:,} bad"
    if "length_baseline" in split:
        yield f"  the longer completion wins {split['length_baseline']:.1%} of the pairs"
    for name, lengths in split.get("tokens", {}).items():
        shown = "median {median:,}, 90% within {p90:,}, 99% within {p99:,}, longest {longest:,}".format(
            **lengths
        )
        limit = f"; --max_length is {split['max_length']:,}" if name == "row" else ""
        yield f"  tokens of each {name}, before truncation: {shown}{limit}"
    if shared := round(100 * split.get("shared_fraction", 0)):
        yield f"  {shared}% of a step's tokens repeat another row's beginning, which the fast path reads once"
    if unknown := rows["unknown_tokens"]:
        yield f"  {unknown_shares(unknown)}"
    found = [(f"dropped: {DROPS[reason]}", own) for reason, own in split["dropped"].items()]
    found += [
        (f"kept: {NOTES[reason]}", own) for reason, own in split["noted"].items() if reason != "empty_answer"
    ]
    remarks = REMARKS | {"shared_prompts": f"the prompt is also in {first}"}
    found += [(f"kept: {text}", split[name]) for name, text in remarks.items() if name in split]
    for text, own in found:
        if own["count"]:
            yield f"  {own['count']:,} {text}"
            yield from (f"      {place}" for place in own["where"][:_PLACES_SHOWN])
            if (more := own["count"] - _PLACES_SHOWN) > 0:
                yield f"      and {more:,} more; see --json"


def _of_the_labels(labels: Metrics) -> Iterator[str]:
    show, doubtful = LINES[labels["metric"]].show, labels["likely_mislabelled"]
    yield f"What the labels can teach, cross-validated on {labels['n']:,} of them:"
    yield indent(aligned(baseline_table(labels)), "  ")
    curve = [
        [f"{rows:,} rows", show(value), "#" * round(_FULL_BAR * (2 * value - 1))]
        for rows, value in labels["curve"]
    ]
    yield indent(aligned([["words, after", "", ""], *curve]), "  ")
    yield from (fill(remark, _WIDTH, break_on_hyphens=False) for remark in remarks_on_labels(labels))
    if doubtful["count"]:
        heading = f"By their words, these {doubtful['count']:,} may be mislabelled (see --json):"
        yield "\n".join([heading, *(f"  {place}" for place in doubtful["where"][:_PLACES_SHOWN])])


def _of_row(row: Metrics) -> str:
    lines = [row["where"]]
    for name in (name for name in row if name != "where"):
        text = "".join(f"⟦{part['text']}⟧" if part["scored"] else part["text"] for part in row[name])
        lines.append(f"  {name + ':':10}" + text.replace("\n", "\n" + " " * 12))
    return "\n".join(lines)
