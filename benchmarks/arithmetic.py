"""How much of a gain in arithmetic is only format: python -m benchmarks.arithmetic TEST_FILE RUN

It decodes greedily with plain transformers, and marks the answers itself.
"""

import argparse
import re
from pathlib import Path

import peft
import torch
import transformers
from scipy.stats import norm

from benchmarks.rows import Rows, read
from benchmarks.sides import table

WAYS = {
    "the last number in 16 tokens, as trained": ("", 16, -1),
    "the first number, once the answer is begun with the sum and =": ("{sum} =", 6, 0),
}
"""How the answer begins, its budget, and which of its numbers counts."""


@torch.no_grad()
def marks(model, tokenizer, rows: Rows, opening: str, budget: int, which: int) -> torch.Tensor:
    turns = [[{"role": "user", "content": row["prompt"]}] for row in rows]
    asked = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
    texts = [text + opening.format(**row) for text, row in zip(asked, rows, strict=True)]
    inputs = tokenizer(texts, padding=True, padding_side="left", return_tensors="pt")
    ids = model.generate(**inputs, max_new_tokens=budget, do_sample=False)[:, inputs["input_ids"].shape[1] :]
    numbers = [re.findall(r"-?\d+", text) for text in tokenizer.batch_decode(ids, skip_special_tokens=True)]
    right = [bool(own) and int(own[which]) == row["answer"] for own, row in zip(numbers, rows, strict=True)]
    return torch.tensor(right, dtype=torch.float64)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("test_file", type=Path)
    parser.add_argument("run")
    arguments = parser.parse_args()
    rows, lines = read(arguments.test_file), []
    model = peft.AutoPeftModelForCausalLM.from_pretrained(arguments.run, dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.run)
    for name, way in WAYS.items():
        with model.disable_adapter():
            before = marks(model, tokenizer, rows, *way)
        after = marks(model, tokenizer, rows, *way)
        gains = 100 * (after - before)
        ends = norm.interval(0.95, gains.mean(), gains.std() / len(rows) ** 0.5)
        gain = "{:+.1f} ({:+.1f} to {:+.1f})".format(gains.mean(), *ends)
        lines.append([name, f"{before.mean():.1%}", f"{after.mean():.1%}", gain])
    print(table(["the answer is", "before", "after", "gain in points"], lines))


if __name__ == "__main__":
    main()
