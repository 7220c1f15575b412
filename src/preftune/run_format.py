"""What a run folder holds: the names of its files, and every key of its records and checkpoints.

Every release opens what an earlier one stored. A new key needs a default, for the files that lack it. Any
other change needs a new FORMAT_VERSION and a migration.
"""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from preftune.errors import PreftuneError, first_line

FORMAT_VERSION = 1

CONFIG_FILE = "config.yaml"
METRICS_FILE = "metrics.jsonl"
SAMPLES_FILE = "samples.jsonl"
LOGS = (METRICS_FILE, SAMPLES_FILE)
RECORD_FILE = "preftune.json"
VALUE_HEAD_FILE = "value_head.safetensors"
REPORT_FILE = "report.html"
SUMMARY_FILE = "summary.json"
"""Written last, so it marks a run as finished."""
HELD_OUT_FILE = "preftune_held_out.jsonl"
TRAINED_ON_FILE = "preftune_trained_on.npy"
"""These two have names that no file of the user's has, since a run may be written beside its data."""
SWEEP_FILE = "sweep.json"
TRIALS = "trials"
CHECKPOINTS = "checkpoints"
MERGED_BASE = "base"
"""The folder of the base model that an earlier adapter was merged into."""


MODEL_FILES = re.compile(
    r"README\.md|(adapter_model|value_head|model(-[0-9]+-of-[0-9]+)?)\.safetensors|model\.safetensors\.index\.json"
    r"|(config|adapter_config|generation_config|preftune|tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab)\.json"
    r"|chat_template\.jinja|(vocab|merges)\.txt|(tokenizer|spiece|sentencepiece\.bpe)\.model"
)
"""The model, its tokenizer and its card. None of them holds any data."""
_REPORT_SIGNATURE = b'<meta name="generator" content="preftune">'

Keys = dict[str, str]
"""The keys of a stored object, each with the field that it holds. A field may be renamed, a key never."""

# preftune.json
RECORD: Keys = {
    "method": "method",
    "feeding": "processor_config",
    "ranking": "ranking",
    "reference": "reference",
    "reference_revision": "reference_revision",
    "reference_base": "reference_base",
    "columns": "columns",
    "beta": "beta",
    "quantization": "quantization",
    "scorers": "scorers",
    "loss_function": "loss_function",
    "base_fingerprint": "base_fingerprint",
    "reference_fingerprint": "reference_fingerprint",
    "criterion_column": "criterion_column",
}
PROCESSOR_CONFIG: Keys = {
    "max_length": "max_length",
    "strings_as_turns": "strings_as_turns",
    "chat_template_kwargs": "chat_template_kwargs",
    "split_special_tokens": "split_special_tokens",
    "max_prompt_length": "max_prompt_length",
    "max_completion_length": "max_completion_length",
    "src_lang": "src_lang",
    "tgt_lang": "tgt_lang",
    "language_codes": "language_codes",
    "judge_template": "judge_template",
    "judge_labels": "judge_labels",
    "trained_on_messages": "trained_on_messages",
}
COLUMNS: Keys = {
    "names": "names",
    "prompt_template": "prompt_template",
    "prefixes": "prefixes",
    "prefix_column": "prefix_column",
}

# A checkpoint's resume/state.json
CHECKPOINT: Keys = {
    "format_version": "format_version",
    "outcome": "trainer_state",
    "learner": "optimizer",
    "course": "method_state",
    "options": "options",
    "inputs": "inputs",
    "models": "models",
    "max_batch_tokens": "max_batch_tokens",
    "trackers": "tracker_ids",
    "weights": "weights",
}
TRAINER_STATE: Keys = {
    "steps": "step",
    "seconds": "seconds",
    "tokens": "tokens",
    "shared_tokens": "shared_tokens",
    "evaluations": "evaluations",
    "best": "best",
    "since_logged": "since_logged",
    "unreviewed": "unlogged_metrics",
    "unlogged_samples": "unlogged_samples",
    "log_sizes": "log_sizes",
}
BEST_EVALUATION: Keys = {"step": "step", "figures": "metrics", "waited": "waited"}
METRIC_SUMS: Keys = {"sums": "sums", "weights": "counts"}
OPTIMIZER: Keys = {"counts": "counts", "scaler": "scaler", "moments": "moments"}
OFFLINE_STATE: Keys = {
    "reference": "ref_scores",
    "first_scores": "initial_eval_scores",
    "reference_tokens": "ref_tokens",
    "loss_code": "loss_fingerprint",
    "head": "head_facts",
    "first_replies": "initial_completions",
}
ONLINE_STATE: Keys = {
    "kl_weight": "kl_coef",
    "rewards_seen": "normalizer",
    "watch": "monitor",
    "first_replies": "initial_completions",
    "first_episodes": "initial_episodes",
    "first_rewards": "initial_rewards",
    "noted": "reward_notes",
    "scorers": "scorers",
    "asked": "prompts_seen",
    "rows": "rows",
}
NORMALIZER: Keys = {"count": "count", "mean": "mean", "squares": "squares"}
MONITOR: Keys = {"warnings": "warnings", "first": "first", "latest": "latest"}

# sweep.json, and `sweep` in the winner's summary
TRIAL: Keys = {
    key: key for key in ("options", "status", "reason", "metric", "value", "scores", "steps", "seconds")
}


def to_stored(keys: Keys, fields: Mapping[str, Any]) -> dict[str, Any]:
    key_of = {field: key for key, field in keys.items()}
    return {key_of[field]: value for field, value in fields.items()}


def from_stored(keys: Keys, stored: Mapping[str, Any]) -> dict[str, Any]:
    return {keys[key]: value for key, value in stored.items()}


def require_known_format(version: int, path: Path) -> None:
    if version > FORMAT_VERSION:
        raise PreftuneError(f"{path} was written by a newer preftune.", "Upgrade preftune.")


def read_mapping(path: Path) -> dict[str, Any]:
    try:
        content = (yaml.safe_load if path.suffix == ".yaml" else json.loads)(path.read_bytes())
        require_known_format(content.get("format_version", 0), path)
    except (OSError, ValueError, yaml.YAMLError, AttributeError, TypeError) as error:
        raise PreftuneError(f"cannot read {path}: {first_line(error)}.", "Restore it.") from None
    return content


REPLACED_WEIGHTS = "has other weights than in training"
"""How a warning says that a model no longer has its recorded fingerprint."""
TO_REPEAT = "# To repeat this run:"
"""How a run's config.yaml begins."""
OPTIONS_OF_EARLIER_RUNS = {"sanity_checks": False, "split_column": "none", "split_clusters": False}
"""For a run whose config.yaml lacks one of these, the value that reads its data as it was read then."""
OPTIONS_OF_THE_INPUTS = (
    "tokenizer",
    "chat_template",
    "chat_template_kwargs",
    "split_special_tokens",
    "max_length",
    "max_prompt_length",
)
"""With a run's values of these, its start gets its inputs as it did in the run."""


def method_of(recipe: Path) -> str:
    """That of the run which wrote it, as its first line says."""
    named = re.match(rb"#.* preftune (\w+) --config", recipe.read_bytes())
    return named[1].decode() if named else ""


def run_folder_of(model: object) -> Path | None:
    """Of a model that is a run, one of its checkpoints, or the object that a run returned."""
    name = model if isinstance(model, str) else getattr(model, "name_or_path", "")
    path = Path(name).expanduser()
    folder = path.parent.parent if path.parent.name == CHECKPOINTS else path
    return folder if name and (folder / CONFIG_FILE).is_file() and method_of(folder / CONFIG_FILE) else None


def is_a_report(path: Path) -> bool:
    """Such a page holds nothing that cannot be made again, so it may be replaced."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return _REPORT_SIGNATURE in file.read(200)
