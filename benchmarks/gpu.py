"""Time preftune on one GPU, with random models of real size: python -m benchmarks.gpu [JOB …]

Nothing is downloaded. The peer is TRL if it is installed, and otherwise preftune's own plain, padded path.
"""

import argparse
import sys
import tempfile
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from benchmarks.jobs import ALL_LINEAR, Job
from benchmarks.rows import Lengths, generated, recorded_lengths, text
from benchmarks.sides import HERE, Failed, perform, table


def llama(
    width: int, inner: int, layers: int, *, tied: bool, heads: int = 32, words: int = 128_256
) -> tuple[str, dict]:
    sizes = {
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "vocab_size": words,
    }
    attention = {
        "num_attention_heads": heads,
        "num_key_value_heads": heads // 4,
        "max_position_embeddings": 8192,
    }
    return "llama", sizes | attention | {"tie_word_embeddings": tied}


def flan_t5(width: int, inner: int, layers: int, heads: int, words: int = 32_128) -> tuple[str, dict]:
    sizes = {"d_model": width, "d_ff": inner, "num_layers": layers, "num_heads": heads, "vocab_size": words}
    return "t5", sizes | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}


MODELS = {
    "llama-1b": llama(2048, 8192, 16, tied=True),
    "llama-8b": llama(4096, 14336, 32, tied=False),
    "flan-t5-large": flan_t5(1024, 2816, 24, heads=16),
}
TOYS = {"llama": llama(64, 64, 2, tied=True, heads=4, words=64), "t5": flan_t5(64, 64, 2, heads=1, words=64)}


class Trial(NamedTuple):
    job: Job
    lengths: Lengths
    times: int
    """How often the lengths are repeated."""
    gpu_cap_gb: int | None = None


def even(prompt: int, answer: int) -> Lengths:
    return {"prompt": [prompt], "chosen": [answer], "rejected": [answer]}


_DPO = Job("dpo", "llama-1b", rows_per_update=32, max_length=1024, tuned_rows_per_pass=4)
_ORPO = Job("orpo", "flan-t5-large", 64, max_length=512, tuned_rows_per_pass=64, lora_targets=("q", "v"))
_IN_24_GB = {"load_in_4bit": True, "gradient_checkpointing": True}
TRIALS = {
    "dpo-even": Trial(_DPO, even(768, 255), times=512),
    "dpo-dialogue": Trial(replace(_DPO, tuned_rows_per_pass=8), recorded_lengths("dpo"), times=48),
    "dpo-system": Trial(replace(_DPO, max_length=2048, system_tokens=449), recorded_lengths("dpo"), times=24),
    "orpo": Trial(_ORPO, recorded_lengths("orpo"), times=24),
    "qlora": Trial(
        Job("dpo", "llama-8b", 8, 2048, lora_targets=ALL_LINEAR, options=_IN_24_GB), even(1536, 511), 32, 24
    ),
}
PAIRS_IN_A_REHEARSAL = 2


def measure(
    name: str, trial: Trial, peer: str | None, arguments: argparse.Namespace, scratch: str
) -> list[str]:
    job, folder = trial.job, Path(scratch, trial.job.model)
    kind, shape = TOYS[MODELS[job.model][0]] if arguments.rehearse else MODELS[job.model]
    making = {"action": "saved", "kind": kind, "shape": shape, "target": str(folder)}
    if not folder.exists():
        print(
            f"made {job.model} on {perform(sys.executable, 'random_models', making)['device']}",
            file=sys.stderr,
        )
    rows = generated({column: sizes * trial.times for column, sizes in trial.lengths.items()})
    rows = [row | {"prompt": f"{text(job.system_tokens)} {row['prompt']}".strip()} for row in rows]
    rows = rows[:PAIRS_IN_A_REHEARSAL] if arguments.rehearse else rows
    settings = job.settings("tuned") | {"bf16": not arguments.rehearse, "use_cpu": arguments.rehearse}
    task = {"action": "timed", "command": job.command, "model": str(folder), "rows": rows, "side": "tuned"}
    task |= {"settings": settings, "gpu_cap_gb": trial.gpu_cap_gb}
    compiling = {"settings": settings | {"torch_compile": arguments.torch_compile}}
    padded = {"settings": settings | {"fast_path": False}}
    sides = [
        (sys.executable, "ours", task | compiling),
        (peer, "peer", task) if peer else (sys.executable, "ours", task | padded),
    ]

    results: list[list[dict]] = [[], []]
    for _ in range(arguments.repeats):
        for label, side, own in zip(("preftune", "the peer"), sides, results, strict=True):
            try:
                own.append(perform(*side))
            except Failed as failure:
                print(f"{name}, {label} failed: {failure}", file=sys.stderr)
    speeds = [max((run["rows"] / run["seconds"] for run in own), default=0) for own in results]
    cells = [
        f"{speed:.2f} pairs/s, {max(run['peak_gb'] for run in own):.1f} GB" if own else "failed"
        for speed, own in zip(speeds, results, strict=True)
    ]
    return [name, *cells, f"{speeds[0] / speeds[1]:.2f}×" if all(speeds) else ""]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"of {', '.join(TRIALS)} (default: all)")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--torch_compile", action="store_true", help="for preftune")
    parser.add_argument("--rehearse", action="store_true", help="toy models on the CPU, to try this script")
    parser.add_argument("--peer_env", type=Path, default=HERE.parent / ".venv-peer", help="where TRL may be")
    arguments = parser.parse_args()
    if unknown := set(arguments.jobs) - set(TRIALS):
        parser.error(f"there is no job {min(unknown)}: choose from {', '.join(TRIALS)}")
    apart = arguments.peer_env.absolute() / "bin" / "python"
    peer = str(apart) if apart.exists() else sys.executable if find_spec("trl") else None

    lines = []
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.jobs or TRIALS:
            lines.append(measure(name, TRIALS[name], peer, arguments, scratch))
            print(" | ".join(lines[-1]), file=sys.stderr)
    print(table(["job", "preftune", "TRL" if peer else "the plain path", "ratio"], lines))
    sys.exit(any(line[1] == "failed" for line in lines))


if __name__ == "__main__":
    main()
