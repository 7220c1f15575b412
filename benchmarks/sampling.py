"""The `sampling` job: eight completions of up to 48 tokens, to each of eight prompts with one system prompt.

The peer is vLLM on the same CPU. It is not installed here, since its own CPU builds are not on PyPI.
"""

import argparse
import sys

from benchmarks.jobs import SMOLLM2
from benchmarks.rows import Rows
from benchmarks.sides import AS_WE_ALLOCATE, perform

PROMPTS = 8
SETTINGS = {"num_samples": 8, "max_new_tokens": 48}
_ON_A_CPU = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
_OFFLINE = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}


def measure(rows: Rows, arguments: argparse.Namespace) -> list[str]:
    prompts = [row["prompt"][:2] for row in rows[-PROMPTS:]]
    task = {"action": "sampled", "model": SMOLLM2, "prompts": prompts} | SETTINGS
    sides = {"preftune": (sys.executable, "ours", task, {})}
    if arguments.vllm_python:
        theirs = task | {"enforce_eager": arguments.enforce_eager}
        sides["vLLM"] = (
            arguments.vllm_python.absolute(),
            "peer_vllm",
            theirs,
            AS_WE_ALLOCATE | _ON_A_CPU | _OFFLINE,
        )
    runs: dict[str, list[dict]] = {name: [] for name in sides}
    for _ in range(arguments.repeats):
        for name, (python, script, own, variables) in sides.items():
            runs[name].append(
                last := perform(python, script, own, OMP_NUM_THREADS=arguments.threads, **variables)
            )
            print(f"sampling, {name}: {last['tokens']} tokens in {last['seconds']:.1f} s", file=sys.stderr)
    speeds = [max(run["tokens"] / run["seconds"] for run in own) for own in runs.values()]
    cells = [
        f"{speed:.0f} tokens/s, {max(run['peak_gb'] for run in own):.2f} GB"
        for speed, own in zip(speeds, runs.values(), strict=True)
    ]
    if not arguments.vllm_python:
        return ["sampling", *cells, "not run: set VLLM_PYTHON", "", "", "", ""]
    return ["sampling", *cells, "", f"{speeds[0] / speeds[1]:.2f}×", "", ""]
