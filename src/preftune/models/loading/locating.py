"""Find what `--model` names: a model or an adapter, in a folder, on the hub or in memory."""

import json
from pathlib import Path
from typing import Any

import transformers
from torch import nn

from preftune.config.common import ModelOptions
from preftune.errors import PreftuneError
from preftune.models.loading.classes import is_a_language_model
from preftune.models.loading.info import ModelInfo, find_file, loading, unwrap
from preftune.models.loading.record import Record
from preftune.run_format import MERGED_BASE, RECORD_FILE

_WHOLE_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


def locate_model(options: ModelOptions) -> ModelInfo:
    base = None if options.base_model is None else str(options.base_model)
    return locate(options.model, options.model_revision, options.trust_remote_code, base)


def locate_reference(model: Any, policy: ModelInfo) -> ModelInfo:
    """An adapter that names the same base as the policy is put on the same one."""
    base = None
    if isinstance(model, str) and policy.declared_base not in (None, policy.weights[0]):
        with loading(f"the model {model}"):
            file = find_file(str(Path(model).expanduser()), "adapter_config.json", None)
            if file and json.loads(file.read_bytes())["base_model_name_or_path"] == policy.declared_base:
                base = policy.weights[0]
    return locate(model, None, policy.trust_remote_code, base)


def locate(
    model: Any, revision: str | None = None, trust_remote_code: bool = False, base: str | None = None
) -> ModelInfo:
    """`base` overrides the one that an adapter names."""
    named = isinstance(model, str)
    info = _locate_name(model, revision, trust_remote_code, base) if named else _describe(model)
    if base and (info.adapter is None or not named):
        raise PreftuneError(f"--base_model is given, but {info.name} is not a saved adapter.", "Remove it.")
    if not is_a_language_model(info.config):
        raise PreftuneError(
            f"{info.name} is a {info.config.model_type} model, not a language model.", "Give --model one."
        )
    if info.adapter is not None and info.adapter.is_prompt_learning:
        raise PreftuneError(
            f"{info.name} is a prompt-tuning adapter.", "Use a LoRA adapter or a whole model."
        )
    return info


def _locate_name(name: str, revision: str | None, trust_remote_code: bool, base: str | None) -> ModelInfo:
    path = Path(name).expanduser()
    if path.is_dir():
        if not any((path / file).exists() for file in ("config.json", "adapter_config.json")):
            raise PreftuneError(
                f"{name} holds no model.",
                "Name a finished run, a folder under its checkpoints/, or a saved model.",
            )
        if revision not in (None, "main"):  # other tools' recipes spell out the default
            raise PreftuneError(f"{name} is a folder, which has no revisions.", "Remove --model_revision.")
        name, revision = str(path.resolve()), None
    elif path.exists() or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise PreftuneError(
            f"{name} is not a folder.", "Give a model's folder, or a hub id such as org/name."
        )

    with loading(f"the model {name}"):
        file = find_file(name, RECORD_FILE, revision)
        record = Record.read(file) if file else None
        if not _is_adapter(name, revision):
            config = transformers.AutoConfig.from_pretrained(
                name, revision=revision, trust_remote_code=trust_remote_code
            )
            return ModelInfo(name, config, revision, trust_remote_code, record=record)
        from peft import PeftConfig

        adapter = PeftConfig.from_pretrained(name, revision=revision)
    declared = adapter.base_model_name_or_path
    if base not in (None, declared):
        adapter.revision = None
    base = adapter.base_model_name_or_path = _find_base(name, base, declared)
    with loading(f"{base}, the base of the adapter {name}", "Say where the base is, with --base_model."):
        config = transformers.AutoConfig.from_pretrained(
            base, revision=adapter.revision, trust_remote_code=trust_remote_code
        )
    return ModelInfo(name, config, revision, trust_remote_code, adapter, record, declared_base=declared)


def _is_adapter(name: str, revision: str | None) -> bool:
    """Some trainers save the base's configuration beside an adapter."""
    if Path(name).is_dir() and any(Path(name, file).exists() for file in _WHOLE_WEIGHTS):
        return False
    return find_file(name, "adapter_config.json", revision) is not None


def _find_base(adapter: str, given: str | None, declared: str | None) -> str:
    base = given or declared
    if not base:
        raise PreftuneError(f"the adapter {adapter} does not name its base.", "Give it with --base_model.")
    places = [Path(base).expanduser()]
    if not given and places[0].name == MERGED_BASE:  # it moves with its run
        folder = Path(adapter)
        places.insert(
            0, (folder.parent.parent if folder.parent.name == "checkpoints" else folder) / MERGED_BASE
        )
    if found := next((place for place in places if place.is_dir()), None):
        if _is_adapter(str(found), None):
            raise PreftuneError(f"{base} is itself an adapter.", "Give --base_model a whole model.")
        return str(found.resolve())
    if base.startswith((".", "/", "~")) or base.count("/") > 1:
        raise PreftuneError(
            f"the base of the adapter {adapter} is {base}, which is not a folder.",
            "Say where the base is, with --base_model.",
        )
    return base


def _describe(model: Any) -> ModelInfo:
    if not isinstance(model, nn.Module) or not hasattr(model, "name_or_path"):
        raise PreftuneError(
            f"model is a {type(model).__name__}.", "Pass a name, a path or a transformers model."
        )
    if hasattr(model, "peft_config") and unwrap(model) is model:
        raise PreftuneError(
            "the model has an adapter's layers in it, but is not a PeftModel.",
            "Pass the PeftModel (a run's .model), or load the model again.",
        )
    name = str(model.name_or_path or "model")
    record = Path(name, RECORD_FILE)
    return ModelInfo(
        name,
        model.config,
        adapter=getattr(model, "active_peft_config", None),
        record=Record.read(record) if record.is_file() else None,
        live=model,
    )
