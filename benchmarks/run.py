"""Time preftune and its peer on a CPU, on the same rows: python -m benchmarks.run [JOB[=FILE] …]"""

import argparse
import os
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks import rows as data
from benchmarks import sampling
from benchmarks.jobs import JOBS, Job
from benchmarks.sides import AS_WE_ALLOCATE, HERE, Failed, peer_python, perform, table

SIDES = ("preftune", "tuned", "usual")
HEADER = ["job", "preftune", "tuned peer", "usual peer", "against tuned", "floor", "scores differ by"]


def rows_for(name: str, file: Path | None) -> data.Rows:
    job = JOBS[name]
    if job.system_tokens and not file:
        rows = data.generated(data.recorded_lengths("dpo"))[: job.most_rows]
        system = {"role": "system", "content": data.text(job.system_tokens)}
        return [row | {"prompt": [system, *row["prompt"]]} for row in map(data.as_turns, rows)]
    rows = data.read(file) if file else data.generated(data.recorded_lengths(job.rows_of or name))
    rows = rows[: job.most_rows]
    return list(map(data.as_turns, rows)) if job.as_turns else rows


def measure(name: str, rows: data.Rows, arguments: argparse.Namespace, scratch: str) -> list[str]:
    job, model = JOBS[name], JOBS[name].model
    peer, run = peer_python(arguments.peer_env, job.peer), partial(perform, OMP_NUM_THREADS=arguments.threads)
    if job.command in ("reward", "score"):
        run(sys.executable, "ours", {"action": "with_a_head", "model": model, "target": scratch})
        model = scratch

    def of_side(side: str, action: str) -> dict:
        task = {"action": action, "command": job.command, "model": model, "rows": rows, "side": side}
        task["settings"] = job.settings(side) | {"use_cpu": True}
        if side == "preftune":
            return run(sys.executable, "ours", task)
        return run(peer, job.peer, task, **AS_WE_ALLOCATE if side == "tuned" else {})

    ours, theirs = (of_side(side, "examined") for side in SIDES[:2])
    runs: dict[str, list[dict]] = {side: [] for side in SIDES}
    rates = []
    for repeat in range(arguments.repeats):
        rates.append(run(sys.executable, "floor", {"action": "rate"})["rate"])
        # In turn, so that a slow spell of the machine hits all of them.
        for side in SIDES if repeat < arguments.usual_repeats else SIDES[:2]:
            runs[side].append(last := of_side(side, "timed"))
            print(f"{name}, {side}: {last['seconds']:.1f} s, {last['peak_gb']:.2f} GB", file=sys.stderr)
    print(
        f"{name}: {ours['flops'] / 1e9:,.0f} GFLOP, at up to {max(rates) / 1e9:.0f} a second", file=sys.stderr
    )
    return [name, *cells(job, runs, ours["flops"] / max(rates)), difference(ours["scores"], theirs["scores"])]


def cells(job: Job, runs: dict[str, list[dict]], floor: float) -> list[str]:
    """Each side's best time and highest peak."""
    used = {side: measured[0]["rows"] for side, measured in runs.items() if measured}
    if len(set(used.values())) > 1:
        raise Failed(f"the sides used different numbers of rows: {used}")
    best = {side: min(run["seconds"] for run in runs[side]) for side in used}

    def cell(side: str) -> str:
        speed = f" ({used[side] / best[side]:.1f} rows/s)" if job.command in ("score", "generate") else ""
        return f"{best[side]:.1f} s{speed}, {max(run['peak_gb'] for run in runs[side]):.2f} GB"

    return [
        *(cell(side) if side in used else "not run" for side in SIDES),
        f"{best['tuned'] / best['preftune']:.2f}×",
        f"{floor:.1f} s, exceeded {best['preftune'] / floor:.2f}×",
    ]


def difference(ours: list[list], theirs: list[list]) -> str:
    pairs = [pair for rows in zip(ours, theirs, strict=True) for pair in zip(*rows, strict=True)]
    if isinstance(pairs[0][0], str):
        return f"{sum(a != b for a, b in pairs)} of {len(pairs)} completions"
    return f"{max(abs(a - b) for a, b in pairs):.0e}"


def main() -> None:
    parser, names = argparse.ArgumentParser(description=__doc__), [*JOBS, "sampling"]
    parser.add_argument("jobs", nargs="*", metavar="JOB[=FILE]", help=f"of {', '.join(names)} (default: all)")
    parser.add_argument("--data", type=Path, help="a folder of JOB.jsonl (default: random words, as many)")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--usual_repeats", type=int, default=1, help="of the usual peer, which is slow")
    parser.add_argument("--threads", default="2")
    parser.add_argument("--peer_env", type=Path, default=HERE.parent / ".venv-peer")
    parser.add_argument(
        "--vllm_python", type=Path, default=os.environ.get("VLLM_PYTHON"), help="for sampling"
    )
    parser.add_argument("--enforce_eager", action="store_true", help="for vLLM, which otherwise compiles")
    arguments = parser.parse_args()
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1")
    jobs = []
    for name, _, file in (job.partition("=") for job in arguments.jobs or names):
        if name not in names:
            parser.error(f"there is no job {name}: choose from {', '.join(names)}")
        owner = "system" if name == "sampling" else name
        path = (
            Path(file)
            if file
            else arguments.data and arguments.data / f"{JOBS[owner].rows_of or owner}.jsonl"
        )
        if path and not path.is_file():
            parser.error(f"{path} does not exist")
        jobs.append((name, rows_for(owner, path)))

    lines, failures = [], []
    for name, rows in jobs:
        try:
            with tempfile.TemporaryDirectory() as scratch:
                sampled = name == "sampling"
                lines.append(
                    sampling.measure(rows, arguments) if sampled else measure(name, rows, arguments, scratch)
                )
            print(" | ".join(lines[-1]), file=sys.stderr)
        except Failed as failure:
            print(f"{name} failed: {failure}", file=sys.stderr)
            failures.append(name)
    print(table(HEADER, lines))
    sys.exit(f"failed: {', '.join(failures)}" if failures else 0)


if __name__ == "__main__":
    main()
