"""How DPO's memory and time grow with the completions and with the rows: python -m benchmarks.growth"""

import sys
import tempfile

from benchmarks.gpu import even, llama
from benchmarks.rows import generated
from benchmarks.sides import perform, table

CASES = [(1, 4000), (10, 4000), (60, 32), (600, 32)]
"""Pairs, and the tokens in each completion."""


def main() -> None:
    kind, shape = llama(128, 512, 4, tied=False, heads=4, words=150_000)
    lines = []
    with tempfile.TemporaryDirectory() as model:
        perform(
            sys.executable,
            "random_models",
            {"action": "saved", "kind": kind, "shape": shape, "target": model},
        )
        for pairs, tokens in CASES:
            rows = generated({column: sizes * pairs for column, sizes in even(32, tokens).items()})
            settings = {"max_length": 4096, "batch_size": 1 if tokens > 1000 else 20, "use_cpu": True}
            task = {"action": "timed", "command": "dpo", "model": model, "rows": rows, "side": "preftune"}
            run = perform(sys.executable, "ours", task | {"settings": settings})
            lines.append([f"{pairs:,}", f"{tokens:,}", f"{run['seconds']:.1f} s", f"{run['peak_gb']:.2f} GB"])
            print(" | ".join(lines[-1]), file=sys.stderr)
    print(table(["pairs", "tokens in a completion", "time", "peak memory"], lines))


if __name__ == "__main__":
    main()
