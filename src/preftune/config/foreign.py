"""The options of TRL, the alignment handbook and LLaMA-Factory that preftune spells otherwise, or lacks."""

import json
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from preftune.config.schema import Setting
from preftune.console import quote
from preftune.errors import PreftuneError, first_line

Values = dict[str, Any]

_RENAMED = {
    "additional_target": "lora_modules_to_save",
    "cutoff_len": "max_length",
    "dataset_config_name": "dataset_config",
    "double_quantization": "bnb_4bit_use_double_quant",
    "dpo_label_smoothing": "label_smoothing",
    "kto_chosen_weight": "desirable_weight",
    "kto_rejected_weight": "undesirable_weight",
    "lora_rank": "lora_r",
    "ppo_target": "adaptive_kl_target",
    "pref_beta": "beta",
    "pref_ftx": "sft_weight",
    "pure_bf16": "bf16",
    "quantization_type": "bnb_4bit_quant_type",
    "ref_model_name_or_path": "ref_model",
    "tokenizer_name_or_path": "tokenizer",
    "val_size": "eval_fraction",
}
_ABOUT_SPEED_OR_LOGS = (
    "activation_offloading auto_find_batch_size bf16_full_eval bnb_4bit_quant_storage cache_dir "
    "dataloader_num_workers dataloader_persistent_workers dataloader_pin_memory dataloader_prefetch_factor "
    "dataset_dir dataset_num_proc ddp_backend ddp_find_unused_parameters ddp_timeout disable_tqdm do_eval "
    "ds3_gather_for_generation enable_liger_kernel eval_accumulation_steps eval_on_start flash_attn "
    "fp16_full_eval gradient_checkpointing_kwargs hub_strategy include_num_input_tokens_seen "
    "include_tokens_per_second local_rank local_rollout_forward_batch_size log_completions log_level "
    "log_level_replica log_on_each_node logging_dir logging_first_step logging_strategy lora_task_type "
    "low_cpu_mem_usage num_completions_to_print overwrite_cache pad_to_multiple_of padding_free "
    "per_device_eval_batch_size plot_loss precompute_ref_batch_size precompute_ref_log_probs "
    "preprocessing_batch_size preprocessing_num_workers save_only_model save_safetensors "
    "skip_memory_metrics tf32 torch_empty_cache_steps use_cache use_flash_attention_2 use_liger "
    "use_liger_kernel use_liger_loss use_logits_to_keep use_unsloth "
    "dataset_kwargs hub_model_revision vllm_enable_sleep_mode vllm_gpu_memory_utilization vllm_group_port "
    "vllm_max_model_length vllm_mode vllm_model_impl vllm_tensor_parallel_size"
)
_HARMLESS = frozenset(_ABOUT_SPEED_OR_LOGS.split())
_ONLY_AS = {
    "assistant_only_loss": "true",
    "average_tokens_across_devices": "true",
    "completion_only_loss": "true",
    "dataloader_drop_last": "false",
    "do_predict": "false",
    "do_train": "true",
    "f_divergence_type": "reverse_kl",
    "group_by_length": "false",
    "importance_sampling_level": "token",
    "mask_history": "false",
    "neat_packing": "false",
    "packing": "false",
    "quantization_method": "bnb bitsandbytes",
    "reference_free": "false",
    "streaming": "false",
    "sync_ref_model": "false",
    "train_on_prompt": "false",
    "truncation_mode": "keep_end",
    "use_dora": "false",
    "use_rslora": "false",
    "use_vllm": "false",
    "use_weighting": "false",
    "vllm_importance_sampling_correction": "true",
    "vllm_importance_sampling_mode": "token_truncate",
}
"""The values that describe what preftune does anyway."""
_INSTEAD = {
    "packing": "preftune computes no padding anyway, and a step has --batch_size rows",
    "reference_free": "see --loss_type simpo",
    "use_dora": "set it in --peft_config",
    "use_rslora": "set it in --peft_config",
}
_STAGES = {"rm": "reward", "pt": "sft"}


@dataclass
class Translation:
    """Of the settings of one source. Those that are preftune's own pass through."""

    settings: list[Setting] = field(default_factory=list)
    translated: list[str] = field(default_factory=list)
    without_effect: list[str] = field(default_factory=list)
    refused: list[PreftuneError] = field(default_factory=list)

    @classmethod
    def of(cls, settings: Iterable[Setting], known: Collection[str], command: str | None) -> "Translation":
        """`command` is None for one that only looks at the data of a recipe for training."""
        given = [own._replace(name=own.name.strip().replace("-", "_")) for own in settings]
        values, translation = {own.name: own.value for own in given} | {"": command}, cls()
        for setting in given:
            try:
                translation._add(setting, known, values)
            except PreftuneError as error:
                problem = f"{setting.where}{setting.name} is {quote(setting.value)}, {error.problem}"
                translation.refused.append(PreftuneError(problem, error.remedy))
        return translation

    def _add(self, setting: Setting, known: Collection[str], values: Values) -> None:
        name, value, where = setting
        if where and value is not None and _is_overruled(name, values):
            self.without_effect.append(name)
        elif name == "model_name_or_path" and values.get("adapter_name_or_path"):
            self.settings.append(Setting("base_model", value, where))
        elif name in known:
            self.settings.append(setting)
        elif name.startswith("no_") and name[3:] in known and _word(value) == "true":
            self.settings.append(Setting(name[3:], False, where))
        elif name in _HARMLESS or (name in FOREIGN and value is None):
            self.without_effect.append(name)
        elif name in _ONLY_AS:
            if _word(value) not in _ONLY_AS[name].split():
                raise PreftuneError("which preftune does not do.", f"Remove it{_with_reason(name)}.")
            self.without_effect.append(name)
        elif name in FOREIGN:
            own = {_RENAMED[name]: value} if name in _RENAMED else _RULES[name](value, values)
            if own.keys() - set(known):
                raise PreftuneError("which this command has no use for.", "Remove it.")
            self.settings += [Setting(key, new, where) for key, new in own.items()]
            (self.translated if own else self.without_effect).append(
                f"{name} as {' and '.join(own)}" if own else name
            )
        else:
            self.settings.append(setting)


def _with_reason(name: str) -> str:
    return f": {_INSTEAD[name]}" if name in _INSTEAD else ""


def _word(value: Any) -> str:
    word = str(value).lower()
    return {"yes": "true", "on": "true", "no": "false", "off": "false"}.get(word, word)


def _is_overruled(name: str, values: Values) -> bool:
    """transformers ignores these in a recipe, so its users leave them in."""
    if name in ("eval_steps", "save_steps"):
        strategy = values.get(name.replace("steps", "strategy"))
        strategy = strategy or (values.get("evaluation_strategy") if name == "eval_steps" else None)
        return _word(strategy) in ("false", "epoch")
    if name in ("warmup_steps", "warmup_ratio") and {"warmup_steps", "warmup_ratio"} <= values.keys():
        return (_word(values["warmup_steps"]) in ("0", "0.0", "none")) == (name == "warmup_steps")
    return False


def _one_of(choices: dict[str, Values]) -> Callable[[Any, Values], Values]:
    def rule(value: Any, _: Values) -> Values:
        if _word(value) not in choices:
            raise PreftuneError("which preftune does not do.", f"Give one of {', '.join(choices)}.")
        return choices[_word(value)]

    return rule


def _stage(value: Any, values: Values) -> Values:
    command = "orpo" if values.get("pref_loss") == "orpo" else _STAGES.get(str(value), value)
    if values[""] not in (None, command):
        raise PreftuneError(f"so the recipe is not for {values['']}.", f"Run it with `preftune {command}`.")
    return {}


def _finetuning_type(value: Any, values: Values) -> Values:
    """With LLaMA-Factory's defaults: a rank of 8, and an alpha of twice the rank."""
    own = _one_of({"lora": {"use_peft": True}, "full": {}})(value, values)
    rank = values.get("lora_rank") or values.get("lora_r")
    if own and not values.get("adapter_name_or_path"):
        own = own | ({} if rank else {"lora_r": 8})
        if not values.get("lora_alpha") and str(rank or 8).isdecimal():
            own["lora_alpha"] = 2 * int(rank or 8)
    return own


def _template(value: Any, _: Values) -> Values:
    """LLaMA-Factory names the template of each model family, which the model's tokenizer has too."""
    if value in ("default", "alpaca", "vicuna", "fewshot"):
        raise PreftuneError("which is no model's own template.", "Give --chat_template a Jinja file instead.")
    return {"chat_template": {"chatml": "chatml", "empty": "none"}.get(str(value), "auto")}


def _registered(option: str) -> Callable[[Any, Values], Values]:
    """LLaMA-Factory names its data sets in dataset_info.json."""

    def rule(value: Any, values: Values) -> Values:
        if not isinstance(value, str | list):
            return {option: value}
        names = [name.strip() for name in value.split(",")] if isinstance(value, str) else value
        index = Path(values.get("dataset_dir") or "data", "dataset_info.json")
        try:
            known = json.loads(index.read_bytes()) if index.is_file() else {}
            entries = [dict(known.get(name, {})) for name in names]
            ways = [_way_to_read(entry, values) for entry in entries]
        except (OSError, ValueError, AttributeError, TypeError) as error:
            raise PreftuneError(f"but {index} cannot be read: {first_line(error)}.", "Correct it.") from None
        places = [
            str(index.parent / own["file_name"]) if "file_name" in own else own.get("hf_hub_url", name)
            for name, own in zip(names, entries, strict=True)
        ]
        if len(ways) > 1:  # their columns may differ, and the reader tells each by itself
            ways = [{key: way[key] for key in way.keys() - {"columns"}} for way in ways]
        if any(way != ways[0] for way in ways) or (option != "data" and ways[0].keys() - {"columns"}):
            raise PreftuneError(
                f"but {index} takes different parts of its data sets.",
                "Save those parts, and name the files.",
            )
        return {option: places[0] if len(places) == 1 else places} | (ways[0] if option == "data" else {})

    return rule


def _way_to_read(entry: Values, values: Values) -> Values:
    fields = {"query": "input", "response": "completion", "kto_tag": "label"}
    fields |= {"messages": "prompt"} if entry.get("ranking") else {}
    fields |= {"prompt": "text"} if values.get("stage") == "pt" else {}
    columns = {fields.get(key, key): column for key, column in entry.get("columns", {}).items()}
    options = {"subset": "dataset_config", "split": "dataset_train_split", "folder": "data_dir"}
    options |= {"num_samples": "max_train_rows"}
    return {options[key]: entry[key] for key in options if key in entry} | (
        {"columns": columns} if columns else {}
    )


def _dataset_mixer(value: Any, _: Values) -> Values:
    if not isinstance(value, dict) or not value or any(share != 1 for share in value.values()):
        raise PreftuneError("but preftune takes whole data sets.", "Give each 1.0, and see --source_weights.")
    return {"data": [*value]}


def _dataset_splits(value: Any, _: Values) -> Values:
    if not isinstance(value, list) or not 0 < len(value) < 3:
        raise PreftuneError("but one split is trained on, and one held out.", "Name those two.")
    return dict(zip(("dataset_train_split", "dataset_test_split"), value, strict=False))


def _dataset_mixture(value: Any, _: Values) -> Values:
    """The handbook pools a set's training and test splits, and draws test rows anew. Here they stay apart."""
    mixture = value if isinstance(value, dict) else {"datasets": value}
    entries = mixture.get("datasets")
    if not isinstance(entries, list) or not all(
        isinstance(own, dict) and own.keys() & {"id", "path"} for own in entries
    ):
        raise PreftuneError("which lists no data sets by their id.", "Name them in data.")
    tests = [own for own in entries if str(own.get("split")).startswith(("test", "val"))]
    trained = [own for own in entries if own not in tests]
    size = mixture.get("test_split_size")
    ways = {
        "dataset_config": {str(own.get("config") or own.get("name") or "default") for own in entries}
        - {"default"},
        "dataset_train_split": {str(own.get("split") or "train") for own in trained},
        "dataset_test_split": {str(own["split"]) for own in tests},
    }
    if (
        not trained
        or any(len(own) > 1 for own in ways.values())
        or any(own.get("weight") not in (None, 1) for own in entries)
    ):
        raise PreftuneError(
            "but preftune takes the same whole split of each data set.",
            "Save the parts that you want, and name the files in data.",
        )
    own: Values = {"data": [own.get("id") or own["path"] for own in trained]}
    own |= {name: min(found) for name, found in ways.items() if found}
    if isinstance(size, float) and size < 1:
        return own | ({} if tests else {"eval_fraction": size})
    return own | ({"max_eval_rows": size} if size else {})


def _eos_token(value: Any, values: Values) -> Values:
    """TRL needs to be told the token that ends a turn."""
    if value not in ("<|im_end|>", "<|eot_id|>", "<end_of_turn>") and str(value) not in str(
        values.get("chat_template")
    ):
        raise PreftuneError(
            "but completions end in the chat template's or the model's own token.", "Remove it."
        )
    return {}


def _server_address(_: Any, values: Values) -> Values:
    host, port = values.get("vllm_server_host") or "127.0.0.1", values.get("vllm_server_port") or 8000
    if values.get("vllm_server_base_url") or _word(values.get("use_vllm")) != "true":
        return {}
    return {"vllm_server_base_url": f"http://{str(host).replace('0.0.0.0', '127.0.0.1')}:{port}"}


def _scheduler_settings(value: Any, _: Values) -> Values:
    if not isinstance(value, dict) or value.keys() - {"min_lr_rate"}:
        raise PreftuneError("but preftune takes only min_lr_rate.", "Give that, as a share of the peak.")
    return value


_RULES: dict[str, Callable[[Any, Values], Values]] = {
    "adapter_name_or_path": lambda value, _: {"model": value},
    "dataset": _registered("data"),
    "dataset_mixer": _dataset_mixer,
    "dataset_mixture": _dataset_mixture,
    "dataset_prompt_column": lambda value, _: {"columns": {"prompt": value}},
    "dataset_splits": _dataset_splits,
    "dataset_text_field": lambda value, _: {} if value == "text" else {"columns": {"text": value}},
    "datasets": _dataset_mixture,
    "eos_token": _eos_token,
    "eval_dataset": _registered("eval_data"),
    "finetuning_type": _finetuning_type,
    "lora_target": lambda value, _: {} if value == "all" else {"lora_target_modules": value},
    "lr_scheduler_kwargs": _scheduler_settings,
    "max_tool_calling_iterations": lambda value, _: {"max_turns": value + 1 if type(value) is int else value},
    "pref_loss": lambda value, values: {} if value == values[""] in ("orpo", "kto") else {"loss_type": value},
    "quantization_bit": _one_of({"4": {"load_in_4bit": True}, "8": {"load_in_8bit": True}}),
    "stage": _stage,
    "template": _template,
    "vllm_server_host": _server_address,
    "vllm_server_port": _server_address,
}
FOREIGN = {*_RENAMED, *_HARMLESS, *_ONLY_AS, *_RULES}
