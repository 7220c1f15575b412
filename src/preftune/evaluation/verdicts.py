"""One plain sentence on whether it worked. It claims no more than its interval shows."""

import shlex
from collections.abc import Mapping
from typing import Literal, NamedTuple

from preftune.console import count
from preftune.data.row_log import model_labelled
from preftune.evaluation.diagnostics import (
    both_less_likely,
    collapse_in,
    collapse_of,
    faults_in,
    has_hardly_moved,
    picked_the_checkpoint,
)
from preftune.evaluation.history import History
from preftune.evaluation.text import LINES, change_interval, headline_of, pairs_in
from preftune.kinds import Metrics

Outcome = Literal["better", "worse", "no difference shown", "not measured"]

FEWEST_CLUSTERS = 8
_OPENINGS: dict[Outcome, str] = {
    "better": "Better than {}",
    "worse": "Worse than {}",
    "no difference shown": "No difference from {} shown at this sample size",
}
_MOST_REPEATED = 0.1
_CEILING = 0.95
_NAMES = {"accuracy": "accuracy", "auc": "AUC", "reward": "reward", "loss": "loss"}


class Verdict(NamedTuple):
    outcome: Outcome
    text: str
    advice: str = ""
    """How to measure the rest. It names a local folder, so the model card goes without it."""

    @property
    def in_full(self) -> str:
        return f"{self.text} {self.advice}".strip()

    def as_dict(self) -> Metrics:
        return {"outcome": self.outcome, "verdict": self.in_full}


def outcome_of(interval: list[float] | None, even: float) -> Outcome:
    if interval and interval[0] > even:
        return "better"
    return "worse" if interval and interval[1] < even else "no difference shown"


def on_comparison(metrics: Metrics, run: History | None = None) -> Verdict:
    """`run` is the one that made the model."""
    outcome, finding = outcome_of(metrics["interval"], 0.5), _wins(metrics, "the model wins")
    clusters = metrics["clusters"]
    if "corrected_win_rate" in metrics:
        outcome, clusters = outcome_of(metrics["corrected_interval"], 0.5), metrics["people_clusters"]
        corrected = {"win_rate": metrics["corrected_win_rate"], "interval": metrics["corrected_interval"]}
        subject = f"corrected by people's votes on {count(metrics['people_n'], 'pair')}, the model wins"
        finding = _wins(metrics | corrected, subject)
    elif "by_people" in metrics or "judge" in metrics:
        by = "people's votes" if metrics.get("by_people") else f"the verdicts of {_scorers(metrics)}"
        finding = f"by {by}, {finding}"
    if collapse := (run and collapse_of(run)) or faults_in(metrics, severe=True):
        return Verdict(
            "worse", f"Worse than the baseline, since it has collapsed: {collapse}, while {finding}."
        )
    if doubt := _remembered(metrics.get("overlap", {}), metrics["n"], finding):
        return doubt
    claim = _too_few(clusters, finding) or Verdict(
        outcome, f"{_OPENINGS[outcome].format('the baseline')}: {finding}."
    )
    claim = _unless_faulty(claim, metrics, finding)
    caveat = " It was trained on some of these prompts." if any(metrics.get("overlap", {}).values()) else ""
    return claim._replace(text=claim.text + caveat + _on_weights(metrics))


def on_evaluation(metrics: Metrics, run: History | None = None) -> Verdict | None:
    name = headline_of(metrics)
    if name not in ("accuracy", "auc"):
        return None
    line, interval = LINES[name], metrics[LINES[name].interval]
    outcome, overlap = outcome_of(interval, 0.5), metrics.get("overlap", {})
    finding = f"{_NAMES[name]} is {line.show(metrics[name])} on {_rows(metrics, name)}"
    if collapse := (run and collapse_of(run)) or collapse_in(metrics):
        return Verdict(
            "worse", f"Worse than its start, since it has collapsed: {collapse}, though {finding}."
        )
    if evidence := has_hardly_moved(metrics):
        return _hardly_moved(finding, evidence)
    if doubt := _remembered(overlap, metrics["n"], finding) or _too_few(_clusters(metrics, name), finding):
        return doubt
    return Verdict(
        outcome,
        f"{_OPENINGS[outcome].format('chance')}: {finding} (95% interval {line.span(interval)})."
        + (_on_length(metrics) if name == "accuracy" and outcome == "better" else "")
        + _on_overlap(overlap)
        + _on_weights(metrics)
        + _on_labels(metrics.get("rows")),
    )


def on_run(run: History) -> Verdict:
    after, generated, overlap = run.after, run.generated, run.summary.get("held_out_overlap", {})
    if not run.summary:
        return Verdict("not measured", "Not measured: this run has not finished.")
    if "win_rate" in generated:
        finding, clusters = _on_win_rate(run), generated["clusters"]
        outcome = outcome_of(generated["interval"], 0.5)
        claim = Verdict(outcome, f"{_OPENINGS[outcome].format('the start')}: {finding}.")
    elif name := headline_of(after):
        show, clusters = LINES[name].show, _clusters(after, name)
        finding = (
            f"held-out {_NAMES[name]} went from {show(run.before[name])} to {show(after[name])} "
            f"on {_rows(after, name)}"
        )
        claim = _on_change(run, name, finding)
    else:
        lack = "the held-out completions all have one label" if after else "there was no held-out data"
        return Verdict("not measured", f"Not measured: {lack}. Use `preftune eval` or `preftune compare`.")

    if collapse := collapse_of(run):
        return Verdict("worse", f"Worse than the start, since it has collapsed: {collapse}, while {finding}.")
    if evidence := has_hardly_moved(after):
        return _hardly_moved(finding, evidence)
    clusters = min(clusters, run.summary.get("held_out_clusters") or clusters)
    if doubt := _remembered(overlap, after["n"], finding) or _too_few(clusters, finding):
        return doubt
    claim = _unless_faulty(claim, generated, finding)
    picked = " These rows also picked the checkpoint." if any(picked_the_checkpoint(run)) else ""
    labels = "" if "win_rate" in generated else _on_labels(run.summary.get("eval_rows"))
    return claim._replace(text=claim.text + _on_overlap(overlap) + picked + labels)


def _on_win_rate(run: History) -> str:
    if not run.is_online:
        return f"by {_scorers(run.generated)}, {_wins(run.generated, 'it wins')}"
    before, after = (LINES["reward"].show(own["reward"]) for own in (run.before, run.after))
    wins = _wins(run.generated, "it wins")
    return f"by the reward that it was trained on, which went from {before} to {after}, {wins}"


def _on_change(run: History, name: str, finding: str) -> Verdict:
    after, line = run.after, LINES[name]
    interval = after.get("gain_interval") or _unpaired(run.before, after, name)
    if interval is None:
        return Verdict("not measured", f"No interval is known, but {finding}.")
    outcome = outcome_of([-end for end in reversed(interval)] if name == "loss" else interval, 0)
    opening = _OPENINGS[outcome].format("the start")
    if after.get("ranked_by") in ("reward", "verdict"):
        # A new head starts from luck, so a gain over it shows nothing unless it also beats chance.
        above_chance = outcome_of(after[line.interval], 0.5) == "better"
        if outcome == "better" and not above_chance:
            outcome, opening = "no difference shown", "Not shown to be better than chance at this sample size"
        elif outcome == "no difference shown" and above_chance:
            opening = "Better than chance, but no difference from the start shown at this sample size"
    margin = after.get("margin_gain_interval")
    if outcome == "no difference shown" and margin and _is_at_the_ceiling(run) and margin[0] > 0:
        outcome, text = (
            "better",
            (
                f"Better than the start: {finding}, which leaves no room, but the chosen completions' lead "
                f"grew (95% interval of the change {margin[0]:+.3g} to {margin[1]:+.3g})."
            ),
        )
    else:
        text = f"{opening}: {finding} ({change_interval(name, interval)})."
        text += _on_length(after) if name == "accuracy" and opening.startswith("Better") else ""
    if outcome == "better" and any(both_less_likely(run)):
        text += " It ranks better, but its completions may be worse."
    return Verdict(outcome, text, _advice(run) if outcome != "worse" else "")


def _advice(run: History) -> str:
    if "held_out_digest" not in run.summary or "movement" not in run.after:
        return ""
    checked = run.generated and not run.generated["collapse"]
    seen = f"{run.generated['n']:,} of its own show no collapse" if checked else "its own were not checked"
    command = f"preftune compare --model {shlex.quote(str(run.folder))} --judge JUDGE"
    return f"This measures given completions; {seen}. To learn whether they are better: `{command}`"


def _unless_faulty(claim: Verdict, generated: Metrics, finding: str) -> Verdict:
    """Longer completions, or another language, may be what was wanted. So these are not called worse."""
    if claim.outcome == "better" and (fault := faults_in(generated, severe=False)):
        return Verdict("no difference shown", f"Not shown to be better: {finding}, but {fault}.")
    return claim


def _hardly_moved(finding: str, evidence: str) -> Verdict:
    return Verdict(
        "no difference shown",
        f"No difference from the start: {finding}, but the model has hardly moved: {evidence}. "
        "Raise --learning_rate, or train for longer.",
    )


def _too_few(clusters: int, finding: str) -> Verdict | None:
    if clusters >= FEWEST_CLUSTERS:
        return None
    return Verdict(
        "no difference shown",
        f"Too little data to tell: {finding}, but that is only {count(clusters, 'independent cluster')} of "
        f"rows, and a claim takes {FEWEST_CLUSTERS}.",
    )


def _remembered(overlap: Mapping[str, int], rows: int, finding: str) -> Verdict | None:
    if (repeated := overlap.get("rows", 0)) <= _MOST_REPEATED * rows:
        return None
    return Verdict(
        "not measured", f"Not measured: {finding}, but it was trained on {repeated:,} of the held-out rows."
    )


def _scorers(metrics: Metrics) -> str:
    return " and ".join(metrics["scored_by"])


def _wins(metrics: Metrics, subject: str) -> str:
    return (
        f"{subject} {metrics['win_rate']:.1%} on {count(metrics['prompts'], 'prompt')} "
        f"(95% interval {LINES['win_rate'].span(metrics['interval'])})"
    )


def _clusters(metrics: Metrics, name: str) -> int:
    """An earlier release may not have counted them."""
    return int(metrics.get("prompts" if name == "accuracy" else "clusters") or metrics["n"])


def _is_at_the_ceiling(run: History) -> bool:
    return min(run.before["accuracy"], run.after["accuracy"]) >= _CEILING and run.after["interval"][0] > 0.5


def _on_overlap(overlap: Mapping[str, int]) -> str:
    return " Some of the held-out data was trained on." if any(overlap.values()) else ""


def _on_labels(rows: Metrics | None) -> str:
    raters = (rows or {}).get("model_labelled_by")
    return f" These rows are {model_labelled(raters)}." if raters else ""


def _on_weights(metrics: Metrics) -> str:
    return " A model that it rests on has changed since training." if metrics.get("weights_replaced") else ""


def _unpaired(before: Metrics, after: Metrics, name: str) -> list[float] | None:
    """For a run that recorded no paired interval. This one is wider."""
    start, end = (metrics.get(LINES[name].interval) for metrics in (before, after))
    if before.get("ties") == pairs_in(before):
        start = [0.5, 0.5]
    return [end[0] - start[1], end[1] - start[0]] if start and end else None


def _on_length(metrics: Metrics) -> str:
    if "length_rule" not in metrics:
        return ""
    beats = outcome_of(metrics["over_length_interval"], 0) == "better"
    return (
        f" That {'beats' if beats else 'is not shown to beat'} always picking the {metrics['length_rule']} "
        f"completion ({metrics['length_rule_accuracy']:.1%})."
    )


def _rows(metrics: Metrics, name: str) -> str:
    if name == "accuracy":
        return count(pairs_in(metrics), "pair")
    return count(metrics["n"], "prompt" if name == "reward" else "row")
