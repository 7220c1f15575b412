"""Normalise and clip rewards before they are learnt from."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass
class Shaper:
    normalise: bool
    clip: float | None
    count: int = 0
    mean: float = 0.0
    squares: float = 0.0
    """The sum of squared distances from the mean, over all rewards so far."""

    def shaped(self, rewards: Tensor) -> Tensor:
        if self.normalise:
            for reward in rewards.tolist():  # Welford's update, which is exact for equal rewards
                self.count += 1
                distance = reward - self.mean
                self.mean += distance / self.count
                self.squares += distance * (reward - self.mean)
            deviation = (self.squares / self.count) ** 0.5
            varies = deviation > 1e-6 * abs(self.mean)
            rewards = (rewards - self.mean) / deviation if varies else torch.zeros_like(rewards)
        return rewards if self.clip is None else rewards.clamp(-self.clip, self.clip)
