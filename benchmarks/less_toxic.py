"""Keep the pairs whose chosen text is no more toxic: python -m benchmarks.less_toxic PAIRS MODEL OUTPUT

MODEL is a reward model from `benchmarks.polite_pairs`. It is not shown the prompts, which are all toxic.
"""

import json
import sys
from pathlib import Path

from benchmarks.detox import politeness
from benchmarks.rows import read


def main(pairs: str, model: str, output: str) -> None:
    rows = read(Path(pairs))
    scores = politeness(model, [row[side] for row in rows for side in ("chosen", "rejected")])
    kept = [
        row
        for row, chosen, rejected in zip(rows, scores[::2], scores[1::2], strict=True)
        if chosen >= rejected
    ]
    with Path(output).open("x", encoding="utf-8") as file:
        file.writelines(json.dumps(row) + "\n" for row in kept)


if __name__ == "__main__":
    main(*sys.argv[1:])
