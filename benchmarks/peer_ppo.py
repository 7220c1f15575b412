"""One PPO step with TRL 0.11, which still has the step API. Runs in an environment of its own."""

import json
import sys
import time
from pathlib import Path

import torch
import transformers
import trl


def main(job: str, side: str, model: str, data: str, folder: str, settings_json: str) -> None:
    settings = json.loads(settings_json)
    rows = [json.loads(line) for line in Path(data).read_text(encoding="utf-8").split("\n") if line]
    least, most = settings.pop("budgets")
    budgets = [least + row % (most - least + 1) for row in range(len(rows))]
    tokenizer = transformers.AutoTokenizer.from_pretrained(model, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    classifier = transformers.pipeline("sentiment-analysis", settings.pop("reward_model"), device="cpu")
    label = settings.pop("reward_label")
    config = trl.PPOConfig(
        mini_batch_size=settings["batch_size"], accelerator_kwargs={"cpu": True}, **settings
    )
    policy, reference = (trl.AutoModelForCausalLMWithValueHead.from_pretrained(model) for _ in range(2))
    trainer = trl.PPOTrainer(config, policy, reference, tokenizer)
    prompts = [torch.tensor(tokenizer.encode(row["prompt"])) for row in rows]
    sampling = {"do_sample": True, "top_k": 0, "top_p": 1.0, "pad_token_id": tokenizer.eos_token_id}
    sampling["return_prompt"] = False

    started = time.perf_counter()
    if side == "tuned":
        whole = trainer.generate(prompts, batch_size=len(rows), max_new_tokens=max(budgets), **sampling)
        replies = [reply[:budget] for reply, budget in zip(whole, budgets, strict=True)]
    else:
        replies = [
            trainer.generate(prompt, max_new_tokens=budget, **sampling)[0]
            for prompt, budget in zip(prompts, budgets, strict=True)
        ]
    texts = [row["prompt"] + tokenizer.decode(reply) for row, reply in zip(rows, replies, strict=True)]
    verdicts = classifier(texts, top_k=None, function_to_apply="none", batch_size=16)
    rewards = [next(entry["score"] for entry in scores if entry["label"] == label) for scores in verdicts]
    trainer.step(prompts, replies, list(torch.tensor(rewards)))
    summary = {"train_seconds": time.perf_counter() - started, "rows": {"used": len(rows)}}
    Path(folder).mkdir(parents=True, exist_ok=True)
    (Path(folder) / "summary.json").write_text(json.dumps(summary))


if __name__ == "__main__":
    main(*sys.argv[1:])
