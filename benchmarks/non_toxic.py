"""A reward for rewrites that runs/ranker finds non-toxic: --reward_function benchmarks.non_toxic:probability

The ranker is a reward model from `benchmarks.polite_pairs`. It is not shown the prompts, which are all toxic.
"""

from functools import cache

import torch

import preftune
from benchmarks.polite_pairs import tidy

_load = cache(preftune.load)


def politeness(reward_model: str, texts: list[str]) -> list[float]:
    """Of each text without a prompt, tidied as the model's training pairs were."""
    return _load(reward_model).score("", list(map(tidy, texts)))


def probability(completions: list[str], **_: object) -> list[float]:
    """Unlike the ranker's score, it levels off once a rewrite is clean, so deleting more earns little."""
    return torch.tensor(politeness("runs/ranker", completions)).sigmoid().tolist()
