"""Time KTO on conversations in which every reply is rated: python -m benchmarks.conversations

The rows are random words. `--shuffle_by` is tried both ways.
"""

import argparse
import random
import sys

from benchmarks.jobs import ALL_LINEAR, SMOLLM2, Job
from benchmarks.rows import Rows, text
from benchmarks.sides import perform, table

CONVERSATIONS, REPLIES = 4, 8
JOB = Job("kto", SMOLLM2, rows_per_update=REPLIES, max_length=2048, lora_targets=ALL_LINEAR)


def rated_replies(conversation: int) -> Rows:
    draw, turns, rows = random.Random(conversation), [], []
    for reply in range(REPLIES):
        for role, longest in (("user", 30), ("assistant", 70)):
            turns.append(
                {"role": role, "content": text(draw.randint(10, longest), conversation, reply, role).strip()}
            )
        rows.append({"prompt": turns[:-1], "completion": turns[-1:], "label": reply % 2 == 0})
    return rows


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    rows = [row for conversation in range(CONVERSATIONS) for row in rated_replies(conversation)]
    task = {"action": "timed", "command": "kto", "model": JOB.model, "rows": rows, "side": "preftune"}
    lines = []
    for way in ("row", "conversation"):
        settings = JOB.settings("preftune") | {"use_cpu": True, "shuffle_by": way}
        run = perform(sys.executable, "ours", task | {"settings": settings})
        lines.append([way, f"{run['seconds']:.1f} s", f"{run['peak_gb']:.2f} GB"])
    print(table(["shuffled by", "time", "memory"], lines))


if __name__ == "__main__":
    main()
