"""The rows of a job: from a file, or random words of given lengths."""

import json
import random
import re
from pathlib import Path

import yaml

WORDS = re.findall(
    r"\w+",
    "time year people way day man thing life child world school state family group country problem hand part "
    "place case week company system question work number night point home water room mother area money story "
    "fact month book eye job word business issue side kind head house service friend",
)
"""Each is one token, for all the models here."""

Rows = list[dict]
Lengths = dict[str, list[int]]


def recorded_lengths(job: str) -> Lengths:
    return yaml.safe_load(Path(__file__).with_name("lengths.yaml").read_bytes())[job]


def text(size: int, *seed: object) -> str:
    return "".join(f" {word}" for word in random.Random(str(seed)).choices(WORDS, k=size))


def generated(lengths: Lengths) -> Rows:
    """Rows with the same number under `which_prompt` have the same prompt."""
    rows, answers = [], [column for column in lengths if "prompt" not in column]
    for number, size in enumerate(lengths["prompt"]):
        which = lengths["which_prompt"][number] if "which_prompt" in lengths else number
        row: dict = {"prompt": text(size, which).strip()}
        row |= {column: text(lengths[column][number], number, column) for column in answers}
        rows.append(row | ({"label": number % 2 == 0} if "completion" in row else {}))
    return rows


def as_turns(pair: dict) -> dict:
    """A Human/Assistant transcript becomes its turns, and any other prompt the user's one."""
    turns = re.split(r"\n\n(?:Human|Assistant): ?", pair["prompt"].removesuffix("\n\nAssistant:"))
    texts = turns[1:] or turns
    prompt = [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(texts)]
    answers = {
        side: [{"role": "assistant", "content": pair[side].strip()}] for side in ("chosen", "rejected")
    }
    return {"prompt": prompt, **answers}


def read(path: Path) -> Rows:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").split("\n") if line]
