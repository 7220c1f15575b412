"""One epoch with the peer. Runs in its own environment, and writes summary.json as preftune does."""

import json
import random
import sys
import time
from pathlib import Path

import datasets
import transformers
import trl

COMMON = {
    "num_train_epochs": 1,
    "use_cpu": True,
    "bf16": False,
    "gradient_checkpointing": False,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}
IN_FLOAT32 = {"model_init_kwargs": {"dtype": "float32"}}
QUESTION = "POST: {}\n\nRESPONSE A: {}\n\nRESPONSE B: {}\n\nWhich response is better? RESPONSE"

Rows = list[dict]
dataset = datasets.Dataset.from_list


def dpo(model: str, rows: Rows, settings: dict, tuned: bool) -> transformers.Trainer:
    return trl.DPOTrainer(model, args=trl.DPOConfig(**settings, **IN_FLOAT32), train_dataset=dataset(rows))


def kto(model: str, rows: Rows, settings: dict, tuned: bool) -> transformers.Trainer:
    return trl.KTOTrainer(model, args=trl.KTOConfig(**settings, **IN_FLOAT32), train_dataset=dataset(rows))


def reward(model: str, rows: Rows, settings: dict, tuned: bool) -> transformers.Trainer:
    # TRL would append an end token, which DistilBERT lacks. This way both sides get the same tokens.
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    rows = [
        {
            f"{side}_ids": tokenizer(row.get("prompt", "") + row[side])["input_ids"]
            for side in ("chosen", "rejected")
        }
        for row in rows
    ]
    config = trl.RewardConfig(**settings, **IN_FLOAT32)
    return trl.RewardTrainer(model, args=config, train_dataset=dataset(rows))


def orpo(model: str, rows: Rows, settings: dict, tuned: bool) -> transformers.Trainer:
    import peft
    from trl.experimental.orpo import ORPOConfig, ORPOTrainer

    lora = {name: settings.pop(f"lora_{name}") for name in ("r", "alpha", "target_modules")}
    return ORPOTrainer(
        transformers.AutoModelForSeq2SeqLM.from_pretrained(model, dtype="float32", dropout_rate=0.0),
        ORPOConfig(**settings, max_completion_length=settings["max_length"], remove_unused_columns=False),
        train_dataset=dataset(rows),
        processing_class=transformers.AutoTokenizer.from_pretrained(model),
        peft_config=peft.LoraConfig(task_type="SEQ_2_SEQ_LM", lora_alpha=lora.pop("alpha"), **lora),
    )


def judge(model: str, rows: Rows, settings: dict, tuned: bool) -> transformers.Trainer:
    """TRL has no judge, so this is transformers' own trainer."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    fit = {
        "max_length": settings.pop("max_length"),
        "truncation": True,
        "padding": not tuned and "max_length",
    }
    draw, encoded = random.Random(0), []
    for row in rows:
        label, first, second = draw.choice([("A", "chosen", "rejected"), ("B", "rejected", "chosen")])
        question = tokenizer(QUESTION.format(row["prompt"], row[first], row[second]), **fit)
        encoded.append({**question, "labels": tokenizer(text_target=label)["input_ids"]})
    no_dropout = {"dropout_rate": 0.0} if tuned else {}
    return transformers.Seq2SeqTrainer(
        transformers.AutoModelForSeq2SeqLM.from_pretrained(model, dtype="float32", **no_dropout),
        transformers.Seq2SeqTrainingArguments(**settings),
        data_collator=transformers.DataCollatorForSeq2Seq(tokenizer),
        train_dataset=dataset(encoded),
    )


def main(job: str, side: str, model: str, data: str, folder: str, settings: str) -> None:
    rows = [json.loads(line) for line in Path(data).read_text(encoding="utf-8").split("\n") if line]
    build = {make.__name__: make for make in (dpo, kto, reward, orpo, judge)}[job]
    trainer = build(model, rows, COMMON | json.loads(settings) | {"output_dir": folder}, side == "tuned")
    started = time.perf_counter()
    trainer.train()
    summary = {"train_seconds": time.perf_counter() - started, "rows": {"used": len(trainer.train_dataset)}}
    (Path(folder) / "summary.json").write_text(json.dumps(summary))


if __name__ == "__main__":
    main(*sys.argv[1:])
