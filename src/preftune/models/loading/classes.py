"""Which class of transformers a checkpoint is loaded with."""

from collections.abc import Collection
from functools import cache
from typing import Any

import transformers
from transformers.modeling_layers import GenericForSequenceClassification
from transformers.models.auto import modeling_auto

from preftune.models.parts import is_multimodal

_CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING
_MULTIMODAL = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
_CLASSIFIERS = modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING


def is_a_language_model(config: Any) -> bool:
    if getattr(config, "auto_map", None):
        return True
    if config.is_encoder_decoder:
        return type(config) in modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
    return type(config) in _CAUSAL or type(config) in _CLASSIFIERS or needs_multimodal_loader(config)


def needs_multimodal_loader(config: Any) -> bool:
    """AutoModelForCausalLM would refuse it (Mistral 3), or leave out its towers (Qwen3.5)."""
    kind = type(config)
    return is_multimodal(config) and kind in _MULTIMODAL and _CAUSAL.get(kind, None) is not _MULTIMODAL[kind]


def can_load_without_towers(config: Any) -> bool:
    return needs_multimodal_loader(config) and type(config) in _CAUSAL


def are_text_only(names: Collection[str]) -> bool:
    """Whether weights are named as in such a model that was loaded without its towers."""
    return bool(names) and not any("language_model." in name for name in names)


def missing_classifier(config: Any) -> Any:
    """For a decoder that transformers has no sequence classifier for, one made as it makes its own."""
    kind, own_code = type(config), getattr(config, "auto_map", None) or {}
    if kind in _CLASSIFIERS or "AutoModelForSequenceClassification" in own_code:
        return None
    decoder = _MULTIMODAL[kind] if needs_multimodal_loader(config) else _CAUSAL.get(kind, None)
    return decoder and _classifier(decoder, config.__class__)


@cache
def _classifier(decoder: type, config_class: type) -> type:
    base = next(kind for kind in decoder.__mro__ if kind.__name__.endswith("PreTrainedModel"))
    name = f"{base.__name__.removesuffix('PreTrainedModel')}ForSequenceClassification"
    # transformers reads a class's module to learn which attention and experts it can have.
    attributes = {"config_class": config_class, "__module__": base.__module__}
    return type(name, (GenericForSequenceClassification, base), attributes)


def loader_for(config: Any, auto_class: str) -> Any:
    made = missing_classifier(config) if auto_class == "SequenceClassification" else None
    return made or getattr(transformers, f"AutoModelFor{auto_class}")
