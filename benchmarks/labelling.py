"""How fast the page for votes is, in Chromium: python -m benchmarks.labelling"""

import argparse
import json
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from playwright.sync_api import sync_playwright

from benchmarks.rows import WORDS

# From the key to the frame that shows the next pair.
VOTE = """() => new Promise((done) => {
  const start = performance.now(), watcher = new MutationObserver(() => {
    watcher.disconnect();
    requestAnimationFrame(() => setTimeout(() => done(performance.now() - start)));
  });
  watcher.observe(document.getElementById("completions"), { childList: true });
  document.body.dispatchEvent(new KeyboardEvent("keydown", { key: "a", bubbles: true }));
})"""


def write_rows(path: Path, size: int) -> None:
    draw = random.Random(0)
    with path.open("w") as file:
        for _ in range(size):
            prompt, *answers = (" ".join(draw.choices(WORDS, k=words)) for words in (30, 80, 80))
            print(json.dumps({"prompt": prompt, "answers": answers}), file=file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--votes", type=int, default=200)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        write_rows(data := Path(folder, "rows.jsonl"), arguments.rows)
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        command = ["label", "--data", data, "--output", Path(folder, "votes.jsonl"), "--port=0", "--quiet"]
        started = time.perf_counter()
        with subprocess.Popen([sys.executable, "-m", "preftune", *command], stderr=subprocess.PIPE) as server:
            try:
                url = server.stderr.readline().split()[-1].decode()
                linked = time.perf_counter()
                page.goto(url)
                page.keyboard.type("benchmark\n")
                page.wait_for_selector("article")
                opened = time.perf_counter()
                times = [page.evaluate(VOTE) for _ in range(arguments.votes)]
            finally:
                server.kill()
    print(f"{arguments.rows:,} rows: the link is printed after {linked - started:.1f} s")
    print(f"the first pair shows {opened - linked:.2f} s after the link is opened")
    print(f"the next pair shows after {median(times):.0f} ms in the median, and {max(times):.0f} ms at most")


if __name__ == "__main__":
    main()
