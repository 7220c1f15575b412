"""Find the checkpoint to resume from, and check that the run is still the one that was begun."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any

from xxhash import xxh3_64

from preftune.config.importing import name_of
from preftune.config.judging import API_JUDGE_OPTIONS
from preftune.config.recipes import as_recipe
from preftune.config.rollouts import ServerOptions
from preftune.config.running import HubOptions, ScaleOptions, TrackerOptions
from preftune.console import quote, say
from preftune.data.examples import Labelled, Pair
from preftune.data.trees import Item
from preftune.distributed import Distributed
from preftune.errors import PreftuneError
from preftune.methods.base import BaseMethod
from preftune.models.loading.weights import fingerprint
from preftune.models.scoring.scorer import Scorer
from preftune.run_format import CONFIG_FILE, OPTIONS_OF_EARLIER_RUNS, SUMMARY_FILE, read_mapping
from preftune.training.checkpoints import CheckpointManager, State, read_state
from preftune.training.folder import RunFolder

_KNOWN_BY_CONTENT = {
    *("model", "base_model", "model_revision", "tokenizer", "ref_model", "reward_model", "reward_function"),
    *("judge", "data", "eval_data", "dataset_revision", "chat_template", "tools", *API_JUDGE_OPTIONS),
}
_ONLY_ROUNDING = {
    *("max_batch_tokens", "fast_path", "attn_implementation", "use_cpu"),
    *("gradient_checkpointing", "torch_compile"),
}
_NO_EFFECT = {
    *(
        field.name
        for part in (HubOptions, ScaleOptions, ServerOptions, TrackerOptions)
        for field in fields(part)
    ),
    *("output_dir", "save_strategy", "save_steps", "save_minutes", "save_total_limit", "logged_samples"),
    *("trust_remote_code", "remove_unused_columns", "tool_timeout"),
}
FREE_TO_CHANGE = _ONLY_ROUNDING | _NO_EFFECT
_KNOWN_BY_NAME = ("loss_function", "method", "environment")
"""Their files may move, and be mended."""
_INTERVALS = {"logging_steps", "eval_strategy", "eval_steps"}
_REMEDY = "Resume it as it was, or start a new run from one of its checkpoints with --model."


@dataclass
class ResumePoint:
    """The beginning of a run, or one of its checkpoints."""

    describe_inputs: Callable[[], dict[str, Any]]
    checkpoint: Path | None = None
    state: State = field(default_factory=dict)
    models: dict[str, str] = field(default_factory=dict)
    max_batch_tokens: int | None = None
    """As far as the run had lowered it, unless another is asked for now."""

    @cached_property
    def inputs(self) -> dict[str, Any]:
        """Digests of the data and the rewards. They take a pass over the rows, so they are made late."""
        return self.describe_inputs()

    def require_same(self, name: str, mark: str) -> None:
        """Of a model's fingerprint, which later checkpoints then hold too."""
        if self.checkpoint:
            require_same_inputs({name: mark}, {name: self.models.get(name)}, self.checkpoint.parent.parent)
        self.models[name] = mark

    def check_reference(self, reference: Scorer | None) -> Scorer | None:
        self.require_same("the reference", fingerprint(reference.model) if reference else "")
        return reference


@contextmanager
def find_resume_point(
    folder: RunFolder,
    method: BaseMethod,
    distributed: Distributed,
    describe_inputs: Callable[[], dict[str, Any]],
) -> Iterator[ResumePoint]:
    """Nothing in the folder is changed yet. If it holds a run, no other job can take it meanwhile."""
    resume = ResumePoint(describe_inputs)
    try:
        if folder.resuming:
            distributed.on_main(folder.lock)
            _find_checkpoint(resume, folder, method, distributed)
        elif method.resume:
            say("note", f"{folder.path} holds no run to resume, so a new one starts")
        yield resume
    finally:
        folder.unlock()


def _find_checkpoint(
    resume: ResumePoint, folder: RunFolder, method: BaseMethod, distributed: Distributed
) -> None:
    checkpoints = CheckpointManager(folder.path, method, distributed)
    if not folder.finished and (step := distributed.on_main(checkpoints.latest_good)) is not None:
        resume.checkpoint, resume.state = checkpoints.at(step), read_state(checkpoints.at(step))
        resume.models = resume.state["models"]
    # A checkpoint has a copy of the options, since config.yaml may have been edited.
    options = resume.state.get("options") or read_mapping(folder.path / CONFIG_FILE)
    require_same_options(method, as_recipe(method)[0], options, folder.path, finished=folder.finished)
    record = read_mapping(folder.path / SUMMARY_FILE) if folder.finished else resume.state
    if inputs := record.get("inputs"):
        require_same_inputs(resume.inputs, {"the rewards": None} | inputs, folder.path)
    if resume.checkpoint:
        if method.max_batch_tokens == options["max_batch_tokens"]:
            resume.max_batch_tokens = resume.state["max_batch_tokens"]
        say("resuming", f"from {resume.checkpoint}")
    elif not folder.finished:
        say("resuming", f"{folder.path} has no checkpoint, so the run starts again")


def require_same_options(
    method: BaseMethod, recipe: dict[str, Any], earlier: dict[str, Any], folder: Path, *, finished: bool
) -> None:
    """Both recipes are resolved. A finished run's models are not loaded again, so there their names count."""
    defaults = {field.name: field.default for field in fields(method)} | OPTIONS_OF_EARLIER_RUNS
    free = _KNOWN_BY_CONTENT | FREE_TO_CHANGE | (set() if method.tracks_the_best else _INTERVALS)
    free -= {"model", "ref_model"} if finished else set()
    recipe, earlier = (
        own | {name: name_of(own[name]) for name in _KNOWN_BY_NAME if own.get(name)}
        for own in (recipe, earlier)
    )
    changes = [
        f"--{name} was {quote(was)} and is now {quote(value)}"
        for name, value in recipe.items()
        if name not in free and (was := earlier.get(name, defaults[name])) != json.loads(json.dumps(value))
    ]
    if changes:
        raise PreftuneError(f"{folder} cannot be resumed with other options: {'; '.join(changes)}.", _REMEDY)


def require_same_inputs(now: dict[str, Any], earlier: dict[str, Any], folder: Path) -> None:
    if changed := [name for name in earlier if now.get(name) != earlier[name]]:
        again = (
            " A model in memory has been trained since, so load it again." if "the model" in changed else ""
        )
        raise PreftuneError(
            f"{folder} cannot be resumed: this is not {' nor '.join(changed)} that it began with.",
            _REMEDY + again,
        )


def input_digests(
    method: BaseMethod, dataset: Sequence[Item], eval_dataset: Sequence[Item], rewards: list[str]
) -> dict[str, Any]:
    """What a resumed run must have in common with the one that was begun, besides its options."""
    parts = {"the training data": dataset, "the held-out data": eval_dataset}
    digests = {name: _digest(items, whole_rows=method.reads_columns) for name, items in parts.items()}
    return digests | ({"the rewards": rewards} if rewards else {})


def _digest(items: Sequence[Item], *, whole_rows: bool) -> str:
    """Of all that training sees of them, in their order. It is stored in checkpoints, so it must not change.

    A reward function may read any column, and so `whole_rows` takes those in too.
    """
    digest, strata = xxh3_64(), dict[str, int]()
    for item in items:
        example = item.example
        facts = [
            strata.setdefault(example.stratum, len(strata)),
            example.good
            if isinstance(example, Labelled)
            else example.margin
            if isinstance(example, Pair)
            else None,
            [[len(tree.prefix), *map(len, tree.branches)] for tree in item.trees],
            example.row.values if whole_rows else None,
        ]
        digest.update(json.dumps(facts, default=_steady).encode())
        for tree in item.trees:
            digest.update(tree.prefix.tobytes())
            for branch in tree.branches:
                digest.update(branch.ids.tobytes() + branch.scored.tobytes())
    return digest.hexdigest()


def _steady(value: Any) -> Any:
    """An object's own text may hold its address, which differs from run to run."""
    return value.tolist() if hasattr(value, "tolist") else type(value).__name__
