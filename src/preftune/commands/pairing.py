"""`pairs`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from preftune.commands.generating import continued, forecast_of, journal_for, reward_for
from preftune.commands.journal import Journal
from preftune.commands.rows import RowOutput
from preftune.config.decoding import PairsOptions
from preftune.data.examples import Demonstration, Example, Labelled, Opening, Pair
from preftune.data.layouts.columns import require_column
from preftune.data.pairing import PairMaker
from preftune.data.splits.choosing import inference_split
from preftune.models.loading.record import saved_columns


def main(options: PairsOptions) -> Iterator[dict[str, Any]] | dict[str, Any]:
    output = RowOutput(options.output)
    saved = saved_columns(options.model, options.model_revision)
    answered = not (options.reward_count or options.reference_column or options.prompt_tokens)
    kinds = (Pair, Labelled, Demonstration, Example) if answered else (Example, Opening)
    split = inference_split(replace(options, pairing=None), kinds, saved, richest=answered)
    for column in options.keep_columns or []:
        require_column(split.rows, column, "--keep_columns")
    maker = PairMaker(options, split)

    from preftune.evaluation.policy import PolicyGenerator

    policy = PolicyGenerator.of(options, split)
    reward = reward_for(policy, split)
    if options.dry_run:
        return forecast_of(policy, reward, options.num_samples)

    def rows(journal: Journal) -> Iterator[dict[str, Any]]:
        for entry in continued(policy, reward, journal, list(policy.prompts)):
            yield from maker.pairs(policy.prompts[entry["row"]].example, entry, policy.spec.processor.config)
        maker.conclude(kept=output.path is not None)

    def written() -> Iterator[dict[str, Any]]:
        with journal_for(output, policy, reward, resume=options.resume) as journal:
            yield from output.write(rows(journal))

    return written()
