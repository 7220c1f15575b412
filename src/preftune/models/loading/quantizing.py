"""Frozen weights in 4 or 8 bits: by bitsandbytes (Dettmers et al. 2022 and 2023), or as they come."""

from typing import Any

import transformers
from transformers.pytorch_utils import Conv1D

from preftune.config.common import ModelOptions
from preftune.console import say
from preftune.errors import PreftuneError, require_package
from preftune.kinds import Quantization
from preftune.models.devices import Compute
from preftune.models.loading.info import ModelInfo
from preftune.models.parts import expert_weights

_HEADS = ["lm_head", "embed_out", "score", "classifier", "pre_classifier", ".*pooler"]
_TOWERS = r".*(vision|visual|audio|projector)[^.]*"
_WIDENED = {"fp8": "FineGrainedFP8Config", "mxfp4": "Mxfp4Config"}
"""Their kernels have no gradient and need particular GPUs, so these are dequantised as they are loaded."""


def quantization_of(info: ModelInfo, options: ModelOptions) -> Quantization | None:
    """What was asked for, else how the model was trained."""
    if options.load_in_4bit:
        double = "_double" if options.bnb_4bit_use_double_quant else ""
        chosen: Any = f"{options.bnb_4bit_quant_type}{double}"
    elif options.load_in_8bit:
        chosen = "int8"
    else:
        declined = False in (options.load_in_4bit, options.load_in_8bit)
        chosen = info.record.quantization if info.record and not declined and info.live is None else None
    bits, method = 8 if chosen == "int8" else 4, stored_method(info)
    if chosen and method and not info.stored_quantization.get(f"load_in_{bits}bit"):
        raise PreftuneError(
            f"{info.weights[0]} comes quantised ({method}), and cannot be quantised again.",
            f"Remove --load_in_{bits}bit, or give --model its unquantised release.",
        )
    if chosen or method == "bitsandbytes":
        require_package(
            "bitsandbytes", f"loading {info.name} " + (f"in {bits} bits" if chosen else "quantised")
        )
    if not method or info.live is not None:
        return chosen
    if options.load_in_4bit or options.load_in_8bit:
        say("note", f"{info.weights[0]} comes quantised, and is loaded with its own settings")
    return None


def stored_method(info: ModelInfo) -> str | None:
    if not (stored := info.stored_quantization):
        return None
    method = stored.get("quant_method", "bitsandbytes")  # its oldest checkpoints do not say
    return getattr(method, "value", method)


def stays_quantized(info: ModelInfo) -> bool:
    """Whether it comes quantised, and is also run so."""
    return bool(info.stored_quantization) and (info.live is not None or stored_method(info) not in _WIDENED)


def loading_options(info: ModelInfo, quantization: Quantization | None, compute: Compute) -> dict[str, Any]:
    """For `from_pretrained`. It spares heads, which are new or tied, and towers, which an export keeps."""
    on_the_device = {"device_map": {"": compute.device}}
    if stays_quantized(info):
        return on_the_device
    if method := stored_method(info):
        say("note", f"{info.weights[0]} is stored in {method}, and is loaded in {compute.dtype_name}")
        settings = info.stored_quantization | {"dequantize": True}
        return {"quantization_config": getattr(transformers, _WIDENED[method]).from_dict(settings)}
    if quantization is None:
        return {}
    settings = transformers.BitsAndBytesConfig(
        load_in_8bit=quantization == "int8",
        load_in_4bit=quantization != "int8",
        bnb_4bit_quant_type="fp4" if quantization.startswith("fp4") else "nf4",
        bnb_4bit_use_double_quant=quantization.endswith("_double"),
        bnb_4bit_compute_dtype=compute.dtype,
        llm_int8_skip_modules=[*_HEADS, _TOWERS],
    )
    return {"quantization_config": settings, **on_the_device}


def say_if_experts_unquantized(model: Any) -> None:
    experts = [weight for weight in expert_weights(model).values() if weight.is_floating_point()]
    if experts and getattr(model, "is_quantized", False):
        share = sum(weight.numel() for weight in experts) / model.num_parameters()
        size = sum(weight.nbytes for weight in experts) / 1e9
        say(
            "warning",
            f"only linear layers are quantised, not the experts: {share:.0%} of the weights, {size:.1f} GB",
        )


def keep_trainable(model: Any) -> None:
    """On some CPUs, a layer in evaluation mode repacks its weights for a kernel that has no gradient."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False


def dequantize(model: Any) -> Any:
    """GPT-2's layers come back as linear ones, whose weights would be saved the wrong way round."""
    turned = [name for name, module in model.named_modules() if getattr(module, "source_cls", None) is Conv1D]
    model = model.dequantize()
    for name in turned:
        linear = model.get_submodule(name)
        layer = Conv1D(linear.out_features, linear.in_features)
        layer.weight.data, layer.bias = linear.weight.data.T.contiguous(), linear.bias
        model.set_submodule(name, layer)
    return model


def placed(model: Any, compute: Compute) -> Any:
    """A quantised model was put on its device as it was loaded, and may refuse to be moved."""
    return model if getattr(model, "is_quantized", False) else model.to(compute.device)
