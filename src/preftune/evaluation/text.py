"""What each metric is called and how it is written, and metrics as small tables."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from preftune.config.recipes import written
from preftune.console import printable
from preftune.kinds import Metrics

_count, _share, _number = "{:,}".format, "{:.1%}".format, "{:.3f}".format
_tenths = "{:.1f}".format


class Line(NamedTuple):
    label: str
    show: Callable[[Any], str]
    interval: str = ""
    """The key of its 95% interval."""

    def span(self, ends: list[float]) -> str:
        return " to ".join(map(self.show, ends))

    def cell(self, metrics: Metrics, key: str) -> str:
        if metrics.get(key) is None:
            return ""
        ends = metrics.get(self.interval)
        return self.show(metrics[key]) + (f" ({self.span(ends)})" if ends else "")


class Fault(NamedTuple):
    label: str
    clause: str
    severe: bool
    """Whether nobody would train for it."""


FAULTS = {
    "empty": Fault("empty completions", "are empty", True),
    "repetitive": Fault("repetitive completions", "repeat themselves", True),
    "padded": Fault("padded completions", "end in padding", True),
    "unfinished": Fault("", "do not end within their budget", False),
    "identical": Fault("all the same text", "are one and the same text", False),
    "other_language": Fault("in another language", "are in another language", False),
}
LINES = {
    "n": Line("rows", _count),
    "good": Line("labelled good", _count),
    "ranked_by": Line("ranked by", lambda ranking: ranking.replace("_", " ")),
    "auc": Line("AUC", _number, "auc_interval"),
    "pairs": Line("pairs with one prompt", _count),
    "accuracy": Line("accuracy", _share, "interval"),
    "decided_accuracy": Line("accuracy without its ties", _share, "decided_interval"),
    "win_rate": Line("win rate", _share, "interval"),
    "people_win_rate": Line("win rate by people alone", _share, "people_interval"),
    "corrected_win_rate": Line("win rate corrected by people", _share, "corrected_interval"),
    "people_n": Line("pairs that people voted on", _count),
    "judge_agreement": Line("the judge agrees with them", _share, "judge_agreement_interval"),
    "rater_agreement": Line("people agree with each other", _share),
    "wins": Line("wins", _count),
    "losses": Line("losses", _count),
    "ties": Line("ties (count half)", _count),
    "similar_length_win_rate": Line("win rate at similar length", _share, "similar_length_interval"),
    "similar_length_n": Line("completions of similar length", _count),
    "longer_wins": Line("longer completion wins", _share, "longer_wins_interval"),
    "length_baseline": Line("longer completion wins", _share),
    "balanced_accuracy": Line("accuracy balanced by length", _share, "balanced_interval"),
    "shorter_accuracy": Line("accuracy if shorter wins", _share, "shorter_interval"),
    "longer_accuracy": Line("accuracy if longer wins", _share, "longer_interval"),
    "likelihood_accuracy": Line("accuracy by likelihood", _share),
    "mean_likelihood_accuracy": Line("the same, per token", _share),
    "single_order_accuracy": Line("accuracy in one order", _share),
    "consistency": Line("survives the swap", _share),
    "share_a": Line("picks the first completion", _share, "share_a_interval"),
    "length_bias": Line("picks the longer, beyond the labels", "{:+.1%}".format, "length_bias_interval"),
    "confidence": Line("mean confidence", _share),
    "calibration_error": Line("calibration error", _share),
    "chosen_logp": Line("log-probability, chosen", _tenths),
    "rejected_logp": Line("log-probability, rejected", _tenths),
    "good_reward": Line("reward of good completions", _number, "good_reward_interval"),
    "bad_reward": Line("reward of bad completions", _number, "bad_reward_interval"),
    "reward": Line("reward", _number, "reward_interval"),
    "reward_difference": Line("reward difference", "{:+.3f}".format, "reward_difference_interval"),
    "kl": Line("KL estimate", _number, "kl_interval"),
    "entropy": Line("entropy per token", "{:.2f}".format),
    "written": Line("prompts completed", _count),
    "chrf": Line("chrF", _tenths),
    "sentence_chrf": Line("chrF, mean by completion", _tenths, "sentence_chrf_interval"),
    "copy_chrf": Line("chrF of copying", _tenths),
    "copy_rate": Line("only copies the input", _share),
    "length": Line("tokens per completion", _tenths),
    "characters": Line("characters per completion", _tenths),
    "repetition": Line("repeated token pairs", _share),
    "turns": Line("turns per episode", "{:.2f}".format),
    "tool_calls": Line("tool calls per episode", "{:.2f}".format),
    "tool_errors": Line("tool errors per episode", "{:.2f}".format),
    "cut_share": Line("truncated by the budget", _share),
    **{name: Line(fault.label, _share) for name, fault in FAULTS.items() if fault.label},
    "loss": Line("loss", "{:.4f}".format, "loss_interval"),
    "perplexity": Line("perplexity", "{:.2f}".format),
}
_OF_SUBSETS = (
    *("n", "accuracy", "length_baseline", "shorter_accuracy", "auc", "loss", "chrf", "copy_rate"),
    *("win_rate", "reward_difference", "kl"),
)


def pairs_in(metrics: Metrics) -> int:
    return metrics.get("pairs") or metrics["n"]


def headline_of(metrics: Metrics) -> str | None:
    """The metric that a verdict rests on. Of labelled rows, the pairs if half of the rows are in one."""
    if "accuracy" in metrics and 4 * pairs_in(metrics) >= metrics["n"]:
        return "accuracy"
    if "perplexity" in metrics:
        return "loss"
    return next((name for name in ("auc", "reward") if name in metrics), None)


def score_of(metrics: Metrics) -> float:
    """That metric, with its sign turned if lower is better."""
    name = headline_of(metrics)
    assert name
    return float(-metrics[name] if name == "loss" else metrics[name])


def table(columns: dict[str, Metrics]) -> list[list[str]]:
    """A header row, then a row for each metric that any column has."""
    parts = dict.fromkeys(key for metrics in columns.values() for key in metrics if key.startswith("reward/"))
    lines = LINES | {key: Line(key, _number) for key in parts if len(parts) > 1}
    rows = [[line.label, *(line.cell(own, key) for own in columns.values())] for key, line in lines.items()]
    return [["", *columns], *(row for row in rows if any(row[1:]))]


def comparison_tables(comparison: Metrics) -> list[list[list[str]]]:
    """What sets one policy against the other, and then what each has by itself."""
    theirs = {k.removeprefix("baseline_"): v for k, v in comparison.items() if k.startswith("baseline_")}
    between = {key: value for key, value in comparison.items() if key not in theirs}
    theirs = {key: value for key, value in theirs.items() if key not in FAULTS or value or comparison[key]}
    return [
        table({"": between}),
        table({"model": {key: comparison[key] for key in theirs}, "baseline": theirs}),
    ]


def generated_tables(generated: Metrics) -> list[list[list[str]]]:
    """A run's own completions to held-out prompts, where they have more to say than that all is well."""
    if "scored_by" in generated:
        return comparison_tables(generated)
    after = {name: generated[name] for name in generated.get("collapse", []) if name in LINES}
    before = {name: generated[f"baseline_{name}"] for name in after}
    return [table({"before": before, "after": after})] if after else []


def trial_table(sweep: Metrics) -> list[list[str]]:
    trials, names = sweep["trials"], list(sweep["best"])
    line = LINES[next(trial["metric"] for trial in trials if trial["metric"])]
    rows = [
        [
            *(written(trial["options"][name]) for name in names),
            "" if trial["value"] is None else LINES[trial["metric"]].show(trial["value"]),
            _count(trial["steps"]),
            "the best" if trial["options"] == sweep["best"] else trial["status"],
        ]
        for trial in trials
    ]
    return [[*names, line.label, "steps", ""], *rows]


def subset_table(column: str, subsets: dict[str, Metrics]) -> list[list[str]]:
    """A row for each value of the column, with the main metrics."""
    keys = [key for key in _OF_SUBSETS if any(key in metrics for metrics in subsets.values())]
    rows = [[name, *(LINES[key].cell(metrics, key) for key in keys)] for name, metrics in subsets.items()]
    return [[column, *(LINES[key].label for key in keys)], *rows]


def baseline_table(labels: Metrics, head: Metrics | None = None) -> list[list[str]]:
    """Cross-validated on the training rows: length, words, and any fitted head."""
    name = (labels or head or {})["metric"]
    line, balanced = LINES[name]._replace(interval="interval"), LINES["balanced_accuracy"]
    found = {title: own for title, own in (("words", labels), ("the fitted head", head)) if own}
    first = next(iter(found.values()))
    rows = [["", line.label, "balanced by length"], ["length", line.show(first["by_length"]), _share(0.5)]]
    rows += [
        [title, line.cell(own, "value"), balanced.cell(own, "balanced_accuracy")]
        for title, own in found.items()
    ]
    return rows if "balanced_accuracy" in first else [row[:2] for row in rows]


def change_interval(metric: str, ends: Sequence[float]) -> str:
    low, high = (f"{100 * end:+.1f}" if metric == "accuracy" else f"{end:+.3f}" for end in ends)
    return f"95% interval of the change {low} to {high}{' points' if metric == 'accuracy' else ''}"


def remarks_on_labels(
    labels: Metrics, head: Metrics | None = None, criterion_column: str | None = None
) -> list[str]:
    """Whether more labels would help, and which groups disagree."""
    own = head or labels
    line, (low, high) = LINES[own["metric"]], own["doubling_gain_interval"] or (0, 0)
    (half, before), (whole, after) = own["curve"][-2:]
    change = (
        f"From {half:,} to {whole:,} rows, {line.label} went from {line.show(before)} to {line.show(after)}"
    )
    unclear = f"A gain from more labels is not shown ({change_interval(own['metric'], (low, high))})."
    remarks = [f"{change}, so more labels are likely to help." if low > 0 else f"{change}. {unclear}"]
    for found in labels.get("disagreeing", []):
        column, apart, as_one = found["column"], line.show(found["apart"]), line.show(found["as_one"])
        advice = (
            " Train on one group, or give each a head in a reward model with "
            f"--fit_head only --criterion_column {column}."
        )
        remarks.append(
            f"The groups of {column} disagree: words reach {apart} with a model for each, and {as_one} with "
            f"one for all.{'' if column == criterion_column else advice}"
        )
    return remarks


def aligned(rows: list[list[str]]) -> str:
    cells = [[printable(cell).replace("\n", "\\n") for cell in row] for row in rows if any(row)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("   ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def markdown_table(columns: dict[str, Metrics]) -> str:
    header, *rows = table(columns)
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
