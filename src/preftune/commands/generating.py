"""`generate`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from itertools import starmap
from typing import TYPE_CHECKING, Any

from preftune.commands.journal import Journal, job_of, journal_of
from preftune.commands.rows import RowOutput
from preftune.config.decoding import GenerateOptions
from preftune.console import count, say
from preftune.data.cells import column_value
from preftune.data.examples import Example, Opening, Row
from preftune.data.splits.choosing import inference_split
from preftune.data.splits.split import Split
from preftune.models.loading.record import saved_columns

if TYPE_CHECKING:
    from preftune.evaluation.policy import PolicyGenerator
    from preftune.rewards.combined import CombinedReward


def main(options: GenerateOptions) -> Iterator[dict[str, Any]] | dict[str, Any]:
    """Every row comes back, in order, once for each completion that is kept. A dropped row has nulls."""
    output = RowOutput(options.output, options.column_prefix)
    saved = saved_columns(options.model, options.model_revision)
    if options.prompt is not None:
        column = saved and not options.prompt_template and saved.only_column
        options = replace(options, prompt=None, data=[{column or "prompt": options.prompt}])
    split = inference_split(options, (Example, Opening), saved)
    columns = _new_columns(options, split)
    output.require_free(columns, split.rows)

    from preftune.evaluation.policy import PolicyGenerator

    policy = PolicyGenerator.of(options, split)
    split.row_log.report("data")
    reward = reward_for(policy, split)
    if options.dry_run:
        return forecast_of(policy, reward, options.num_samples)

    def written() -> Iterator[dict[str, Any]]:
        with journal_for(output, policy, reward, resume=options.resume) as journal:
            entries = continued(policy, reward, journal, range(len(split.rows)))
            rows = _completions(entries, policy, split.rows, columns, options)
            yield from output.write(starmap(output.extended, rows))

    return written()


def reward_for(policy: PolicyGenerator, split: Split) -> CombinedReward | None:
    from preftune.rewards.loading import load_rewards

    options = policy.options
    if not options.reward_count:
        return None
    return load_rewards(options, split.columns, policy.examples, options.num_samples, dry_run=options.dry_run)


def forecast_of(
    policy: PolicyGenerator, reward: CombinedReward | None, each: int, times: int = 1
) -> dict[str, Any]:
    from preftune.rewards.api.reward import api_judge_in

    judge = api_judge_in(reward)
    assert judge
    return {"dry_run": {"judge": judge.forecast(policy.examples, each, policy.budgets[-1], times)}}


def journal_for(
    output: RowOutput, policy: PolicyGenerator, reward: CombinedReward | None, *, resume: bool
) -> AbstractContextManager[Journal]:
    """A function is known by its name alone, since mending it is a likely reason to continue."""
    rewards = reward.identities if reward else None
    job = partial(job_of, policy.options, policy.scorer.model, policy.prompts.items(), rewards)
    return journal_of(output.path, job, resume=resume)


def continued(
    policy: PolicyGenerator, reward: CombinedReward | None, journal: Journal, numbers: Sequence[int]
) -> Iterator[dict[str, Any]]:
    """The completions to each of these rows: those in the journal, and then new ones."""
    from preftune.rewards.api.reward import api_judge_in

    scorers = reward.scorers if reward else []
    if stale := sum(entry["scorers"] != scorers for entry in journal.earlier()):
        say(
            "note",
            f"a reward function has changed, so the completions to {count(stale, 'prompt')} are scored again",
        )
    for entry in journal.earlier():
        if reward and entry["replies"] and entry["scorers"] != scorers:
            entry["replies"] = policy.rescored(entry["row"], entry["replies"], reward)
        yield entry | {"scorers": scorers}
    for number, completions in policy.generate(numbers[journal.done :], reward):
        kept = [{key: value for key, value in own.items() if key != "prompt"} for own in completions]
        yield journal.add({"row": number, "scorers": scorers, "replies": kept})
    if own := api_judge_in(reward):
        own.judge.conclude()


def _new_columns(options: GenerateOptions, split: Split) -> list[str]:
    has_prompt = split.columns.makes_prompt or any(
        column_value(row, split.columns.column_of("prompt")) is not None for row in split.rows
    )
    wanted = {
        "prompt": bool(options.prompt_tokens) or not has_prompt,
        "sample": options.num_samples > 1 and (options.keep_all or not options.reward_count),
        "completion": True,
        "finished": True,
        "turns": options.has_episodes,
        "reward": options.reward_count > 0,
        "rewards": options.reward_count > 1,
    }
    return [name for name in wanted if wanted[name]]


def _completions(
    entries: Iterator[dict[str, Any]],
    policy: PolicyGenerator,
    rows: Sequence[Row],
    columns: list[str],
    options: GenerateOptions,
) -> Iterator[tuple[Row, dict[str, Any]]]:
    generated = truncated = 0
    for entry in entries:
        number, completions = entry["row"], entry["replies"]
        if completions and "prompt" in columns:
            completions = [own | {"prompt": policy.prompts[number].example.prompt} for own in completions]
        if completions and options.reward_count and not options.keep_all:
            completions = [
                max(completions, key=lambda own: -math.inf if own["reward"] is None else own["reward"])
            ]
        for completion in completions or [{}]:
            generated, truncated = (
                generated + bool(completion),
                truncated + (completion.get("finished") is False),
            )
            yield rows[number], {name: completion.get(name) for name in columns}
    if truncated:
        limits = "--max_new_tokens" + " and --max_turns" * options.has_episodes
        say("note", f"the budget truncated {truncated:,} of {count(generated, 'completion')}; see {limits}")
