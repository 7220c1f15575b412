"""A run as one stand-alone model, and how far that moved its scores."""

from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from preftune.config.inference import ExportOptions
from preftune.console import quote, say
from preftune.data.examples import Demonstration, Labelled, Pair
from preftune.data.splits.choosing import inference_split
from preftune.data.splits.split import Split
from preftune.errors import PreftuneError
from preftune.evaluation.evaluator import Evaluator
from preftune.kinds import Ranking
from preftune.models.devices import choose_compute
from preftune.models.loading.adapters import merged
from preftune.models.loading.info import unwrap
from preftune.models.loading.locating import locate, locate_model
from preftune.models.loading.quantizing import stays_quantized
from preftune.models.loading.record import Record, saved_columns
from preftune.models.loading.spec import ModelSpec
from preftune.models.loading.tokenizer import load_tokenizer
from preftune.models.loading.weights import load_trained, say_if_draft_layers_lost
from preftune.models.scoring.value_head import say_if_value_head_unused
from preftune.outputs import write_folder
from preftune.training.saving.card import exported_card
from preftune.training.saving.saver import Saver

_PROBES = [
    {"prompt": "Name a colour that you like.", "chosen": " Blue, since it is calm.", "rejected": " No."},
    {"prompt": "The kettle is", "chosen": " hot, so take care.", "rejected": " a kind of small bird."},
    {"prompt": "Is the station far from here?", "chosen": " It is a short walk.", "rejected": " Go away."},
]


def export(options: ExportOptions, target: Path) -> tuple[dict[str, Any], ModelSpec]:
    """Both sides are scored in float32, so that only the weights differ."""
    exact = replace(options, dtype="float32", bf16=False, fp16=False)
    split = _rows(exact)
    _require_fitting(split, exact)
    evaluator = Evaluator.of(exact, split)
    spec, info = evaluator.spec, evaluator.spec.info
    if options.to != "folder" and (spec.role != "policy" or info.family != "decoder"):
        raise PreftuneError(
            f"--to {options.to} is for a decoder that generates text, which {info.name} is not.",
            "Remove --to.",
        )
    if options.to != "folder" and info.record and info.record.columns.makes_prompt:
        say("warning", f"its clients will have to make prompts as in training: {info.record.columns}")
    if (
        options.to != "ollama"
        and spec.role == "policy"
        and (variables := spec.processor.config.chat_template_kwargs)
    ):
        say(
            "warning",
            f"its clients will have to pass the chat_template_kwargs of its training: {quote(variables)}",
        )
    if options.merge_into == "original" and stays_quantized(info):
        raise PreftuneError(
            f"{info.weights[0]} comes quantised, so it has no original weights.",
            "Remove --merge_into, or name its unquantised release with --base_model.",
        )
    if options.merge_into and not spec.is_quantized:
        raise PreftuneError(
            f"--merge_into is given, but {info.name} was not trained quantised.", "Remove it."
        )
    if spec.quantization and info.adapter is None:
        raise PreftuneError("an export is not quantised.", "Remove --load_in_4bit or --load_in_8bit.")
    before = replace(evaluator).scores()  # on a copy, which lets go of its weights

    base = options.merge_into or ("dequantized" if spec.is_quantized else "original")
    if info.adapter:
        say_if_draft_layers_lost(info)
    if info.record:  # of any other model, scoring has said so
        say_if_value_head_unused(info)
    _write(target, spec, base, options, exact)
    into = (
        {"base": info.weights[0], "weights": base, "quantization": spec.quantization}
        if info.adapter
        else None
    )
    moved = (_scores_of(target, evaluator) - before).abs()
    return {
        "output_dir": str(target),
        "merged_into": into,
        "scores": moved.numel(),
        "mean_change": float(moved.mean()),
        "largest_change": float(moved.max()),
        "mean_size": float(before.abs().mean()),
    }, spec


def _write(target: Path, spec: ModelSpec, base: str, options: ExportOptions, exact: ExportOptions) -> None:
    model = _whole(spec if base == "dequantized" else replace(spec, quantization=None), exact)
    model.to(getattr(torch, "float32" if options.precision == "auto" else options.precision))
    ranking: Ranking = (
        "verdict" if spec.role == "judge" else "reward" if spec.role == "reward" else "likelihood"
    )
    record = spec.info.record or Record("export", spec.processor.config, ranking)
    if spec.is_quantized:  # its reference was the quantised base, which is not how it is loaded now
        record = replace(record, quantization=None, reference=None, reference_base=None)

    def write(draft: Path) -> None:
        Saver(model, spec, record).save(draft)
        (draft / "README.md").write_text(exported_card(spec, base), encoding="utf-8")

    write_folder(target, write, rescue=False)


def _rows(options: ExportOptions) -> Split:
    kinds = (Pair, Labelled, Demonstration)
    if options.data is None:
        return inference_split(replace(options, data=_PROBES), kinds)
    split = inference_split(options, kinds, saved_columns(options.model, options.model_revision))
    split.limit(options.max_eval_rows, seed=0)
    return split


def _require_fitting(split: Split, options: ExportOptions) -> None:
    """The rows are only to measure with. Messages would add ChatML to a model that has no template."""
    info = locate_model(options)
    if (
        options.data is None
        and info.record
        and (needed := info.record.processor_config.language_columns)
        and not options.src_lang
    ):
        raise PreftuneError(
            f"{info.name} takes its language from the column {needed[0]}.", "Give --data with such rows."
        )
    if (
        list in split.forms
        and info.family == "decoder"
        and not load_tokenizer(info, options.tokenizer).chat_template
    ):
        raise PreftuneError(
            f"{info.name} has no chat template, and --data has messages.", "Give rows of plain text."
        )


def _whole(spec: ModelSpec, options: ExportOptions) -> Any:
    """On the host, which has more room for float32, unless the device must quantise it first."""
    info = spec.info
    compute = choose_compute(options if spec.is_quantized else replace(options, use_cpu=True))
    if info.live is not None:
        info = replace(info, live=deepcopy(info.live))
    model = load_trained(info, spec, options, compute, dequantized=True)
    whole = model if model is unwrap(model) else merged(model)
    if spec.role == "reward":
        whole.config.architectures = [type(whole).__name__]
    else:
        whole.generation_config.eos_token_id = spec.end_ids
    return whole


def _scores_of(folder: Path, evaluator: Evaluator) -> Tensor:
    """Of the files as they were written, on the very same tokens."""
    info = locate(str(folder), None, evaluator.options.trust_remote_code)
    return replace(evaluator, spec=replace(evaluator.spec, info=info, quantization=None)).scores()
