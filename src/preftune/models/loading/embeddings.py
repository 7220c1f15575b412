"""Rows of the embedding for tokens that are new, or that the model never trained."""

from typing import Any

import torch
from torch.nn import functional as F


def token_tables(model: Any) -> list[Any]:
    """The input embedding, and the output head if it has weights of its own."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    return [embedding] if head is None or head.weight is embedding.weight else [embedding, head]


def per_layer_tables(model: Any) -> list[Any]:
    """Gemma 4 gives each layer an embedding of the tokens too."""
    return [table for name, table in model.named_modules() if name.endswith("embed_tokens_per_layer")]


def resize_vocabulary(model: Any, size: int) -> None:
    """flan-T5's configuration calls its head tied, though it is not, and resizing would make it so."""
    config = model.config
    tied = getattr(config, "tie_word_embeddings", False)
    separate = tied and len(token_tables(model)) == 2
    if separate:
        config.tie_word_embeddings = False
    # A classifier may not know where its body keeps its other tables.
    (model if model.get_output_embeddings() else model.base_model).resize_token_embeddings(
        size, mean_resizing=False
    )
    if separate:
        config.tie_word_embeddings = True


@torch.no_grad()
def grow_vocabulary(model: Any, size: int) -> range:
    """Add rows up to `size`, and return their ids.

    Each is the mean of the old rows: that takes next to no probability from other tokens, and
    with no randomness a reference that is loaded later gets the same rows.
    """
    old = model.get_input_embeddings().weight.shape[0]
    if size > old:
        resize_vocabulary(model, size)
        for table in (*token_tables(model), *per_layer_tables(model)):
            table.weight[old:] = table.weight[:old].mean(0, dtype=torch.float32)
        if (bias := getattr(model.get_output_embeddings(), "bias", None)) is not None:
            bias[old:] = bias[:old].mean()
    return range(old, size)


@torch.no_grad()
def never_trained(model: Any, ids: list[int]) -> list[int]:
    """Reserved tokens stay near zero, or become alike because they all get the same gradient.

    The bound is tight, as chat tuning moves them little: SmolLM2-Instruct's keep a cosine of 0.993.
    """
    blank = torch.zeros(len(ids), dtype=torch.bool)
    for table in token_tables(model) if ids else []:
        directions = F.normalize(table.weight[ids].float())
        norms, alike = [], torch.zeros(len(ids), dtype=torch.long)
        for rows in map(torch.Tensor.float, table.weight.split(8192)):
            norms.append(rows.norm(dim=1).cpu())
            alike += (F.normalize(rows) @ directions.T > 0.999).sum(0).cpu()
        blank |= (alike > 1) | (torch.cat(norms)[ids] < 0.1 * torch.cat(norms).median())
    return [index for index, untrained in zip(ids, blank.tolist(), strict=True) if untrained]
