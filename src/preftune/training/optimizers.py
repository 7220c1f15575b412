"""The optimizer that `--optim` names, and the learning rate of each step."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import transformers
from torch import nn

from preftune.options.training import OptimizerOptions
from preftune.training.plan import Plan


def make_optimizer(parameters: Iterable[nn.Parameter], options: OptimizerOptions) -> torch.optim.Optimizer:
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    groups = [
        {"params": [p for p in trained if p.ndim > 1], "weight_decay": options.weight_decay},
        {"params": [p for p in trained if p.ndim <= 1], "weight_decay": 0.0},
    ]
    groups = [group for group in groups if group["params"]]
    if options.optim == "adafactor":  # as transformers' Trainer sets it up: the schedule is ours
        return transformers.Adafactor(
            groups, options.learning_rate, scale_parameter=False, relative_step=False
        )
    adam: dict[str, Any] = {
        "lr": options.learning_rate,
        "betas": (options.adam_beta1, options.adam_beta2),
        "eps": options.adam_epsilon,
    }
    if not options.optim.endswith("bit"):
        return torch.optim.AdamW(groups, **adam, fused=True)
    from bitsandbytes import optim

    kind = {"paged_adamw_32bit": optim.PagedAdamW32bit, "paged_adamw_8bit": optim.PagedAdamW8bit}
    return kind.get(options.optim, optim.AdamW8bit)(groups, **adam)


def schedule_of(plan: Plan) -> Callable[[int], float]:
    """From the number of steps taken to the next one's rate. It has no state to be saved."""
    options = plan.options
    peak = options.learning_rate
    assert peak is not None
    # transformers' "constant" would ignore a warm-up.
    shape = "constant_with_warmup" if options.lr_scheduler_type == "constant" else options.lr_scheduler_type
    stand_in = torch.optim.SGD([torch.zeros(())], lr=peak)
    (factor,) = transformers.get_scheduler(shape, stand_in, plan.warmup_steps, plan.steps).lr_lambdas
    return lambda taken: peak * factor(taken)
