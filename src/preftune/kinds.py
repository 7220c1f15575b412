"""The words that all stages share."""

from typing import Any, Literal

Family = Literal["decoder", "encoder", "encoder-decoder"]

Role = Literal["policy", "reward", "judge"]
"""A policy gives each token of a completion a log-probability, and a reward model gives the text one score.
A judge reads both completions, and divides its probability between two labels."""

Quantization = Literal["nf4", "nf4_double", "fp4", "fp4_double", "int8"]
"""How frozen weights are stored. With `_double`, their scales are quantised too."""

Ranking = Literal[
    "reward", "verdict", "likelihood", "mean_likelihood", "implicit_reward", "mean_implicit_reward"
]
"""The number by which a model prefers one completion to another. A `mean_` is per token."""

Pairing = Literal["best_worst", "best_next", "all"]
"""Which of a prompt's completions become pairs."""

Metrics = dict[str, Any]
"""What was counted or measured, as it goes into JSON."""

Sharding = Literal["nothing", "optimizer", "gradients", "weights"]
"""What an engine spreads over the processes. Each includes those before it."""
Output = int | tuple[float, ...]
"""Which of a classifier's outputs is the reward, or the weight of each."""
