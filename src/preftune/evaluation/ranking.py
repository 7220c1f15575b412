"""Which of several runs is the best, if their held-out data can tell."""

import math
from collections.abc import Mapping

from preftune.evaluation.diagnostics import collapse_of, has_hardly_moved
from preftune.evaluation.history import History
from preftune.evaluation.text import LINES, headline_of
from preftune.evaluation.verdicts import Verdict, on_run
from preftune.kinds import Metrics


def on_runs(runs: Mapping[str, History]) -> Verdict:
    """The best must be better than its start, and clearly ahead of every other that is sound."""
    outcomes = {name: on_run(run).outcome for name, run in runs.items()}
    sound = {
        name: run
        for name, run in runs.items()
        if outcomes[name] != "not measured" and not collapse_of(run) and not has_hardly_moved(run.after)
    }
    if not any(outcome == "better" for outcome in outcomes.values()):
        return Verdict("no difference shown", "No best run: none is shown to be better than its start.")
    left_out = [name for name in runs if name not in sound]
    aside = f" Left out, as collapsed, unchanged or not measured: {', '.join(left_out)}." if left_out else ""
    if len(set(map(_what_is_measured, sound.values()))) != 1:
        return Verdict(
            "not measured",
            f"These runs cannot be ranked: they were not measured alike on the same held-out rows.{aside}",
            "Use `preftune eval` or `preftune compare` on the same data.",
        )
    metric, _ = _measure(next(iter(sound.values())))
    line, measured = LINES[metric], {name: _measure(run)[1] for name, run in sound.items()}
    first, *others = sorted(measured, key=lambda name: measured[name][metric], reverse=metric != "loss")
    values = {name: line.cell(own, metric) for name, own in measured.items()}
    if close := [name for name in others if not _differ(measured[first], measured[name], metric)]:
        tied = "; ".join(f"{name} has {values[name]}" for name in (first, *close))
        return Verdict(
            "no difference shown", f"These runs cannot be told apart: in {line.label}, {tied}.{aside}"
        )
    rest = f", against {values[others[0]]} for the next, {others[0]}" if others else ""
    finding = f"its held-out {line.label} is {values[first]}{rest}.{aside}"
    if outcomes[first] != "better":
        return Verdict(
            "no difference shown", f"{first} leads, but is not shown to be better than its start: {finding}"
        )
    return Verdict("better", f"The best is {first}: {finding}")


def _measure(run: History) -> tuple[str, Metrics]:
    """A run that is trained on a reward has the reward itself, which does not depend on its start."""
    if "scored_by" in run.generated:
        return "win_rate", run.generated
    return headline_of(run.after) or "", run.after


def _what_is_measured(run: History) -> str:
    """A loss depends on the tokens too, a reward on where it comes from, and a win rate on the start."""
    (metric, _), inputs = _measure(run), run.summary.get("inputs", {})
    tokens = inputs.get("the held-out data")
    rows = tokens if metric == "loss" else run.summary.get("held_out_digest", tokens)
    start = run.options.get("model") if metric == "win_rate" else None
    return repr([metric, rows, inputs.get("the rewards"), run.options.get("reward_weights"), start])


def _differ(one: Metrics, other: Metrics, metric: str) -> bool:
    """By Newcombe's interval for a difference. It does not pair the rows, so it errs toward a tie."""
    low, high = sorted((one, other), key=lambda own: own[metric])
    below, above = (own.get(LINES[metric].interval) for own in (low, high))
    if not below or not above:
        return False
    return bool(high[metric] - low[metric] > math.hypot(below[1] - low[metric], high[metric] - above[0]))
