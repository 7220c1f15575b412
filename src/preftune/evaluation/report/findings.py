"""The one verdict that heads a page, and the findings that stand behind it."""

from pathlib import Path
from typing import NamedTuple

from preftune.evaluation.diagnostics import collapse_of
from preftune.evaluation.history import History
from preftune.evaluation.ranking import on_runs
from preftune.evaluation.report.runs import RunView
from preftune.kinds import Metrics
from preftune.naming import short_name


class Finding(NamedTuple):
    about: str
    outcome: str
    text: str
    warnings: list[str]


def title_of(comparison: Metrics) -> str:
    model, baseline = (short_name(comparison[side], side) for side in ("model", "baseline"))
    return f"{model} against {baseline}"


def findings_of(runs: dict[str, History], comparisons: list[Metrics]) -> list[Finding]:
    """The headline first. What a run generates counts for more than how it ranks, unless it has collapsed."""
    compared = [
        Finding(
            f"{title_of(own)}, by {' and '.join(own['scored_by'])}",
            own["outcome"],
            own["verdict"],
            own["warnings"],
        )
        for own in comparisons
    ]
    if len(runs) > 1:
        best, each = on_runs(runs), [_of_run(run, f"{name} · ") for name, run in runs.items()]
        return [Finding("", best.outcome, best.in_full, []), *each, *compared]
    if not runs:
        return [_of_several(compared), *compared] if len(compared) > 1 else compared
    (run,) = runs.values()
    own = [finding for finding, metrics in zip(compared, comparisons, strict=True) if _is_about(metrics, run)]
    if not own or collapse_of(run):
        return [_of_run(run)._replace(about=""), *compared]
    training, headline = _of_run(run, advice=False), _of_several(own)
    # The headline has every warning, since a reader may stop there.
    warnings = list(dict.fromkeys(warning for finding in (*own, training) for warning in finding.warnings))
    others = [f._replace(warnings=[]) if f in own else f for f in compared if f is not headline]
    return [
        headline._replace(warnings=warnings),
        training._replace(about="In training", warnings=[]),
        *others,
    ]


def _of_run(run: History, name: str = "", *, advice: bool = True) -> Finding:
    view = RunView(run)
    verdict = view.verdict
    return Finding(
        name + view.title, verdict.outcome, verdict.in_full if advice else verdict.text, view.warnings
    )


def _of_several(findings: list[Finding]) -> Finding:
    """The last, if they agree."""
    if len({finding.outcome for finding in findings}) == 1:
        return findings[-1]
    outcomes = "; ".join(f"{finding.about}, {finding.outcome}" for finding in findings)
    return Finding("", "no difference shown", f"The comparisons disagree: {outcomes}.", [])


def _is_about(comparison: Metrics, run: History) -> bool:
    """An earlier release's comparison names the run by its folder alone."""
    if "run" in comparison:
        return bool(comparison["run"] == run.digest)
    return Path(comparison["model"]).expanduser().resolve() == run.folder.resolve()
