"""The load-balancing loss of a mixture of experts (Fedus et al. 2022, arXiv:2101.03961, eq. 4)."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from preftune.errors import PreftuneError
from preftune.models.fast.packing import Indices
from preftune.models.parts import body_of, expert_weights
from preftune.tensors import to_device


def experts_per_token(config: Any) -> int:
    text = config.get_text_config()
    return getattr(text, "num_experts_per_tok", None) or getattr(text, "top_k_experts", None) or 0


def require_routers(model: Any) -> None:
    recorded = getattr(body_of(model).get_decoder(), "_can_record_outputs", None) or {}
    has_routers = "router_logits" in recorded and experts_per_token(model.config) and expert_weights(model)
    if not has_routers or model.config.is_encoder_decoder:
        raise PreftuneError(
            "--router_aux_loss_coef is given, but the model is no decoder that reports its routers' logits.",
            "Remove it.",
        )


def without_router_logits(config: Any) -> dict[str, bool]:
    """For the model's forward, whose loss on them fails if a cache makes the mask longer than the input."""
    asked = getattr(config.get_text_config(), "output_router_logits", False)
    return {"output_router_logits": False} if asked else {}


@contextmanager
def router_logits(model: Any) -> Iterator[list[Tensor]]:
    """[tokens, experts] for each router, from the one forward pass that is made within."""
    found: list[Tensor] = []

    def ask(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return args, kwargs | {"output_router_logits": True}

    def keep(module: nn.Module, args: Any, output: Any) -> None:
        found.extend(logits.flatten(0, -2) for logits in getattr(output, "router_logits", None) or ())

    stack = body_of(model).get_decoder()
    with stack.register_forward_pre_hook(ask, with_kwargs=True), stack.register_forward_hook(keep):
        yield found


def load_balancing_loss(logits: Sequence[Tensor], places: Sequence[Indices], top_k: int) -> Tensor:
    """For each sequence, whose tokens are at `places`. So it does not matter what shares a micro-batch.

    As in transformers, all routers are pooled, and an even load gives `top_k`.
    """
    chances = torch.stack([own.float().softmax(-1) for own in logits])
    chosen = torch.zeros_like(chances).scatter_(2, chances.topk(top_k).indices, 1)
    weights = np.zeros((len(places), chances.shape[1]), np.float32)
    for row, own in zip(weights, places, strict=True):
        row[own] = 1 / len(own)
    means = to_device(weights, chances.device)
    return chances.shape[2] * ((means @ chosen.mean(0)) * (means @ chances.mean(0))).sum(1)
