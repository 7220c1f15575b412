"""Put the page together, and choose its charts."""

import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from markupsafe import Markup, escape

from preftune.console import excerpt, printable, say
from preftune.evaluation.history import History
from preftune.evaluation.report.charts import Curves, Mark, Series, Whiskers
from preftune.evaluation.report.findings import findings_of, title_of
from preftune.evaluation.report.runs import RunView, differing_options, matches_of, named
from preftune.evaluation.text import LINES, comparison_tables, headline_of, subset_table, table, trial_table
from preftune.kinds import Metrics
from preftune.run_format import REPORT_FILE, is_a_report

_CHARACTERS_SHOWN = 700
_CURVES = {
    "Reward": {"reward": "training", "eval_reward": "held out"},
    "KL estimate": {"kl": "training", "eval_kl": "held out"},
    "Loss": {"loss": "training", "eval_loss": "held out"},
    "Accuracy": {"accuracy": "training", "eval_accuracy": "held out"},
    "Held-out AUC": {"eval_auc": ""},
    "Reward of each completion": {"chosen_reward": "chosen", "rejected_reward": "rejected"},
    "Reward of each class": {"good_reward": "good", "bad_reward": "bad"},
    "Log-probability": {"chosen_logp": "chosen", "rejected_logp": "rejected"},
    "Held-out chrF": {"eval_chrf": ""},
    "Only copies the input": {"eval_copy_rate": ""},
    "Picks the first completion": {"eval_share_a": ""},
    "Tokens per completion": {"length": ""},
    "Tool use per episode": {"tool_calls": "calls", "tool_errors": "errors"},
    "Gap to the server, per token": {"sampler_logp_gap": ""},
    "Entropy per token": {"entropy": ""},
    "Repeated token pairs": {"repetition": ""},
    "Gradient norm": {"grad_norm": ""},
    "Learning rate": {"learning_rate": ""},
}
_SHARES = {"accuracy", "eval_copy_rate", "eval_share_a", "repetition"}


def place_for_report(folder: Path) -> Path:
    path = folder / REPORT_FILE
    if path.exists() and not is_a_report(path):
        path = path.with_name(f"preftune-{REPORT_FILE}")
        say("note", f"{folder} has a {REPORT_FILE} of its own, so the report is {path.name}")
    return path


def page_of(histories: list[History], comparisons: list[Metrics]) -> str:
    runs = named(histories)
    measured = {name: run.after for name, run in runs.items() if run.after}
    if len(runs) == 1 and measured:
        measured = {"before": histories[0].before, "after": histories[0].after}
    headline, *findings = findings_of(runs, comparisons)
    sweep = histories[0].summary.get("sweep") if len(runs) == 1 else None
    return _template().render(
        headline=headline,
        findings=findings,
        sweep=sweep and {"chosen_on": sweep["chosen_on"], "table": trial_table(sweep)},
        runs={name: RunView(run) for name, run in runs.items()},
        comparisons=[_comparison(metrics) for metrics in comparisons],
        headlines=list(headlines_of(runs)),
        metrics=table(measured) if measured else [],
        curves=list(curves_of(runs)),
        differences=differing_options(runs) if len(runs) > 1 else [],
    )


def _comparison(metrics: Metrics) -> dict[str, Any]:
    return {
        "title": title_of(metrics),
        "metrics": metrics,
        "win_rates": win_rates_of(metrics),
        "tables": comparison_tables(metrics),
        "subsets": subset_table(metrics["by_column"], metrics["by"]) if "by" in metrics else [],
        "cards": matches_of(metrics),
    }


@cache
def _template() -> Template:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_inert,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["excerpt"] = _excerpt
    environment.filters["flags"] = _flags_in_one_piece
    return environment.get_template("page.html")


def _excerpt(text: Any) -> str:
    """A model that writes nothing but line breaks should not fill the page with them."""
    short = excerpt(text, _CHARACTERS_SHOWN).strip()
    return re.sub(r"\n{3,}", lambda breaks: f" [{len(breaks[0])} line breaks] ", short)


def _flags_in_one_piece(text: str) -> Markup:
    """A browser would break the line after their dashes. A command in backticks is set as code."""
    flagged = re.sub(r"(?<!\S)--\w+", r"<code>\g<0></code>", str(escape(_inert(text))))
    return Markup(re.sub(r"`(preftune [^`]*)`", r'<code class="command">\1</code>', flagged))


def _inert(value: Any) -> Any:
    """Escaping stops markup. This stops the characters that would reorder or hide the text around them."""
    if not isinstance(value, str) or isinstance(value, Markup):
        return value
    return printable(value.replace("\r\n", "\n").expandtabs(4))


def curves_of(runs: dict[str, History]) -> Iterator[Curves]:
    """Of one run, each line has a colour. Of several, each run has, and its second line is dashed."""
    for title, names in _CURVES.items():
        series = [
            Series(label, run.curve(name), place)
            if len(runs) == 1
            else Series(", ".join(filter(None, (run_name, label))), run.curve(name), number, dashed=place > 0)
            for number, (run_name, run) in enumerate(runs.items())
            for place, (name, label) in enumerate(names.items())
        ]
        if chart := Curves.of(title, series, share=not _SHARES.isdisjoint(names)):
            yield chart


def headlines_of(runs: dict[str, History]) -> Iterator[Whiskers]:
    """A chart for each metric that a verdict rests on."""
    for name in dict.fromkeys(filter(None, (headline_of(run.after) for run in runs.values()))):
        line, marks = LINES[name], []
        for number, (run_name, run) in enumerate(runs.items()):
            if headline_of(run.after) == name:
                lead = f"{run_name}, " if len(runs) > 1 else ""
                marks.append(Mark(f"{lead}before", run.before[name], run.before.get(line.interval)))
                marks.append(Mark(f"{lead}after", run.after[name], run.after.get(line.interval), number))
                if len(runs) == 1 and name == "accuracy" and (rule := run.after.get("length_rule")):
                    marks.append(Mark(f"always the {rule}", run.after["length_rule_accuracy"], None))
        yield Whiskers.of(
            f"Held-out {line.label}", marks, line.show, 0.5 if name in ("accuracy", "auc") else None
        )


def win_rates_of(comparison: Metrics) -> Whiskers:
    marks = [Mark("all prompts", comparison["win_rate"], comparison["interval"], 0)]
    for label, name in (("by people alone", "people"), ("corrected by people", "corrected")):
        if f"{name}_win_rate" in comparison:
            marks.append(Mark(label, comparison[f"{name}_win_rate"], comparison[f"{name}_interval"], 1))
    if "similar_length_win_rate" in comparison:
        marks.append(
            Mark(
                "similar length", comparison["similar_length_win_rate"], comparison["similar_length_interval"]
            )
        )
    marks += [Mark(name, own["win_rate"], own["interval"]) for name, own in comparison.get("by", {}).items()]
    return Whiskers.of("Win rate against the baseline", marks, LINES["win_rate"].show, 0.5)
