"""Which of several runs is the best, if their held-out data can tell."""

import math
from collections.abc import Mapping

from preftune.evaluation.diagnostics import collapse_of, has_hardly_moved
from preftune.evaluation.history import History
from preftune.evaluation.text import LINES, headline_of, score_of
from preftune.evaluation.verdicts import Verdict, on_run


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
    metrics = set(map(_what_is_measured, sound.values()))
    if len(metrics) > 1 or not (metric := headline_of(next(iter(sound.values())).after)):
        return Verdict(
            "not measured",
            "These runs cannot be ranked: they were not measured in one way on the same held-out rows."
            f"{aside}",
            "Use `preftune eval` or `preftune compare` on the same data.",
        )
    line = LINES[metric]
    first, *others = sorted(sound, key=lambda name: -score_of(sound[name].after))
    values = {name: line.cell(run.after, metric) for name, run in sound.items()}
    close = [name for name in others if not _is_ahead(sound[first], sound[name], metric)]
    if close or outcomes[first] != "better":
        tied = "; ".join(f"{name} has {values[name]}" for name in (first, *(close or others)))
        return Verdict(
            "no difference shown", f"These runs cannot be told apart: in {line.label}, {tied}.{aside}"
        )
    rest = f", against {values[others[0]]} for the next, {others[0]}" if others else ""
    return Verdict(
        "better", f"The best is {first}: its held-out {line.label} is {values[first]}{rest}.{aside}"
    )


def _what_is_measured(run: History) -> str:
    """A loss depends on the tokens too, and a reward on where it comes from."""
    metric, inputs = headline_of(run.after), run.summary.get("inputs", {})
    tokens = inputs.get("the held-out data")
    rows = tokens if metric == "loss" else run.summary.get("held_out_digest", tokens)
    rewards = [inputs.get("the rewards"), run.options.get("reward_weights")] if metric == "reward" else None
    return repr([metric, rows, rewards])


def _is_ahead(run: History, other: History, metric: str) -> bool:
    """By Newcombe's interval for a difference. It does not pair the rows, so it errs toward a tie."""
    own, theirs = (each.after.get(LINES[metric].interval) for each in (run, other))
    if not own or not theirs:
        return False
    (low, (_, top)), (high, (bottom, _)) = sorted([(run.after[metric], own), (other.after[metric], theirs)])
    return bool(high - low > math.hypot(top - low, high - bottom))
