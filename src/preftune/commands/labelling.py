"""`label`."""

import secrets
import socket
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from ipaddress import ip_address
from pathlib import Path
from statistics import median
from typing import Any

from preftune.config.judging import is_an_api_judge
from preftune.config.labelling import LabelOptions
from preftune.config.serving import API_KEY, LoadOptions, api_key
from preftune.console import console_settings, say
from preftune.data.cells import plain
from preftune.data.labelling.rubric import read_rubric
from preftune.data.labelling.tasks import Task, read_tasks
from preftune.data.labelling.vote_file import VoteFile
from preftune.data.labelling.votes import (
    COLUMNS,
    Values,
    comparison_in,
    rows_of_comparison,
    vote_row,
    winner_of,
)
from preftune.data.layouts.sampled import RATER_KIND, SCORED_BY
from preftune.data.row_log import RowLog
from preftune.errors import PreftuneError
from preftune.kinds import Metrics
from preftune.naming import short_name
from preftune.outputs import as_line, locked, require_new, require_writable, writing, written_whole
from preftune.progress import progress
from preftune.rewards.api.judge import ApiJudge
from preftune.web.listening import is_local, listen, serve, url_of

_TASKS_AT_A_TIME = 128


def main(options: LabelOptions) -> Metrics:
    output = Path(options.output).expanduser()
    if clashes := COLUMNS & set(map(plain, options.keep_columns or [])):
        raise PreftuneError(f"--keep_columns names {min(clashes)}, which is written anyway.", "Remove it.")
    if options.judge is None:
        return _by_people(options, output)
    require_new(output)
    judge = ApiJudge(str(options.judge), options) if is_an_api_judge(options.judge) else None
    tasks, row_log = _tasks(options)
    # A ranking picks close rivals, which would bias a win rate between two models.
    tasks = [own for task in tasks for own in (task.in_pairs() if task.has_several_models else [task])]
    if judge and options.dry_run:
        return {"dry_run": {"judge": judge.forecast((task.example, task.completions) for task in tasks)}}
    verdicts: Counter[str] = Counter()
    with written_whole(output) as file:
        for task, verdict in _of_an_api_judge(judge, tasks) if judge else _of_a_local_judge(options, tasks):
            file.write(as_line(vote_row(task, verdict, options.keep_columns or [])))
            verdicts[_in_a_word(verdict)] += 1
        usage = {"judge": judge.conclude(), "share_a": judge.share_a} if judge else {}
    summary = {"model_labelled_by": str(options.judge), "votes": dict(sorted(verdicts.items()))} | usage
    return summary | {"output": str(output), "rows": row_log.as_dict()}


def _tasks(options: LabelOptions) -> tuple[list[Task], RowLog]:
    comparison = comparison_in(options.data)
    tasks, row_log = read_tasks(
        replace(options, data=rows_of_comparison(comparison)) if comparison else options
    )
    row_log.report("data")
    return tasks, row_log


def _in_a_word(verdict: Values) -> str:
    if "winner" in verdict:
        return verdict["winner"] or "no verdict"
    if "score" in verdict:
        return "no verdict" if verdict["score"] is None else f"score {verdict['score']:2}"
    return {True: "good", False: "bad", None: "no verdict"}[verdict["label"]]


def _of_an_api_judge(judge: ApiJudge, tasks: list[Task]) -> Iterator[tuple[Task, Values]]:
    """Of several completions, each comparison that their ranking takes is a vote."""
    rater = {"rater": judge.name, RATER_KIND: "model", SCORED_BY: judge.scorer}

    def votes_on(task: Task) -> list[tuple[Task, Values]]:
        if len(task.candidates) == 1:
            score = judge.score(task.example, *task.completions)
            return [(task, {"score": score.value, **_why(score.reason, score.problem), **rater})]
        votes = []
        for places, verdict in judge.rank(task.example, task.completions).verdicts.items():
            first, second = verdict.orders or (0, 1)
            own = {"winner": winner_of(verdict.result), "certainty": 1 - abs(first - second)}
            votes.append((task.between(*places), own | _why(verdict.reason, verdict.problem) | rater))
        return votes

    return (vote for votes in judge.map(votes_on, tasks) for vote in votes)


def _why(reason: str, problem: str | None) -> Values:
    return {"problem": problem} if problem else {"reason": reason}


def _of_a_local_judge(options: LabelOptions, tasks: list[Task]) -> Iterator[tuple[Task, Values]]:
    from preftune.models.loading.weights import fingerprint

    if len(tasks[0].candidates) == 1:
        raise PreftuneError(
            "a local judge compares completions, and each prompt has one.",
            "Generate several with --num_samples, or use `preftune score` with a reward model.",
        )
    scorer, name = _loaded(options.judge, options), short_name(options.judge, "judge")
    rater = {"rater": name, RATER_KIND: "model", SCORED_BY: f"{name}@{fingerprint(scorer.model)}"}
    pairs = [pair for task in tasks for pair in task.in_pairs()]
    for pair, (first, second) in zip(pairs, _scores(scorer, pairs), strict=True):
        winner = winner_of(0.5 + (first > second) - (first < second))
        yield pair, {"winner": winner, "certainty": abs(first - second)} | rater


def _loaded(model: Any, options: LabelOptions) -> Any:
    from preftune.evaluation.loaded import LoadedScorer, spec_to_load

    own = LoadOptions(
        model=model,
        reward_label=options.reward_label,
        criterion_weights=options.criterion_weights,
        trust_remote_code=options.trust_remote_code,
    )
    if (spec := spec_to_load(own)).role == "policy":
        raise PreftuneError(
            f"{model} is neither a judge nor a reward model.",
            "To have a chat model judge, serve it, and name it as --judge openai:MODEL.",
        )
    return LoadedScorer(spec, own)


def _scores(scorer: Any, tasks: list[Task]) -> Iterator[list[float]]:
    with progress("scoring", len(tasks)) as advance:
        for start in range(0, len(tasks), _TASKS_AT_A_TIME):
            part = tasks[start : start + _TASKS_AT_A_TIME]
            yield from scorer.score_together([scorer.prepare(own.example, own.completions) for own in part])
            advance(len(part), "")


def _with_certainties(tasks: list[Task], options: LabelOptions) -> list[Task]:
    """The gap between a pair's two scores, or a single completion's distance from the median."""
    scores = list(_scores(_loaded(options.reward_model, options), tasks))
    middle = median(own[0] for own in scores)
    gaps = (abs(own[0] - (own[1] if len(own) > 1 else middle)) for own in scores)
    return [replace(task, certainty=gap) for task, gap in zip(tasks, gaps, strict=True)]


def _by_people(options: LabelOptions, output: Path) -> Metrics:
    rubric = read_rubric(options.rubric)
    require_writable(output.parent, "--output")
    with writing(output):
        output.parent.mkdir(parents=True, exist_ok=True)
    remedy = "Open the page that it serves, or choose another --output."
    with locked(output, remedy), listen(options.host, options.port, "the page") as listener:
        from preftune.web.label_queue import LabelQueue
        from preftune.web.label_server import make_app

        file, (tasks, row_log) = VoteFile(output), _tasks(options)
        tasks = [pair for task in tasks for pair in task.in_pairs()]
        queue = LabelQueue(
            _with_certainties(tasks, options) if options.reward_model else tasks, file, options
        )
        token, is_open = api_key() or secrets.token_urlsafe(16), is_local(listener) and not api_key()
        app = make_app(queue, rubric, token, open_locally=is_open)
        query = "" if is_open else f"/?token={f'${API_KEY}' if api_key() else token}"
        serve(app, listener, lambda: _announce(listener, query))
    verdicts = Counter(_in_a_word(vote.row.values).replace("no verdict", "skipped") for vote in file.votes)
    summary = {"votes": dict(sorted(verdicts.items()))} | queue.progress()
    return summary | {"output": str(output), "rows": row_log.as_dict()}


def _announce(listener: socket.socket, query: str) -> None:
    """Even with --quiet, since there is no other way to the page."""
    everywhere = ip_address(listener.getsockname()[0]).is_unspecified
    url = url_of(listener, socket.gethostname() if everywhere else None)
    with console_settings(quiet=False):
        say("label", f"open {url}{query}\nEach vote is saved at once. Ctrl-C stops the page.")
