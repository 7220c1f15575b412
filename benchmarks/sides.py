"""Run one side of a job in a process of its own, so that its caches and its peak memory are its own too.

Each side is a script that takes a task as a JSON file, and writes its result beside it.
"""

import json
import os
import subprocess
import sys
import tempfile
import venv
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
AS_WE_ALLOCATE = {
    "MALLOC_MMAP_THRESHOLD_": "2000000000",
    "MALLOC_TRIM_THRESHOLD_": "4000000000",
    "THP_MEM_ALLOC_ENABLE": "1",
}
COMPARED_ROWS = 4
FIXED_COMPLETION = " a good film to see"
"""For comparing scores where the rows are only prompts."""
WARM_UP = [{"role": "user", "content": "Hello."}]


class Failed(Exception):
    """With the end of what the process said."""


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
    return python.absolute()


def perform(python: Path | str, script: str, task: dict[str, Any], **variables: str) -> dict[str, Any]:
    """A child starts out with its parent's peak memory, so the caller must stay small: no torch."""
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+") as log:
        file = Path(scratch, "task.json")
        file.write_text(json.dumps(task | {"folder": str(Path(scratch, "run"))}))
        process = subprocess.Popen(
            [python, "-m", f"benchmarks.{script}", file],
            env=os.environ | {"PREFTUNE_CACHE": scratch} | variables,
            cwd=HERE.parent,
            stdout=log,
            stderr=log,
        )
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            log.seek(0)
            raise Failed(log.read()[-3000:])
        result = json.loads(file.with_name("result.json").read_text())
    return {"peak_gb": usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9} | result


def serve(*actions: Any) -> None:
    """In the side's process: do the task that the command line names, with the action that it asks for."""
    file = Path(sys.argv[1])
    task = json.loads(file.read_text())
    action = {action.__name__: action for action in actions}[task.pop("action")]
    cap = task.pop("gpu_cap_gb", None)
    import torch

    if cap and torch.cuda.is_available():
        whole = torch.cuda.get_device_properties(0).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, cap * 1e9 / whole))
    result = action(**task)
    if torch.cuda.is_initialized():
        result["peak_gb"] = torch.cuda.max_memory_reserved() / 1e9
    file.with_name("result.json").write_text(json.dumps(result))


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))
