"""Time one epoch of preftune and of its peer on the same rows: python -m benchmarks.run dpo=FILE …"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import venv
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).parent
SIDES = ("preftune", "tuned", "usual")
KEEP_FREED_PAGES = {"MALLOC_MMAP_THRESHOLD_": "2000000000", "MALLOC_TRIM_THRESHOLD_": "4000000000"}


@dataclass(frozen=True)
class Job:
    model: str
    rows_per_update: int
    max_length: int
    tuned_rows_per_pass: int = 1
    usual_rows_per_pass: int | None = None
    """By default the whole update."""
    lora_targets: tuple[str, ...] = ()
    peer: str = "peer"
    """The name of its script, its requirements and its environment."""


JOBS = {
    "reward": Job("distilbert/distilbert-base-uncased", rows_per_update=16, max_length=512),
    "dpo": Job("distilbert/distilgpt2", rows_per_update=8, max_length=1024),
    "kto": Job("distilbert/distilgpt2", rows_per_update=8, max_length=1024, tuned_rows_per_pass=2),
    "orpo": Job(
        "google/flan-t5-small",
        rows_per_update=4,
        max_length=512,
        tuned_rows_per_pass=4,
        lora_targets=("q", "v"),
    ),
    "judge": Job("google/flan-t5-small", rows_per_update=8, max_length=640, usual_rows_per_pass=4),
    "ppo": Job("distilbert/distilgpt2", rows_per_update=128, max_length=1024, peer="peer_ppo"),
}
PPO = {
    "reward_model": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "reward_label": "POSITIVE",
    "learning_rate": 1.41e-5,
    "ppo_epochs": 4,
    "init_kl_coef": 0.2,
    "target": 6,
}
REPLY_BUDGETS = (4, 29)


@dataclass(frozen=True)
class Measurement:
    seconds: float
    peak_gb: float
    rows: int


def peer_python(folder: Path, peer: str) -> Path:
    """Install the peer, unless the folder has these very versions already."""
    suffix = peer.removeprefix("peer").replace("_", "-")
    folder, requirements = folder.with_name(folder.name + suffix), HERE / f"peer{suffix}-requirements.txt"
    python, installed = folder / "bin" / "python", folder / requirements.name
    if not installed.exists() or installed.read_text() != requirements.read_text():
        print(f"installing the peer in {folder}", file=sys.stderr)
        venv.create(folder, with_pip=True, symlinks=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", "-r", requirements], check=True)
        installed.write_text(requirements.read_text())
    return python


def command(side: str, name: str, data: str, folder: str, peer: Path) -> list[str]:
    job = JOBS[name]
    settings = ppo_settings(job, side) if name == "ppo" else offline_settings(job, side)
    if side != "preftune":
        script = HERE / f"{job.peer}.py"
        return [str(peer), str(script), name, side, job.model, data, folder, json.dumps(settings)]
    ours = {"model": job.model, "data": data, "output_dir": folder, "eval_fraction": 0, "use_cpu": True}
    if job.lora_targets:
        ours |= {"use_peft": True, "lora_target_modules": ",".join(job.lora_targets)}
    return [sys.executable, "-m", "preftune", name, *(f"--{k}={v}" for k, v in (settings | ours).items())]


def ppo_settings(job: Job, side: str) -> dict[str, object]:
    least, most = REPLY_BUDGETS
    if side == "preftune":
        return PPO | {"batch_size": job.rows_per_update, "min_reply_budget": least, "max_new_tokens": most}
    return PPO | {"batch_size": job.rows_per_update, "budgets": REPLY_BUDGETS}


def offline_settings(job: Job, side: str) -> dict[str, object]:
    per_pass = job.tuned_rows_per_pass if side == "tuned" else job.usual_rows_per_pass or job.rows_per_update
    settings: dict[str, object] = {
        "per_device_train_batch_size": per_pass,
        "gradient_accumulation_steps": job.rows_per_update // per_pass,
        "max_length": job.max_length,
        "learning_rate": 1e-5,
    }
    if job.lora_targets:
        settings |= {"lora_r": 16, "lora_alpha": 32, "lora_target_modules": job.lora_targets}
    return settings


def measure(side: str, name: str, data: str, peer: Path, threads: int) -> Measurement:
    """A process of its own, with an empty cache, so that its peak memory is its own too."""
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+") as log:
        folder = Path(scratch, "run")
        environment = os.environ | {"OMP_NUM_THREADS": str(threads), "PREFTUNE_CACHE": scratch}
        environment |= KEEP_FREED_PAGES if side == "tuned" else {}
        process = subprocess.Popen(
            command(side, name, data, str(folder), peer), env=environment, stdout=log, stderr=log
        )
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            log.seek(0)
            sys.exit(f"{log.read()[-3000:]}\n{side} failed on {name}")
        summary = json.loads((folder / "summary.json").read_text())
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Measurement(summary["train_seconds"], peak_bytes / 1e9, summary["rows"]["used"])


def table_row(name: str, runs: dict[str, list[Measurement]]) -> str:
    """Each side's best time and highest peak."""
    rows = {side: measured[0].rows for side, measured in runs.items()}
    if len(set(rows.values())) > 1:
        sys.exit(f"{name}: the sides trained on different numbers of rows, {rows}.")
    best = {side: min(run.seconds for run in measured) for side, measured in runs.items()}
    cells = [f"{best[side]:.1f} s, {max(run.peak_gb for run in runs[side]):.1f} GB" for side in SIDES]
    ratios = [f"{best[side] / best['preftune']:.2f}×" for side in SIDES[1:]]
    return f"| {' | '.join([name, str(rows['preftune']), *cells, *ratios])} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="+", metavar="JOB=FILE", help=f"{' or '.join(JOBS)}, with JSON Lines")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--peer_env", type=Path, default=HERE.parent / ".venv-peer")
    arguments = parser.parse_args()
    jobs = [job.partition("=")[::2] for job in arguments.jobs]
    for name, data in jobs:
        if name not in JOBS or not Path(data).is_file():
            parser.error(f"{name}={data}: give {' or '.join(JOBS)}, then =, then a file that exists")

    peers = {name: peer_python(arguments.peer_env, JOBS[name].peer) for name, _ in jobs}
    lines = [
        "| job | rows | preftune | tuned peer | usual peer | against tuned | against usual |",
        "| --- " * 7 + "|",
    ]
    for name, data in jobs:
        runs: dict[str, list[Measurement]] = {side: [] for side in SIDES}
        for _ in range(arguments.repeats):
            for side in SIDES:  # in turn, so that a slow spell of the machine hits all of them
                runs[side].append(run := measure(side, name, data, peers[name], arguments.threads))
                print(f"{name}, {side}: {run.seconds:.1f} s, {run.peak_gb:.1f} GB", file=sys.stderr)
        lines.append(table_row(name, runs))
    print("\n".join(lines))


if __name__ == "__main__":
    main()
