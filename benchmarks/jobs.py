"""What is timed, and how each side is set up for it."""

from dataclasses import dataclass, field
from typing import Any

GPT2, DISTILBERT = "distilbert/distilgpt2", "distilbert/distilbert-base-uncased"
FLAN_T5, MODERNBERT = "google/flan-t5-small", "answerdotai/ModernBERT-base"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SENTIMENT = f"{DISTILBERT}-finetuned-sst-2-english"


@dataclass(frozen=True)
class Job:
    command: str
    model: str
    rows_per_update: int
    """Where nothing is trained, the usual peer's batch."""
    max_length: int
    tuned_rows_per_pass: int = 1
    usual_rows_per_pass: int | None = None
    """By default the whole update."""
    lora_targets: tuple[str, ...] = ()
    options: dict[str, Any] = field(default_factory=dict)
    """Further ones, which both sides know by the same names."""
    rows_of: str | None = None
    """The job whose data it takes, if it has none of its own."""
    most_rows: int | None = None
    as_turns: bool = False
    system_tokens: int = 0
    """Of a system prompt that all generated rows have. They are otherwise those of `dpo`."""

    @property
    def peer(self) -> str:
        """The name of its script, its requirements and its environment."""
        return "peer_ppo" if self.command == "ppo" else "peer"

    def settings(self, side: str) -> dict[str, Any]:
        tuned, usual = self.tuned_rows_per_pass, self.usual_rows_per_pass or self.rows_per_update
        per_pass = tuned if side == "tuned" else usual
        if self.command == "ppo":
            return self.options | {"batch_size": self.rows_per_update}
        settings = self.options | {"max_length": self.max_length}
        if self.command in ("score", "generate"):
            return settings | ({} if side == "preftune" else {"batch_size": per_pass})
        if self.lora_targets:
            settings |= {"lora_r": 16, "lora_alpha": 32, "lora_target_modules": list(self.lora_targets)}
        return settings | {
            "per_device_train_batch_size": per_pass,
            "gradient_accumulation_steps": self.rows_per_update // per_pass,
            "learning_rate": 1e-5,
        }


_PPO = {
    "reward_model": SENTIMENT,
    "reward_label": "POSITIVE",
    "learning_rate": 1.41e-5,
    "ppo_epochs": 4,
    "init_kl_coef": 0.2,
    "target": 6,
    "min_reply_budget": 4,
    "max_new_tokens": 29,
}
ALL_LINEAR = tuple(f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down"))

JOBS = {
    "dpo": Job("dpo", GPT2, rows_per_update=8, max_length=1024),
    "kto": Job("kto", GPT2, rows_per_update=8, max_length=1024, tuned_rows_per_pass=2),
    "ppo": Job("ppo", GPT2, rows_per_update=128, max_length=1024, options=_PPO),
    "orpo": Job("orpo", FLAN_T5, 4, max_length=512, tuned_rows_per_pass=4, lora_targets=("q", "v")),
    "reward": Job("reward", DISTILBERT, rows_per_update=16, max_length=512),
    "modernbert": Job("reward", MODERNBERT, rows_per_update=16, max_length=512, rows_of="reward"),
    "judge": Job("judge", FLAN_T5, rows_per_update=8, max_length=640, usual_rows_per_pass=4),
    "chat": Job(
        "dpo",
        SMOLLM2,
        rows_per_update=4,
        max_length=1024,
        lora_targets=ALL_LINEAR,
        rows_of="dpo",
        most_rows=12,
        as_turns=True,
    ),
    "system": Job(
        "dpo", SMOLLM2, 8, max_length=2048, lora_targets=ALL_LINEAR, most_rows=16, system_tokens=449
    ),
    "score": Job("score", DISTILBERT, rows_per_update=16, max_length=512, rows_of="reward"),
    "generate": Job(
        "generate", GPT2, 16, 1024, tuned_rows_per_pass=128, options={"max_new_tokens": 32}, rows_of="ppo"
    ),
}
