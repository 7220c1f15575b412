"""A whole run, from examples to a saved model. All that can be refused is refused before training."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_64_hexdigest

from preftune.console import count, say
from preftune.data.clusters import clusters_of
from preftune.data.examples import Demonstration
from preftune.data.lazy import Lazy
from preftune.data.processors.prompts import encode_prompts
from preftune.data.splits.overlap import hashes_of, stored_hashes
from preftune.data.splits.split import Split
from preftune.data.splits.stored import tokenised
from preftune.data.trees import Item
from preftune.evaluation.intervals import count_of, smallest_gain
from preftune.evaluation.verdicts import FEWEST_CLUSTERS
from preftune.evaluation.word_baseline import MOST_ROWS, describe_labels
from preftune.generation.local_sampler import make_local_sampler
from preftune.generation.server_sampler import sampler_factory
from preftune.methods.base import BaseMethod
from preftune.methods.online import OnlineMethod
from preftune.methods.reward import Reward
from preftune.models.devices import choose_compute
from preftune.models.loading.locating import locate
from preftune.models.loading.spec import ModelSpec
from preftune.models.loading.weights import load_trained
from preftune.rewards.loading import load_rewards
from preftune.run_format import REPORT_FILE, SUMMARY_FILE, read_mapping
from preftune.training.dry_run import dry_run, with_a_copy_of_the_model
from preftune.training.engines.runtime import as_launched
from preftune.training.folder import RunFolder
from preftune.training.online_trainer import OnlineTrainer
from preftune.training.result import Run
from preftune.training.resuming import ResumePoint, find_resume_point, input_digests
from preftune.training.reward_trainer import RewardTrainer, with_its_heads
from preftune.training.saving.uploading import open_repository, upload
from preftune.training.setup import RunSetup
from preftune.training.signals import deferred_signals, exit_for
from preftune.training.trainer import Trainer


@torch.inference_mode(False)
@torch.enable_grad()
def run_training(
    method: BaseMethod, train: Split, held_out: Split | None, folder: RunFolder, **facts: Any
) -> Run:
    """`facts` join the summary."""
    trainer = make_trainer(
        with_a_copy_of_the_model(method) if method.dry_run else method, train, held_out, folder
    )
    method, distributed = trainer.method, trainer.distributed
    _say_what_can_be_shown(held_out, trainer.eval_dataset)
    if method.dry_run:
        return dry_run(trainer)

    with resume_point_of(trainer) as resume:
        repository = (
            distributed.on_main(lambda: open_repository(method, folder.path)) if method.push_to_hub else None
        )
        if folder.finished:
            result = _finished_run(method, trainer.spec, folder.path)
        else:
            with closing(trainer.setup(resume)), deferred_signals() as signals:
                trainer.train(signals)
                result = trainer.save(_data_facts(train, held_out) | _baselines(train) | facts)
            if caught := max(distributed.gather(signals.caught)):  # it came in the last step
                say("stopped", f"the run has finished, and is saved in {folder.path}")
                exit_for(caught)
        if repository:
            distributed.on_main(
                lambda: upload(folder.path, repository, "Add --resume to try the upload again.")
            )
    return result


def make_trainer(method: BaseMethod, train: Split, held_out: Split | None, folder: RunFolder) -> Trainer:
    """With its rows tokenised, its options resolved and its rewards loaded, but not yet its model."""
    method = as_launched(method)
    forms = train.forms | (held_out.forms if held_out else set())
    run = RunSetup.of(method, forms, train.columns, folder)
    trained_on = np.union1d(hashes_of(train.keys), stored_hashes(method.model))
    run = replace(run, scorers=train.row_log.scorers, trained_on=trained_on)
    if isinstance(method, Reward):
        run = replace(run, spec=with_its_heads(run.spec, method, train.examples))
    dataset = _tokenise(method, run, train, training=True)
    eval_dataset = _tokenise(method, run, held_out, training=False) if held_out else []
    method = run.resolve(method.with_data_defaults(dataset))
    if isinstance(method, OnlineMethod):
        both, budget = [dataset, eval_dataset], method.max_new_tokens or 0
        make_sampler = (
            make_local_sampler
            if folder.finished
            else sampler_factory(method, run.spec, both, budget, trains=True)
        )
        prompts = [prompt.example for prompt in (*dataset, *eval_dataset)]
        reward = load_rewards(
            method,
            run.columns,
            prompts,
            method.completions_per_prompt,
            run.distributed,
            dry_run=method.dry_run,
        )
        return OnlineTrainer(method, run, dataset, eval_dataset, make_sampler, reward)
    if isinstance(method, Reward):
        return RewardTrainer(method, run, dataset, eval_dataset, make_local_sampler)
    scorer = None
    if options := method.verdict_rewards:
        prompts = [item.example for item in eval_dataset]
        scorer = load_rewards(options, run.columns, prompts, 2, run.distributed, dry_run=method.dry_run)
    return Trainer(method, run, dataset, eval_dataset, make_local_sampler, scorer)


def resume_point_of(trainer: Trainer) -> AbstractContextManager[ResumePoint]:
    rewards = trainer.reward.identities if trainer.reward else []
    inputs = partial(input_digests, trainer.method, trainer.dataset, trainer.eval_dataset, rewards)
    return find_resume_point(trainer.folder, trainer.method, trainer.distributed, inputs)


def _say_what_can_be_shown(held_out: Split | None, items: Sequence[Item]) -> None:
    if not held_out:
        say("note", "nothing is held out, so there will be no verdict; see --eval_fraction and --eval_data")
        return
    clusters = min(count_of(clusters_of(held_out.keys)), held_out.clusters or len(held_out.keys))
    rows = f"{count(len(held_out.keys), 'row')} in {count(clusters, 'independent cluster')}"
    if clusters < FEWEST_CLUSTERS:
        say("held out", f"{rows}, too few for a verdict, which takes {FEWEST_CLUSTERS}; see --eval_fraction")
    elif type(items[0].example) is Demonstration:
        say("held out", rows)
    else:
        gain = f"{100 * smallest_gain(clusters):.0f}"
        say("held out", f"{rows}, enough to show a gain of about {gain} points in accuracy or win rate")


def _data_facts(train: Split, held_out: Split | None) -> dict[str, Any]:
    remarks = train.row_log.remarks | (held_out.row_log.remarks if held_out else {})
    return {
        "rows": train.row_log.as_dict(),
        "eval_rows": held_out.row_log.as_dict() if held_out else None,
        **({"held_out_overlap": held_out.overlap} if held_out and any(held_out.overlap.values()) else {}),
        **({"held_out_clusters": held_out.clusters} if held_out and held_out.clusters else {}),
        **({"held_out_digest": xxh3_64_hexdigest(hashes_of(held_out.keys).tobytes())} if held_out else {}),
        "data_warnings": [text for text, label in remarks.items() if label in ("warning", "check")],
    }


def _baselines(train: Split) -> dict[str, Any]:
    size = len(train.examples)
    places = np.sort(np.random.default_rng(0).choice(size, min(size, MOST_ROWS), replace=False))
    found = describe_labels([train.examples[place] for place in places.tolist()], train.row_log.unused)
    return {"baselines": found} if found else {}


def _tokenise(method: BaseMethod, run: RunSetup, split: Split, *, training: bool) -> Sequence[Item]:
    row_log, processor = split.row_log, run.spec.processor
    items: Sequence[Item]
    if isinstance(method, OnlineMethod):
        items = encode_prompts(split.examples, row_log, processor, method, method.seed, run.conversation.pose)
    else:
        assert isinstance(split.examples, Lazy)
        settings = {"drop_overlong": method.overlong == "drop", "training": training}
        selection = method.selection_key()
        items = tokenised(split.examples, row_log, processor, method.select, selection, **settings)
    row_log.report("train" if training else "eval")
    return (
        method.prepare_dataset(items, processor)
        if training
        else [*method.prepare_dataset([*items], processor)]
    )


def _finished_run(method: BaseMethod, spec: ModelSpec, path: Path) -> Run:
    say("note", f"{path} has finished, so there is nothing to resume")
    info = locate(
        str(path), None, method.trust_remote_code, str(method.base_model) if method.base_model else None
    )
    spec = replace(spec, info=info)
    model = load_trained(info, spec, method, choose_compute(method))
    return Run(path, read_mapping(path / SUMMARY_FILE), model, spec.tokenizer, path / REPORT_FILE)
