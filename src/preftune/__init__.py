"""Teach a language model what people prefer, and see whether it worked.

Each command is a function here, with the command's options as keyword arguments.
"""

from preftune.commands.api import (
    GRPOTrainer,
    PPOTrainer,
    chat,
    check,
    compare,
    convert,
    demo,
    dpo,
    eval,
    export,
    generate,
    grpo,
    judge,
    kto,
    label,
    online_dpo,
    orpo,
    pairs,
    ppo,
    report,
    reward,
    score,
    serve,
    sft,
    sweep,
    train,
)
from preftune.commands.loading import load
from preftune.errors import PreftuneError, StopTraining
from preftune.methods.base import Batch, Method
from preftune.training.result import Run
from preftune.version import __version__

__all__ = [
    "Batch",
    "GRPOTrainer",
    "Method",
    "PPOTrainer",
    "PreftuneError",
    "Run",
    "StopTraining",
    "__version__",
    "chat",
    "check",
    "compare",
    "convert",
    "demo",
    "dpo",
    "eval",
    "export",
    "generate",
    "grpo",
    "judge",
    "kto",
    "label",
    "load",
    "online_dpo",
    "orpo",
    "pairs",
    "ppo",
    "report",
    "reward",
    "score",
    "serve",
    "sft",
    "sweep",
    "train",
]
