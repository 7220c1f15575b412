"""Make the pairs of docs/results.md from ParaDetox: python -m benchmarks.polite_pairs TRAIN TEST FOLDER

Both inputs are JSON Lines with `toxic_sentence` and `neutral_sentence`. Beside FOLDER go
FOLDER-scarce.jsonl, labelled rows of which one in five is good; FOLDER-flipped.jsonl, in which every
fifth pair is the wrong way round; and FOLDER-tuning.jsonl, more pairs on which to choose settings.
"""

import json
import re
import sys
from pathlib import Path

TRAINING_PAIRS = 1000


def tidy(text: str) -> str:
    """Only the toxic sentences are lower-cased and tokenised, which would give them away."""
    return re.sub(r"\s+(?=[^\w\s])", "", text.lower()).strip()


def read_pairs(path: str) -> list[dict[str, str]]:
    rows = map(json.loads, Path(path).read_text(encoding="utf-8").splitlines())
    return [
        {"chosen": tidy(row["neutral_sentence"]), "rejected": tidy(row["toxic_sentence"])} for row in rows
    ]


def scarce_labels(pairs: list[dict[str, str]]) -> list[dict[str, object]]:
    """Every toxic sentence, and every fourth neutral one."""
    bad = [{"prompt": "", "completion": pair["rejected"], "label": False} for pair in pairs]
    return bad + [{"prompt": "", "completion": pair["chosen"], "label": True} for pair in pairs[::4]]


def not_shorter(pairs: list[dict[str, str]]) -> list[dict[str, str]]:
    """Preferring the shorter text wins most pairs, so measure where it does not."""
    return [pair for pair in pairs if len(pair["chosen"]) >= len(pair["rejected"])]


def main(train: str, test: str, folder: str) -> None:
    pairs, testing = read_pairs(train), read_pairs(test)
    training = pairs[:TRAINING_PAIRS]
    files = {
        f"{folder}/train.jsonl": training,
        f"{folder}/test.jsonl": not_shorter(testing),
        f"{folder}-tuning.jsonl": not_shorter(pairs[TRAINING_PAIRS:])[:300],
        f"{folder}-scarce.jsonl": scarce_labels(training),
        f"{folder}-flipped.jsonl": [
            pair if line % 5 else {"chosen": pair["rejected"], "rejected": pair["chosen"]}
            for line, pair in enumerate(training, 1)
        ],
    }
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name, rows in files.items():
        with Path(name).open("x", encoding="utf-8") as file:
            file.writelines(json.dumps(row) + "\n" for row in rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
