"""Put a saved or a new LoRA adapter on a model, or fold one into it."""

import re
import warnings
from collections import Counter
from collections.abc import Collection, Iterable
from copy import deepcopy
from typing import Any

from peft import PeftModel, get_peft_config, get_peft_model
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
from torch import nn
from transformers.pytorch_utils import Conv1D

from preftune.config.training import LoraOptions
from preftune.console import say
from preftune.errors import PreftuneError, first_line
from preftune.kinds import Role
from preftune.models.loading.embeddings import per_layer_tables, token_tables
from preftune.models.loading.info import ModelInfo, loading
from preftune.models.parts import expert_weights, is_within, language_model, towers


def put_on(model: Any, info: ModelInfo, role: Role, *, trainable: bool) -> Any:
    config, misfits = deepcopy(info.adapter), "missing|unexpected"
    if (role == "reward") != (info.role == "reward"):  # a policy's adapter, on its way into a reward model
        config.task_type, misfits = None, "missing"
    remedy = "It must be put on the base that it was trained on: see --base_model."
    with loading(f"the adapter {info.name}", remedy), warnings.catch_warnings():
        # PEFT loads the layers that it finds, and only warns of the rest.
        warnings.filterwarnings("error", rf"(?s).*({misfits}) adapter keys.*\.(lora|ia3|hada|lokr|oft)_")
        try:
            return PeftModel.from_pretrained(
                model, info.name, config=config, revision=info.revision, is_trainable=trainable
            )
        except UserWarning:
            raise ValueError(f"its layers are not those of {info.weights[0]}") from None


def merged(model: Any) -> Any:
    """A whole model that gives the numbers of the adapted one."""
    config = model.config
    uses: Counter[Any] = Counter(weight for _, weight in model.named_parameters(remove_duplicate=False))
    for module in model.modules():
        # An adapter on one end of a tied pair would be merged into both.
        layer = module.get_base_layer() if isinstance(module, BaseTunerLayer) else None
        if layer is not None and uses[getattr(layer, "weight", None)] > 1:
            layer.weight = nn.Parameter(layer.weight.detach().clone(), requires_grad=False)
    tied = getattr(config, "tie_word_embeddings", False)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*tie_word_embeddings")
        whole = model.merge_and_unload()
    if config.is_encoder_decoder:  # `shared` is never run, but loading fills the stacks from it
        whole.get_input_embeddings().weight = whole.get_encoder().get_input_embeddings().weight
    if tied:  # an encoder-decoder's stacks are tied to its embedding by the same switch
        config.tie_word_embeddings = config.is_encoder_decoder or len(token_tables(whole)) == 1
    return whole


def adapter_config(options: LoraOptions) -> Any:
    """A new one each time, as far as the options say what it is."""
    targets = options.lora_target_modules
    settings = deepcopy(options.peft_config) or {
        "peft_type": "LORA",
        "r": options.lora_r,
        "lora_alpha": options.lora_alpha,
        "lora_dropout": options.lora_dropout,
        "target_modules": "all-linear" if targets in (None, ["all-linear"]) else targets,
        "target_parameters": options.lora_target_parameters,
        "modules_to_save": options.lora_modules_to_save,
    }
    try:
        config = get_peft_config(settings)
    except (KeyError, TypeError, ValueError) as error:
        raise PreftuneError(
            f"PEFT refuses --peft_config: {first_line(error)}.",
            "Give it a peft_type and fields of that type.",
        ) from None
    # Prompt tuning adds tokens that the scorer does not know of, and AdaLoRA needs a loop of its own.
    if config.is_prompt_learning or settings["peft_type"] == "ADALORA":
        raise PreftuneError(f"a {settings['peft_type']} adapter cannot be trained here.", "Use a LoraConfig.")
    return config


def add_adapter(
    model: Any,
    options: LoraOptions,
    role: Role,
    new_modules: list[str],
    new_tokens: list[int],
    revision: str | None,
) -> Any:
    """Whatever has no trained weights yet (`new_modules`, `new_tokens`) is trained in full and saved."""
    config, seq2seq = adapter_config(options), model.config.is_encoder_decoder
    option = "--peft_config's " if options.peft_config else "--lora_"
    named_targets = [] if isinstance(config.target_modules, str) else sorted(config.target_modules or [])
    if seq2seq and "shared" in (*named_targets, *(config.modules_to_save or [])):
        raise PreftuneError("the model never runs its layer `shared`.", "Name embed_tokens instead.")
    names = {module: name for name, module in model.named_modules()}
    heads = [
        name
        for name, child in model.named_children()
        if child is not model.base_model and _has_weights(child)
    ]
    if model.base_model is model:  # T5 has its stacks beside its head
        heads = [names[model.get_output_embeddings()]]
    asked_whole = _existing(model, config.modules_to_save or [], f"{option}modules_to_save")
    if pooler := getattr(model.base_model, "pooler", None):
        heads.append(names[pooler])
    whole = [*(heads if role == "reward" else []), *asked_whole]
    tables = [names[table] for table in token_tables(model)]
    both_ends = [names[end] for end in (model.get_input_embeddings(), model.get_output_embeddings()) if end]
    # Saving one end of a tied pair whole unties it, and the other end must still learn the new tokens.
    if new_tokens and len(tables) == 1 and any(is_within(end, whole) for end in both_ends):
        whole += [end for end in both_ends if not is_within(end, whole)]
    tables += [
        names[table] for table in per_layer_tables(model) if table.num_embeddings > max(new_tokens, default=0)
    ]
    whole = list(dict.fromkeys(whole + [name for name in new_modules if not is_within(name, whole)]))

    linear = [name for module, name in names.items() if _is_linear(module)]
    has_default = model.config.model_type in TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
    parameters, unused = getattr(config, "target_parameters", None), towers(model)
    if config.target_modules == "all-linear" or not (config.target_modules or parameters or has_default):
        if getattr(config, "layers_to_transform", None) is not None:  # PEFT would not apply it to full names
            raise PreftuneError("--peft_config has layers_to_transform.", "Name its target_modules too.")
        # Named from within the language model, they fit it with its towers and without.
        stack = f"{names[language_model(model)]}."
        config.target_modules = {
            name.removeprefix(stack) for name in linear if not is_within(name, [*heads, *whole, *unused])
        }
    _check_experts(model, config, named_targets, f"{option}target_parameters")
    _existing(model, named_targets, f"{option}target_modules")
    for suffix in named_targets:
        if all(is_within(name, unused) for name in _ending_in(suffix, names.values())):
            say(
                "warning",
                f"{suffix} is only in a tower that text does not pass through, so it is not adapted",
            )
    if unused and hasattr(config, "exclude_modules"):
        config.exclude_modules = _excluding(unused, config.exclude_modules)

    task = "SEQ_CLS" if role == "reward" else "SEQ_2_SEQ_LM" if seq2seq else "CAUSAL_LM"
    if config.task_type not in (None, task):
        say("note", f"the adapter's task_type is {task}, as this model needs, and not {config.task_type}")
    config.task_type, config.modules_to_save = task, whole or None
    if hasattr(config, "fan_in_fan_out"):
        config.fan_in_fan_out = any(isinstance(module, Conv1D) for module in names)
    if new_tokens and (tables := [table for table in tables if not is_within(table, whole)]):
        if getattr(config, "trainable_token_indices", True):
            raise PreftuneError(
                "this --peft_config cannot train the chat template's new tokens.",
                "Use a LoraConfig without trainable_token_indices, or add the embeddings to modules_to_save.",
            )
        config.trainable_token_indices = dict.fromkeys(tables, new_tokens)
    try:
        return get_peft_model(model, config, revision=revision)
    except (ValueError, TypeError) as error:
        raise PreftuneError(
            f"PEFT cannot adapt these layers: {str(error).split('(')[0].strip()}.",
            f"Name linear layers in {option}target_modules. A layer that is adapted cannot also be saved "
            "whole or hold new tokens.",
        ) from error


def _excluding(parents: list[str], asked: str | Collection[str] | None) -> str:
    """PEFT takes one pattern for whole names, or a list of their endings."""
    patterns = (
        [asked] if isinstance(asked, str) else [rf"(.*\.)?{re.escape(end)}" for end in sorted(asked or [])]
    )
    return "|".join([*(rf"{re.escape(parent)}(\..*)?" for parent in parents), *patterns])


def _check_experts(model: nn.Module, config: Any, named_targets: list[str], flag: str) -> None:
    wanted = getattr(config, "target_parameters", None) or []
    experts = " ".join(sorted({".".join(name.split(".")[-2:]) for name in expert_weights(model)}))
    for suffix in wanted:
        if not _ending_in(suffix, dict(model.named_parameters())):
            raise PreftuneError(
                f"{flag} names {suffix}, which the model does not have.",
                f"Its experts are {experts}." if experts else "Remove it: the model has no experts.",
            )
    if wanted and (config.lora_dropout or config.use_dora):
        raise PreftuneError(f"PEFT has neither dropout nor DoRA for {flag}.", "Remove one or the other.")
    modules = dict(model.named_modules())
    projections = [name for name in named_targets if name.endswith("_proj") and "." not in name]
    if experts and (lacking := [name for name in projections if not _ending_in(name, modules)]):
        raise PreftuneError(
            f"the model has no layer {lacking[0]} to adapt.",
            f"If you mean its experts, give {flag} {experts}.",
        )
    if experts and not wanted:
        say("note", f"the experts are not adapted; for that, add {flag} {experts}")


def _ending_in(suffix: str, names: Iterable[str]) -> list[str]:
    """As PEFT matches a name: by whole parts."""
    return [name for name in names if f".{name}".endswith(f".{suffix}")]


def _is_linear(module: nn.Module) -> bool:
    """Some routers are linear layers by descent alone, and return their choices too."""
    return isinstance(module, nn.Linear | Conv1D) and not type(module).__name__.endswith("Router")


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _existing(model: nn.Module, wanted: list[str], flag: str) -> list[str]:
    """PEFT ignores a name that matches nothing, as long as another one matches."""
    names = [name for name, _ in model.named_modules()]
    for suffix in wanted:
        if not _ending_in(suffix, names):
            layers = {
                name.rpartition(".")[2] for name, m in model.named_modules() if list(m.parameters(False))
            }
            raise PreftuneError(
                f"{flag} names {suffix}, which the model does not have.",
                f"Choose from {', '.join(sorted(layers))}.",
            )
    return wanted
