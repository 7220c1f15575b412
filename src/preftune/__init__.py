"""Teach a language model what people prefer, and see whether it worked.

Each command is a function here, with the command's options as keyword arguments.
"""

from preftune.commands import demo, dpo, eval, judge, kto, orpo, reward, score, sft
from preftune.errors import PreftuneError
from preftune.training.folder import Run
from preftune.version import __version__

__all__ = [
    "PreftuneError",
    "Run",
    "__version__",
    "demo",
    "dpo",
    "eval",
    "judge",
    "kto",
    "orpo",
    "reward",
    "score",
    "sft",
]
