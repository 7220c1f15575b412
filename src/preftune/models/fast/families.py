"""What the fast path knows of architectures by name. One that is not here can still have it."""

from dataclasses import dataclass
from typing import Any

from torch import nn


@dataclass(frozen=True)
class LayerNames:
    """Of submodules, within one layer."""

    attention: str
    row_wise: tuple[str, ...]
    """Modules that, in the last layer, matter only at the positions that are read."""
    keys_and_values: tuple[str, str] | None = None
    """Within an encoder's attention."""


_LAYER_NAMES = (
    LayerNames("self_attn", ("self_attn.o_proj", "mlp")),  # Llama and most decoders since
    LayerNames("attn", ("attn.c_proj", "mlp")),  # GPT-2
    LayerNames("attn", ("attn.Wo", "mlp")),  # ModernBERT
    LayerNames(  # BERT and RoBERTa
        "attention.self",
        ("attention.self.query", "attention.output.dense", "intermediate", "output.dense"),
        ("key", "value"),
    ),
    LayerNames(
        "attention", ("attention.q_lin", "attention.out_lin", "ffn"), ("k_lin", "v_lin")
    ),  # DistilBERT
)

ENCODER_DECODERS = ("t5", "mt5", "bart", "m2m_100")
CROSS_ATTENTION = {"EncDecAttention": ("k", "v"), "encoder_attn": ("k_proj", "v_proj")}
"""Its name in their decoders, and those of its keys and values."""


def names_in(layer: nn.Module) -> LayerNames | None:
    present = dict(layer.named_modules()).keys()
    return next((names for names in _LAYER_NAMES if present >= {*names.row_wise}), None)


def position_offset(config: Any) -> int:
    """RoBERTa and its kin count positions from just after the pad token's id."""
    after_pad = ("roberta", "xlm-roberta", "xlm-roberta-xl", "camembert", "mpnet", "longformer")
    return config.pad_token_id + 1 if config.model_type in after_pad else 0


def logit_changes(config: Any) -> dict[str, Any]:
    """What a decoder does to its head's result: Gemma caps it, Cohere multiplies it, Granite divides it."""
    text = config.get_text_config()
    scale = (getattr(text, "logit_scale", None) or 1) / (getattr(text, "logits_scaling", None) or 1)
    return {"scale": scale, "softcap": getattr(text, "final_logit_softcapping", None)}
