"""Load the weights that a spec describes, for training or as they are."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from xxhash import xxh3_64

from preftune.config.common import ModelOptions
from preftune.config.training import TrainOptions
from preftune.console import say
from preftune.errors import PreftuneError
from preftune.models.devices import Compute
from preftune.models.loading.classes import can_load_without_towers, loader_for
from preftune.models.loading.embeddings import grow_vocabulary, never_trained, resize_vocabulary
from preftune.models.loading.info import ModelInfo, loading, unwrap
from preftune.models.loading.quantizing import (
    dequantize,
    keep_trainable,
    loading_options,
    placed,
    say_if_experts_unquantized,
)
from preftune.models.loading.spec import ModelSpec
from preftune.models.parts import towers
from preftune.run_format import REPLACED_WEIGHTS

_VALUES_OF_EACH_TENSOR = 4096


class LoadedModel(NamedTuple):
    model: Any
    merged_base: dict[str, Tensor] | None = None
    """With --merge_adapter, the weights under the new adapter. They exist nowhere on disk."""
    fingerprint: str = ""
    """Of the weights that it came with."""


def check_adapter_options(spec: ModelSpec, options: TrainOptions) -> None:
    info = spec.info
    if options.peft_config:
        from preftune.models.loading.adapters import adapter_config

        adapter_config(options)
    if spec.is_quantized and not options.use_peft and info.adapter is None:
        raise PreftuneError("quantised weights cannot be trained themselves.", "Add --use_peft.")
    if spec.is_quantized and options.merge_adapter:
        raise PreftuneError(
            "--merge_adapter cannot merge into quantised weights.",
            "Run `preftune export` first, and train on its result.",
        )
    if options.merge_adapter and info.adapter is None:
        raise PreftuneError(
            f"--merge_adapter is given, but {info.name} is not an adapter.", "Use --use_peft instead."
        )
    if info.adapter is not None and options.lora_settings and not options.merge_adapter:
        raise PreftuneError(
            f"{info.name} is an adapter, and is continued as it is.",
            f"Remove --{options.lora_settings[0]}, or add --merge_adapter to start a new one.",
        )


def load_for_training(
    spec: ModelSpec, options: TrainOptions, compute: Compute, *, sharded: bool = False
) -> LoadedModel:
    """Weights to be `sharded` stay mapped from their files, in their own type, for the engine to cast."""
    info, role = spec.info, spec.role
    continued = info.adapter is not None and not options.merge_adapter
    frozen_base = options.use_peft or info.adapter is not None
    compute = compute.on_cpu() if sharded else compute
    dtype = compute.dtype if frozen_base else torch.float32
    # Merging needs them whole, and rounding to float16 changes their fingerprint.
    if sharded and not options.merge_adapter and dtype != torch.float16:
        dtype = info.config.dtype if info.config.dtype in (torch.float32, torch.bfloat16) else dtype
    model, new_modules, added = _load(info, spec, options, replace(compute, dtype=dtype), trainable=True)
    mark = fingerprint(model, without=new_modules)
    merged_base = None
    if options.merge_adapter:
        from preftune.models.loading.adapters import merged

        model = merged(model)
        merged_base = model.state_dict()
    body = unwrap(model)

    if continued:
        if set(added) & set(spec.template_ids):
            _require_token_rows(info)
        model.set_adapter(model.active_adapter)  # unfreezes one that was loaded for inference
    elif frozen_base:
        from preftune.models.loading.adapters import add_adapter

        if info.live is not None and not options.merge_adapter:
            say(
                "note",
                f"the adapter will name {info.name} as its base, so those must be the weights in memory",
            )
        ids = spec.template_ids
        new_tokens = ids if spec.foreign_template else never_trained(body, ids)
        if new_tokens:
            say(
                "note",
                f"also training the tokens {' '.join(spec.tokenizer.convert_ids_to_tokens(new_tokens))}",
            )
        model = add_adapter(
            body, options, role, new_modules, new_tokens, None if merged_base else info.revision
        )

    if not frozen_base or merged_base:
        say_if_draft_layers_lost(info)
    if info.live is None:  # they get no gradient, but would be given room for one, and might decay
        for name in towers(body):
            body.get_submodule(name).requires_grad_(False)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise PreftuneError("all of the model's weights are frozen.", "Unfreeze some, or pass use_peft=True.")
    if role == "reward":
        body.config.architectures = [type(body).__name__]
        body.config.get_text_config().pad_token_id = spec.tokenizer.pad_token_id
    else:
        body.generation_config.eos_token_id = spec.end_ids
    for parameter in model.parameters():
        if parameter.requires_grad and not sharded:
            # Small updates would round away in half precision. Weights that are still mapped from their
            # file are misaligned, and would be copied a page at a time when they are first written.
            parameter.data = parameter.data.to(torch.float32, copy=info.live is None)
    return LoadedModel(placed(model, compute), merged_base, mark)


def load_trained(
    info: ModelInfo,
    spec: ModelSpec,
    options: ModelOptions,
    compute: Compute,
    *,
    dequantized: bool = False,
) -> Any:
    """`info` may be another model than the spec's: a reference, given the same tokens."""
    model, new_modules, _ = _load(info, spec, options, compute, trainable=False, dequantized=dequantized)
    if new_modules or (info.live is not None and _head_is_as_initialised(info)):
        raise untrained_head(info)
    return placed(model, compute)


def _head_is_as_initialised(info: ModelInfo) -> bool:
    """For an adapter in memory on a base without a head. PEFT trains a copy, beside the original."""
    if info.adapter is None or info.role != "reward" or info.saved_as_classifier:
        return False
    copies = [
        module
        for module in info.live.modules()
        if isinstance(getattr(module, "modules_to_save", None), nn.ModuleDict)
    ]
    return all(
        all(map(torch.equal, module.original_module.parameters(), module.modules_to_save.parameters()))
        for module in copies
    )


def untrained_head(info: ModelInfo) -> PreftuneError:
    return PreftuneError(
        f"{info.name} has no trained scoring head, so its scores would be random.",
        "Train it with `preftune reward` first.",
    )


def _load(
    info: ModelInfo,
    spec: ModelSpec,
    options: ModelOptions,
    compute: Compute,
    *,
    trainable: bool,
    dequantized: bool = False,
) -> tuple[Any, list[str], range]:
    """The model, the names of its modules that have no trained weights, and the ids of added tokens."""
    if info.live is not None:
        if spec.quantization and not getattr(info.live, "is_quantized", False):
            raise PreftuneError(
                "a model in memory cannot be quantised.", "Pass its name, or load it quantised."
            )
        keep_trainable(info.live)
        if spec.role == "reward" and spec.label is None and info.config.num_labels != 1:
            raise PreftuneError(
                f"the model has {info.config.num_labels} outputs.", "Load it with num_labels=1."
            )
        if getattr(unwrap(info.live), "use_kernels", False):
            unwrap(info.live).use_kernels = False
        return info.live, [], grow_vocabulary(unwrap(info.live), spec.vocabulary_size)

    size = spec.vocabulary_size
    with loading(f"the model {info.name}"):
        model, new_modules = _from_pretrained(info, spec, options, compute)
        same_head = (spec.role == "reward") == (info.role == "reward")  # the fingerprint covers it
        if info.adapter is not None and info.record and same_head and has_a_fingerprint(spec, compute):
            name = f"{info.weights[0]}, the base of {info.name},"
            warn_if_replaced(name, info.record.base_fingerprint, model, new_modules)
        keep_trainable(model)
        if dequantized and getattr(model, "is_quantized", False):
            model = dequantize(model)
        say_if_experts_unquantized(model)
        if info.adapter_tables:  # they fit only at the size that they were saved in
            resize_vocabulary(model, info.vocabulary_size)
        added = range(0) if info.adapter_tables else grow_vocabulary(model, size)
        if info.adapter is not None:
            from preftune.models.loading.adapters import put_on

            model = put_on(model, info, spec.role, trainable=trainable)
            added = added or grow_vocabulary(unwrap(model), size)
            new_modules = [module for module in new_modules if f"{module}.weight" not in info.adapter_shapes]
            if spec.role == "reward":
                model.config.get_text_config().pad_token_id = spec.tokenizer.pad_token_id
    return model, new_modules, added


def _from_pretrained(
    info: ModelInfo, spec: ModelSpec, options: ModelOptions, compute: Compute
) -> tuple[Any, list[str]]:
    role = spec.role
    name, revision = info.weights
    # Only eager attention applies Gemma 2's soft cap.
    soft_capped = getattr(info.config.get_text_config(), "attn_logit_softcapping", None)
    attention = options.attn_implementation or ("eager" if soft_capped else None)
    loader = loader_for(info.config, info.auto_class(role))
    if info.adapter is not None and info.is_without_towers:
        if role == "reward":
            raise PreftuneError(
                f"{info.name} was trained without the vision tower of {name}, and fits no classifier of it.",
                "Run `preftune export` first, and train on its result.",
            )
        say("note", f"{info.name} was trained without the vision tower of {name}, so that is left out")
    labels = dict(enumerate(spec.criteria or ["LABEL_0"]))
    outputs = {
        "id2label": labels,
        "label2id": {label: index for index, label in labels.items()},
        "ignore_mismatched_sizes": True,
    }
    model, report = loader.from_pretrained(
        name,
        revision=revision,
        trust_remote_code=info.trust_remote_code,
        dtype=compute.dtype,
        **loading_options(info, spec.quantization, compute),
        attn_implementation=attention,
        output_loading_info=True,
        use_kernels=False,  # they are chosen by training mode, which we stay out of, and may have no gradient
        **(outputs if role == "reward" and spec.label is None else {}),
        **_first_layers(info.config, spec.num_layers),
    )
    replaced = [key for key, *_ in report["mismatched_keys"]]
    new_modules = sorted({key.rpartition(".")[0] for key in [*report["missing_keys"], *replaced]})
    in_body = [m for m in new_modules if m.startswith(f"{model.base_model_prefix}.") and ".pooler" not in m]
    if lacking := in_body if role == "reward" else new_modules:
        raise PreftuneError(
            f"{name} has no weights for {lacking[0]}.", "Give --model a complete language model."
        )
    if head := [key for key in report["unexpected_keys"] if key.startswith(("v_head.", "value_head."))]:
        say("warning", f"{name} has a value head among its weights ({min(head)}), which is not used")
    if replaced and info.adapter is None:
        say(
            "note",
            f"the head of {name} has {info.config.num_labels} outputs; a new one "
            f"with {len(spec.criteria) or 'one'} replaces it",
        )
    return model, new_modules


def _first_layers(config: Any, number: int | None) -> dict[str, Any]:
    if number is None:
        return {}
    kinds = getattr(config, "layer_types", None)
    return {"num_hidden_layers": number} | ({"layer_types": kinds[:number]} if kinds else {})


def say_if_draft_layers_lost(info: ModelInfo) -> None:
    """transformers passes over them as it loads."""
    text = info.config.get_text_config()
    if getattr(text, "mtp_num_hidden_layers", 0) or getattr(text, "num_nextn_predict_layers", 0):
        say(
            "note", f"the multi-token prediction layers of {info.weights[0]} are not loaded, and so not saved"
        )


def _require_token_rows(info: ModelInfo) -> None:
    embedding_saved = any("emb" in name or "wte" in name for name in info.adapter.modules_to_save or [])
    if not embedding_saved and not getattr(info.adapter, "trainable_token_indices", None):
        raise PreftuneError(
            f"the adapter {info.name} cannot learn the chat template's new tokens.",
            "Add --merge_adapter to start a new one, or train on strings.",
        )


def fingerprint(model: nn.Module, without: Collection[str] = ()) -> str:
    """The same in bfloat16 and in float32, and whatever the layers' names and order.

    It is stored in run folders, so it must not change. `without` names modules that have no trained weights.
    """
    digests = []
    if (
        isinstance(body := unwrap(model), PreTrainedModel)
        and body.can_generate()
        and can_load_without_towers(body.config)
    ):
        without = [*without, *towers(body)]  # the same with them and without
    for name, parameter in model.named_parameters():
        if not any(f".{module}." in f".{name}" for module in without):
            values = parameter.data.flatten()[:_VALUES_OF_EACH_TENSOR].to("cpu", torch.bfloat16)
            digests.append(xxh3_64(values.view(torch.uint8).numpy().tobytes()).digest())
    return xxh3_64(b"".join(sorted(digests))).hexdigest()[:8]


def has_a_fingerprint(spec: ModelSpec, compute: Compute) -> bool:
    """Quantising and float16 change it."""
    return not spec.is_quantized and compute.dtype != torch.float16


def warn_if_replaced(
    name: str, recorded: str | None, model: nn.Module, without: Collection[str] = ()
) -> None:
    if recorded and recorded != fingerprint(model, without):
        say(
            "warning",
            f"{name} {REPLACED_WEIGHTS}, so these results may mean nothing.\n"
            "Restore it, or name the original with --base_model or --ref_model.",
        )
