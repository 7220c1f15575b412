"""The options as a run resolved them: `config.yaml`, from which the run can be repeated."""

import os
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any, TypeVar

from preftune.data.feeders.prompts import reply_budgets
from preftune.data.files.sources import names_several
from preftune.data.layouts.columns import Columns
from preftune.methods.base import Method
from preftune.models.devices import Compute
from preftune.models.loading.blueprint import Blueprint
from preftune.options.sampling import PromptOptions
from preftune.options.showing import changed
from preftune.training.rates import default_rate

M = TypeVar("M", bound=Method)

_PATHS = ("model", "base_model", "ref_model", "tokenizer", "data", "eval_data", "chat_template", "judge")
_LISTS_OF_PATHS = ("reward_model", "reward_function")


def resolved(method: M, blueprint: Blueprint, columns: Columns, compute: Compute, output_dir: Path) -> M:
    """Fill in what depended on the model, the device or the time."""
    feeding = blueprint.feeder.feeding
    lora = method.use_peft or blueprint.origin.adapter is not None
    rate = default_rate(type(method), blueprint.origin.config, lora=lora)
    changes: dict[str, Any] = {
        "output_dir": str(output_dir),
        "learning_rate": rate if method.learning_rate is None else method.learning_rate,
        "batch_size": method.rows_per_update,
        "per_device_train_batch_size": None,
        "gradient_accumulation_steps": None,
        "dtype": compute.dtype_name,
        "report_to": method.trackers if len(method.trackers) > 1 else (method.trackers or ["none"])[0],
        "bf16": False,
        "fp16": False,
        "max_batch_tokens": None if compute.budget_follows_memory else compute.max_batch_tokens,
        "chat_template": method.chat_template or ("auto" if feeding.strings_as_turns else "none"),
        "columns": columns.names or method.columns,
        "prompt_template": columns.prompt_template or method.prompt_template,
        "prefixes": columns.prefixes or method.prefixes,
        "prefix_column": columns.prefix_column if columns.prefixes else None,
    }
    if kind := blueprint.quantization:  # it may come from the model's own run
        changes |= {"load_in_4bit": kind != "int8" or None, "load_in_8bit": kind == "int8" or None}
        if kind != "int8":
            changes |= {"bnb_4bit_quant_type": kind[:3], "bnb_4bit_use_double_quant": kind.endswith("double")}
    for name, value in asdict(feeding).items():
        if hasattr(method, name):
            changes[name] = getattr(method, name) if value in ({}, None) else value
    if isinstance(method, PromptOptions):
        changes |= {
            "max_new_tokens": reply_budgets(method, blueprint.feeder)[-1],
            "max_completion_length": None,
        }
    return replace(method, **changes)


def as_recipe(method: Method) -> tuple[dict[str, Any], str]:
    """The options, and a comment on how to use them. Paths are made absolute, to work from anywhere."""
    recipe, objects = {}, []
    for name, value in ((field.name, getattr(method, field.name)) for field in fields(method)):
        if value is None or name not in (*_PATHS, *_LISTS_OF_PATHS):
            recipe[name] = value
        elif name in _PATHS and isinstance(value, str):
            recipe[name] = absolute(value)
        elif names_several(value):
            recipe[name] = [absolute(str(entry)) for entry in value]
        else:
            objects.append(name)
    for name in ("config", "resume", "dry_run"):  # they say how it was started, not what it is
        del recipe[name]
    if isinstance(method.deepspeed, str):
        recipe["deepspeed"] = absolute(method.deepspeed)
    comment = f"# To repeat this run: preftune {method.name} --config config.yaml --output_dir NEW_FOLDER\n"
    if objects:
        comment += f"# Passed as Python objects, so give them again: {', '.join(objects)}\n"
    return recipe, comment


def absolute(name: str) -> str:
    """A function's name may follow its file's."""
    path = Path(name).expanduser()
    local = os.path.exists(path) or "*" in name or ".py:" in name  # noqa: PTH110 (Path.exists fails on a long text)
    return str(path.absolute()) if local else name


def changed_options(method: Method) -> str:
    """The options that differ from their defaults, one a line."""
    options = changed(as_recipe(method)[0], type(method))
    return "\n".join(f"{name}: {value}".replace("\n", "\\n") for name, value in options.items())
