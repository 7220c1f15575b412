"""Time sampling against vLLM on the same CPU: python -m benchmarks.sampling VLLM_PYTHON

Eight completions of up to 48 tokens, to each of eight prompts that share a system prompt.
"""

import argparse
import sys
from pathlib import Path

from benchmarks.jobs import SMOLLM2
from benchmarks.run import rows_for
from benchmarks.sides import AS_WE_ALLOCATE, perform, table

PROMPTS = 8
SETTINGS = {"num_samples": 8, "max_new_tokens": 48}
_ON_A_CPU = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
_OFFLINE = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("vllm_python", type=Path, help="a Python that has vLLM")
    parser.add_argument("--data", type=Path, help="a folder with system.jsonl (default: random words)")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--threads", default="2")
    parser.add_argument("--enforce_eager", action="store_true", help="for vLLM, which otherwise compiles")
    arguments = parser.parse_args()
    rows = rows_for("system", arguments.data and arguments.data / "system.jsonl")[-PROMPTS:]
    task = {"action": "sampled", "model": SMOLLM2, "prompts": [row["prompt"][:2] for row in rows]} | SETTINGS
    sides = {
        "preftune": (sys.executable, "ours", task, {}),
        "vLLM": (
            arguments.vllm_python.absolute(),
            "peer_vllm",
            task | {"enforce_eager": arguments.enforce_eager},
            AS_WE_ALLOCATE | _ON_A_CPU | _OFFLINE,
        ),
    }
    runs: dict[str, list[dict]] = {name: [] for name in sides}
    for _ in range(arguments.repeats):
        for name, (python, script, own, variables) in sides.items():
            runs[name].append(
                last := perform(python, script, own, OMP_NUM_THREADS=arguments.threads, **variables)
            )
            print(f"{name}: {last['tokens']} tokens in {last['seconds']:.1f} s", file=sys.stderr)
    speeds = [max(run["tokens"] / run["seconds"] for run in own) for own in runs.values()]
    cells = [
        f"{speed:.0f} tokens/s, {max(run['peak_gb'] for run in own):.2f} GB"
        for speed, own in zip(speeds, runs.values(), strict=True)
    ]
    print(table([*sides, "ratio"], [[*cells, f"{speeds[0] / speeds[1]:.2f}×"]]))


if __name__ == "__main__":
    main()
