"""What a reward model's last linear layer reads, so that the layer can be fitted without the rest."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from preftune.console import console_settings
from preftune.data.trees import Item
from preftune.errors import PreftuneError
from preftune.models.patches import replaced_forward
from preftune.models.scoring.cache import cached_scores
from preftune.models.scoring.scorer import Scorer
from preftune.progress import progress

_ITEMS_AT_A_TIME = 256


def head_of(scorer: Scorer) -> nn.Linear:
    """Under PEFT, the copy that is trained."""
    outputs = scorer.model.config.num_labels
    for module in reversed([*scorer.model.modules()]):
        if isinstance(module, nn.Linear) and module.out_features == outputs and module.weight.requires_grad:
            return module
    raise PreftuneError("the model does not end in a linear layer that is trained.", "Do without --fit_head.")


@torch.no_grad()
def frozen_states(scorer: Scorer, items: Sequence[Item], label: str) -> Tensor:
    """[completions, width], pooled as the model itself does. The head is set to zero.

    They are cached a part at a time, so that another fit, or one that was interrupted, starts from them.
    """
    head, output, parts = head_of(scorer), scorer.output, []
    for parameter in head.parameters():  # or its random weights would be in the cache's key
        parameter.zero_()
    scorer.output = slice(None)
    try:
        with replaced_forward(head, lambda states: states), progress(label, len(items)) as advance:
            for start in range(0, len(items), _ITEMS_AT_A_TIME):
                with console_settings(quiet=True):
                    parts.append(cached_scores(scorer, items[start : start + _ITEMS_AT_A_TIME], label).totals)
                advance(len(parts[-1]), "")
    finally:
        scorer.output = output
    return torch.cat(parts).view(-1, head.in_features)
