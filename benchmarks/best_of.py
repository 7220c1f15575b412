"""Whether best of 8 goes by length: python -m benchmarks.best_of POSTS REWARD_MODEL …

POSTS has a column prompt. A small chat model summarises each post, and each reward model picks a summary.
"""

import argparse
from pathlib import Path

import numpy as np

import preftune
from benchmarks import figures
from benchmarks.rows import read
from benchmarks.sides import table

POLICY = "HuggingFaceTB/SmolLM2-135M-Instruct"
REQUEST = "{post}\n\nSummarise this post in one or two sentences."
SAMPLES = 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("posts", type=Path)
    parser.add_argument("reward_models", nargs="+")
    parser.add_argument("--prompts", type=int, default=50)
    options = parser.parse_args()
    posts = [*dict.fromkeys(row["prompt"] for row in read(options.posts))][: options.prompts]
    rows = [
        {"post": post, "prompt": [{"role": "user", "content": REQUEST.format(post=post)}]} for post in posts
    ]
    written = preftune.generate(
        model=POLICY, data=rows, num_samples=SAMPLES, temperature=0.7, max_new_tokens=64, max_length=768
    )
    summaries = [{"prompt": row["post"], "completion": row["completion"]} for row in written]
    lengths = np.reshape([len(row["completion"]) for row in summaries], (-1, SAMPLES))

    lines = [["chance", f"{(lengths == lengths.max(1, keepdims=True)).mean():.1%}", f"{lengths.mean():.0f}"]]
    lines.append(["length", "100%", f"{lengths.max(1).mean():.0f}"])
    for model in options.reward_models:
        rewards = np.reshape(
            [row["score"] for row in preftune.score(model=model, data=summaries)], lengths.shape
        )
        picked = lengths[np.arange(len(posts)), rewards.argmax(1)]
        longest = (picked == lengths.max(1)).tolist()
        lines.append([model, figures.share(longest), figures.mean(picked.tolist(), ".0f")])
    print(table(["picked by", "is the longest", "characters"], lines))


if __name__ == "__main__":
    main()
