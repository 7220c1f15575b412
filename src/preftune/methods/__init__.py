"""One short file for each method: its options, the examples it learns from, and its loss."""

from preftune.methods.base import BaseMethod
from preftune.methods.dpo import DPO
from preftune.methods.grpo import GRPO
from preftune.methods.judge import Judge
from preftune.methods.kto import KTO
from preftune.methods.online_dpo import OnlineDPO
from preftune.methods.orpo import ORPO
from preftune.methods.ppo import PPO
from preftune.methods.reward import Reward
from preftune.methods.sft import SFT

METHODS: dict[str, type[BaseMethod]] = {
    m.name: m for m in (SFT, Reward, Judge, DPO, ORPO, KTO, PPO, GRPO, OnlineDPO)
}
