"""The parts of a model, found by its structure and not by its name."""

from typing import Any, NamedTuple

from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from preftune.errors import PreftuneError


class Heads(NamedTuple):
    """Of one layer's attention."""

    queries: int
    keys: int
    width: int


def is_multimodal(config: Any) -> bool:
    return "text_config" in config.sub_configs and not config.is_encoder_decoder


def body_of(model: Any) -> Any:
    """All of a decoder or an encoder but its head. Llama 4's `base_model` is the whole."""
    return model.get_decoder().model if model.base_model is model else model.base_model


def language_model(model: Any) -> Any:
    """Of a multimodal model, the stack that reads text. Any other is returned as it is."""
    return model.get_decoder() if is_multimodal(model.config) else model


def towers(model: Any) -> list[str]:
    """The modules that text never passes through, by name: encoders of images or sound, and projectors."""
    text, body = language_model(model), model.base_model
    if text is model or text is body:
        return []
    others = [child for child in body.children() if text not in child.modules() and list(child.parameters())]
    others = [child for child in others if child is not model.get_output_embeddings()]
    return [name for name, module in model.named_modules() if module in others]


def is_within(name: str, parents: list[str]) -> bool:
    return any(f".{parent}." in f".{name}." for parent in parents)


def find_layers(model: Any) -> list[nn.Module]:
    """The transformer blocks that text passes through, if the model says which they are."""
    names, modules = set(getattr(model, "_no_split_modules", None) or ()), [*language_model(model).modules()]
    layers = [m for m in modules if isinstance(m, GradientCheckpointingLayer)]
    return layers or [m for m in modules if names & {kind.__name__ for kind in type(m).__mro__}]


def layers_of(model: Any, option: str) -> list[nn.Module]:
    """The same, for an `option` that cannot do without them."""
    if not (layers := find_layers(model)):
        raise PreftuneError(
            "the model does not say which of its modules are layers.", f"Do without {option}."
        )
    return layers


def expert_weights(module: nn.Module) -> dict[str, nn.Parameter]:
    """A mixture keeps each projection of all its experts in one parameter, which is in no linear layer."""
    return {name: p for name, p in module.named_parameters() if p.ndim == 3 and "experts." in name}


def attention_heads(config: Any) -> list[Heads]:
    """Each distinct kind. Gemma 4's layers differ, and its configuration refuses to answer for all."""
    text = config.get_text_config()
    found = []
    for layer in text.per_layer_config if getattr(text, "is_heterogeneous", False) else [text]:
        heads = getattr(layer, "num_attention_heads", 1)
        width = getattr(layer, "head_dim", None) or layer.hidden_size // heads
        found.append(Heads(heads, getattr(layer, "num_key_value_heads", None) or heads, width))
    return list(dict.fromkeys(found))
