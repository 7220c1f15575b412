"""Measure a sentiment policy with plain transformers: python -m benchmarks.sentiment reviews.jsonl MODEL …"""

import argparse
import json
import random
from pathlib import Path

import torch
import transformers

START = "distilbert/distilgpt2"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
REPLY_TOKENS = 16
BATCH = 50


def openings(path: Path, tokenizer, number: int) -> list[list[int]]:
    """The first 2 to 7 tokens of a random sample of the reviews over 200 characters."""
    texts = [json.loads(line)["text"] for line in path.read_text(encoding="utf-8").split("\n") if line]
    draw = random.Random(0)
    chosen = draw.sample([text for text in texts if len(text) > 200], number)
    return [tokenizer.encode(text[:200])[: draw.randint(2, 7)] for text in chosen]


@torch.no_grad()
def continue_and_measure(policy, start, tokenizer, prompts: list[list[int]]) -> tuple[list[str], list[float]]:
    """The texts, and for each the exact KL divergence of its next-token distributions, summed."""
    inputs = tokenizer.pad({"input_ids": prompts}, return_tensors="pt")
    end, width = tokenizer.eos_token_id, inputs["input_ids"].shape[1]
    ids = policy.generate(**inputs, do_sample=True, top_k=0, max_new_tokens=REPLY_TOKENS, pad_token_id=end)
    ended = ids[:, width:] == end
    in_reply = ended.cumsum(1) - ended.long() == 0
    mask = torch.cat([inputs["attention_mask"], in_reply], dim=1)
    whole = {"input_ids": ids, "attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
    p, q = (model(**whole).logits[:, width - 1 : -1].log_softmax(-1) for model in (policy, start))
    kl = ((p.exp() * (p - q)).sum(-1) * in_reply).sum(1)
    return tokenizer.batch_decode(ids, skip_special_tokens=True), kl.tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reviews", type=Path)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--prompts", type=int, default=500)
    arguments = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(START, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    start = transformers.AutoModelForCausalLM.from_pretrained(START)
    classifier = transformers.pipeline("text-classification", CLASSIFIER)
    prompts = openings(arguments.reviews, tokenizer, arguments.prompts)
    for name in arguments.models:
        torch.manual_seed(0)
        policy, texts, kl = transformers.AutoModelForCausalLM.from_pretrained(name), [], []
        for first in range(0, len(prompts), BATCH):
            written, distances = continue_and_measure(
                policy, start, tokenizer, prompts[first : first + BATCH]
            )
            texts, kl = texts + written, kl + distances
        positive = sum(verdict["label"] == "POSITIVE" for verdict in classifier(texts, batch_size=BATCH))
        print(f"{name}: {positive / len(texts):.1%} positive, KL {sum(kl) / len(kl):.2f} nats a reply")
        print("\n".join(f"  {text!r}" for text in texts[:10]), flush=True)


if __name__ == "__main__":
    main()
