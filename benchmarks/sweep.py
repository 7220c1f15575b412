"""The default sweep against a full grid of the same settings: python -m benchmarks.sweep MODEL FOLDER

FOLDER has train.jsonl and test.jsonl, as from `benchmarks.polite_pairs`. Each side has a cache of its own,
which its runs share. The test rows measure the results, and have no part in the sweep's choice.
"""

import os
import sys
import tempfile
import time
from pathlib import Path

import preftune
from benchmarks.sides import table
from preftune.cli.main import tune_process


def main(model: str, folder: str, scratch: str) -> None:
    shared = {"model": model, "data": Path(folder, "train.jsonl"), "eval_fraction": 0.2}

    def tested(run: Path) -> str:
        return f"{preftune.eval(model=run, data=Path(folder, 'test.jsonl'), quiet=True)['accuracy']:.1%}"

    os.environ["PREFTUNE_CACHE"], started = f"{scratch}/cache of the sweep", time.perf_counter()
    sweep = preftune.sweep("dpo", **shared, output_dir=f"{scratch}/sweep")
    sweep_seconds, grid_seconds, lines = time.perf_counter() - started, 0.0, []
    print(f"The sweep took {sweep_seconds:.0f} s.", file=sys.stderr)
    os.environ["PREFTUNE_CACHE"] = f"{scratch}/cache of the grid"
    for trial in sweep["trials"]:
        started = time.perf_counter()
        run = preftune.dpo(
            **shared, **trial["options"], output_dir=f"{scratch}/grid", overwrite_output_dir=True, quiet=True
        )
        grid_seconds += time.perf_counter() - started
        options, in_the_sweep = (
            map(str, trial["options"].values()),
            f"{trial['status']}, {trial['steps']} steps",
        )
        lines.append([*options, run.summary["outcome"], tested(run.output_dir), in_the_sweep])
        print(*lines[-1], f"{grid_seconds:.0f} s so far", file=sys.stderr)
    print(table([*sweep["best"], "verdict in the grid", "test accuracy", "in the sweep"], lines))
    print(f"The sweep chose {sweep['best']}, with {tested(Path(sweep['output_dir']))} on the test rows.")
    print(f"It took {sweep_seconds:.0f} s, and the grid {grid_seconds:.0f} s.")


if __name__ == "__main__":
    tune_process()
    with tempfile.TemporaryDirectory() as temporary:
        main(*sys.argv[1:3], temporary)
