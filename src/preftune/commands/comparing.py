"""`compare`."""

from __future__ import annotations

import json
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from preftune.commands.generating import forecast_of
from preftune.commands.reporting import report_of
from preftune.config.decoding import CompareOptions
from preftune.config.sampling import listed
from preftune.console import say, warnings_kept
from preftune.data.examples import Example, Opening, Row, has_a_system_turn
from preftune.data.labelling.votes import Vote, read_votes, rows_of_comparison
from preftune.data.layouts.columns import Columns, require_column
from preftune.data.row_log import RowLog
from preftune.data.splits.choosing import inference_split
from preftune.data.splits.held_out import held_out_prompts
from preftune.data.splits.overlap import overlap_with
from preftune.data.splits.split import Split
from preftune.errors import PreftuneError
from preftune.evaluation import diagnostics, verdicts, voting
from preftune.evaluation.history import History
from preftune.kinds import Metrics
from preftune.models.loading.record import saved_columns
from preftune.outputs import require_new, written_whole
from preftune.run_format import FORMAT_VERSION, OPTIONS_OF_THE_INPUTS, run_folder_of

if TYPE_CHECKING:
    from preftune.evaluation.comparison import Match
    from preftune.models.loading.info import ModelInfo


def main(options: CompareOptions) -> dict[str, Any]:
    output = None if options.output is None else Path(options.output).expanduser()
    if output and output.suffix != ".json":
        raise PreftuneError(
            f"--output is {output}, but a comparison is one JSON object.", "End the name in .json."
        )
    if output:
        require_new(output)
    votes, of_the_votes = _read_votes(options)
    if not options.reward_count:
        return _by_votes(options, votes, of_the_votes, output)
    folder = run_folder_of(options.model)
    run = History.read(folder) if folder else None
    against_the_start, on_held_out = options.baseline is None, options.data is None
    options = _with_defaults(options, run)
    saved = saved_columns(options.model, options.model_revision) or saved_columns(options.baseline, None)
    if folder and on_held_out:
        split = held_out_prompts(folder, saved or Columns())
    else:
        split = inference_split(options, (Example, Opening), saved)
    options = _in_its_conversation(options, run, split) if run else options
    if options.by:
        require_column(split.rows, options.by, "--by")
    split.limit(options.max_eval_rows, seed=0, spread=True)

    own_run = run if run and run.is_named_by(options.model) else None
    metrics, matches, warned = _measure(
        options, split, run if against_the_start else None, on_held_out=on_held_out
    )
    if options.dry_run:
        return metrics
    samples = [match.as_dict() for match in matches]
    if votes:
        metrics |= _corrected(metrics | {"samples": samples}, votes)
    metrics |= overlap_with(options.model, split.examples) | diagnostics.replaced_weights(warned)
    if run and on_held_out:
        metrics |= _flaws_of_the_held_out(run, metrics)
    metrics |= verdicts.on_comparison(metrics, own_run).as_dict()
    metrics |= {
        "warnings": [*sorted(warned), *diagnostics.of_comparison(metrics, own_run)],
        "run": own_run and own_run.digest,
        "rows": split.row_log.as_dict(),
        "samples": samples,
    }
    if output:
        _write(metrics, output)
    if own_run and against_the_start:
        _add_to_the_report(metrics, own_run.folder, output)
    return metrics


def _read_votes(options: CompareOptions) -> tuple[list[Vote], RowLog]:
    names = [*map(str, listed(options.votes))]
    row_log = RowLog(" + ".join(names), options.skip_bad_rows)
    votes = [vote for name in names for vote in read_votes(name, row_log)]
    if not names:
        return [], row_log
    votes = voting.usable(votes, row_log)
    if options.reward_count:
        if not all(vote.is_a_persons for vote in votes):
            raise PreftuneError(
                "--votes has a model's votes, and there is a scorer too.", "Give it people's votes alone."
            )
        row_log.report("votes")
    return votes, row_log


def _by_votes(options: CompareOptions, votes: list[Vote], row_log: RowLog, output: Path | None) -> Metrics:
    models = voting.the_two_models(votes, options.model, options.baseline)
    for vote in (vote for vote in votes if set(vote.models) != set(models)):
        row_log.drop(vote.row, "no_two_models")
    row_log.require_rows()
    row_log.report("votes")
    say("comparing", f"{models[0]} as the model, with {models[1]} as the baseline")
    metrics: Metrics = {"format_version": FORMAT_VERSION, "model": models[0], "baseline": models[1]}
    metrics |= voting.describe_votes([vote for vote in votes if set(vote.models) == set(models)], models)
    metrics |= verdicts.on_comparison(metrics).as_dict()
    metrics |= {"warnings": [*diagnostics.of_comparison(metrics)], "run": None, "rows": row_log.as_dict()}
    if output:
        _write(metrics, output)
    return metrics


def _corrected(comparison: Metrics, people: list[Vote]) -> Metrics:
    row_log = RowLog("the comparison", read=len(comparison["samples"]))
    rows = (Row(values, row_log.source) for values in rows_of_comparison(comparison))
    judged = voting.usable(map(Vote.of, rows), row_log)
    model, baseline = judged[0].models
    return voting.describe_correction(voting.voted_pairs(judged, (model, baseline)), people)


def _flaws_of_the_held_out(run: History, metrics: Metrics) -> Metrics:
    """What the run knew of these rows, and their prompts alone do not show."""
    clusters = min(metrics["clusters"], run.summary.get("held_out_clusters") or metrics["clusters"])
    repeated = min(run.summary.get("held_out_overlap", {}).get("rows", 0), metrics["n"])
    overlap = {"overlap": {"prompts": repeated} | metrics.get("overlap", {}) | {"rows": repeated}}
    return {"clusters": clusters} | (overlap if repeated else {})


def _with_defaults(options: CompareOptions, run: History | None) -> CompareOptions:
    if options.baseline is not None and options.data is not None:
        return options
    if run is None:
        lacking = "--baseline" if options.baseline is None else "--data"
        raise PreftuneError(
            f"{lacking} is missing, and --model is not a run's folder, which would supply it.",
            "Give the policy to compare with in --baseline, and prompts in --data.",
        )
    start = run.options.get("model") if options.baseline is None else options.baseline
    if start is None:
        raise PreftuneError(f"the run in {run.folder} began from a model in memory.", "Give --baseline.")
    budget = options.max_new_tokens or (
        None if options.max_completion_length else run.options.get("max_new_tokens")
    )
    return replace(options, baseline=start, max_new_tokens=budget)


def _in_its_conversation(options: CompareOptions, run: History, split: Split) -> CompareOptions:
    """With the run's system prompt, unless the rows have one. Its code is run only if it is named again."""
    lacking = [
        f"--{name}"
        for name in ("tools", "environment")
        if run.options.get(name) and not getattr(options, name)
    ]
    if lacking:
        say("warning", f"the run had {' and '.join(lacking)}, and this comparison has not")
    if options.has_episodes and options.max_turns == CompareOptions.max_turns:
        options = replace(options, max_turns=run.options.get("max_turns", options.max_turns))
    system_prompt = (
        None if options.system_prompt or options.prompt_tokens else run.options.get("system_prompt")
    )
    if not system_prompt or any(has_a_system_turn(example.prompt) for example in split.examples):
        return options
    return replace(options, system_prompt=system_prompt)


def _measure(
    options: CompareOptions, split: Split, run: History | None, *, on_held_out: bool
) -> tuple[Metrics, list[Match], set[str]]:
    """With the warnings that were printed meanwhile. `run` is given if the baseline is its start."""
    from preftune.evaluation import comparison
    from preftune.evaluation.metrics import places_by
    from preftune.evaluation.policy import PolicyGenerator
    from preftune.rewards.loading import load_rewards

    policy = PolicyGenerator.of(options, split)
    info = policy.spec.info
    # The start is given its inputs as it was in the run, or it might lose for the difference alone.
    as_in_the_run = {
        name: run.options.get(name)
        for name in OPTIONS_OF_THE_INPUTS
        if run and getattr(options, name) is None
    }
    baseline = policy.baseline(
        _locate_baseline(options, info, run), split, same_prompts=on_held_out, **as_in_the_run
    )
    split.row_log.report("data")
    reward = load_rewards(options, split.columns, baseline.examples, each=2, dry_run=options.dry_run)
    if options.dry_run:
        return forecast_of(baseline, reward, 2, options.num_samples), [], set()
    with warnings_kept() as warned:
        matches = comparison.judged(comparison.compare_policies(policy, baseline, reward))

    known = info.record.scorers if info.record else []
    metrics = {
        "format_version": FORMAT_VERSION,
        "model": _name(options.model),
        "baseline": _name(options.baseline),
        **comparison.describe_scorers(reward, known),
        **(
            {}
            if known
            else {"trained_against": comparison.named_in_its_recipe(History.of_model(info.name), options)}
        ),
        **comparison.describe_matches(matches, comparison.references_of(policy, split.columns)),
    }
    if "kl" in metrics and (options.greedy or options.num_beams > 1 or options.top_k or options.top_p < 1):
        say(
            "note",
            "these completions are not drawn from the whole distribution, so kl is only their mean log-ratio",
        )
    if options.by:
        subsets = places_by([match.own.example for match in matches], options.by)
        metrics["by_column"] = options.by
        metrics["by"] = {
            name: comparison.describe_matches([matches[p] for p in own]) for name, own in subsets.items()
        }
    return metrics, matches, warned


def _locate_baseline(options: CompareOptions, policy: ModelInfo, run: History | None) -> ModelInfo:
    from preftune.models.loading.locating import locate, locate_reference

    if run is None:
        return locate_reference(options.baseline, policy)
    # A start that has moved was given in --base_model, if the model is an adapter on it.
    start = policy.weights[0] if options.baseline == policy.declared_base else options.baseline
    try:
        return locate(
            start, run.options.get("model_revision"), options.trust_remote_code, run.options.get("base_model")
        )
    except PreftuneError as error:
        raise PreftuneError(f"the run's start is gone: {error.problem}", "Name it in --baseline.") from None


def _add_to_the_report(metrics: Metrics, folder: Path, output: Path | None) -> None:
    """Hours of generating are not lost to a folder that cannot be written."""
    names = (folder / f"comparison{f'-{number}' * (number > 1)}.json" for number in count(1))
    try:
        if not (output and output.resolve() in map(Path.resolve, folder.glob("comparison*.json"))):
            _write(metrics, next(name for name in names if not name.exists()))
        say("report", f"{report_of(folder)} now shows this comparison")
    except PreftuneError as error:
        say("warning", f"the comparison is not in the run's report: {error.problem}")


def _write(metrics: Metrics, path: Path) -> None:
    with written_whole(path) as file:
        json.dump(metrics, file, ensure_ascii=False, indent=1)


def _name(model: Any) -> str:
    return model if isinstance(model, str) else str(model.name_or_path or "a model in memory")
