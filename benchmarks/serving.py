"""A loaded reward model and its server, beside plain transformers: python -m benchmarks.serving"""

import argparse
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import count
from statistics import median

import httpx
import psutil
import torch
import transformers

import preftune
from benchmarks.jobs import DISTILBERT, GPT2
from benchmarks.rows import WORDS
from preftune.cli.main import tune_process

SHORT = (
    "Is the station far from here?",
    [" It is a short walk.", " Go away.", " No, it is just round the corner.", " I do not know."],
)
CLIENTS = 32


def with_a_head(model: str, folder: str) -> str:
    rows = [{"prompt": SHORT[0], "chosen": SHORT[1][0], "rejected": SHORT[1][1]}]
    return str(preftune.reward(model=model, data=rows, output_dir=folder, max_steps=1, quiet=True).output_dir)


def one_call(folder: str) -> str:
    """The plain side gets one padded batch, which is tokenised before the clock starts."""
    loaded, (prompt, completions) = preftune.load(folder), SHORT
    plain = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    inputs = loaded.spec.tokenizer([prompt + text for text in completions], padding=True, return_tensors="pt")
    forward = torch.inference_mode()(
        lambda: plain(inputs["input_ids"], attention_mask=inputs["attention_mask"])
    )
    times = [(_seconds(lambda: loaded.score(prompt, completions)), _seconds(forward)) for _ in range(200)]
    ours, theirs = (1000 * median(side) for side in zip(*times, strict=True))
    return f"{ours:.1f} ms, against {theirs:.1f} ms for a plain forward pass: {ours / theirs:.2f}×"


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def serve_a_pipeline(folder: str, port: int) -> None:
    import uvicorn
    from fastapi import FastAPI

    app, pipeline = FastAPI(), transformers.pipeline("text-classification", folder, function_to_apply="none")

    @app.post("/score")
    async def score(body: dict) -> dict:
        """One text at a time, which on a CPU is about as fast as a batch of eight."""
        return {
            "scores": [
                own["score"] for own in pipeline([body["prompt"] + text for text in body["completions"]])
            ]
        }

    uvicorn.run(app, port=port, log_level="warning")


@contextmanager
def served(*command: str) -> Iterator[tuple[Callable[[str, list[str]], list[float]], psutil.Process]]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False)

    def ask(prompt: str, completions: list[str]) -> list[float]:
        return (
            client.post("/score", json={"prompt": prompt, "completions": completions})
            .raise_for_status()
            .json()["scores"]
        )

    with client, subprocess.Popen([sys.executable, "-m", *command, "--port", str(port)]) as server:
        try:
            while server.poll() is None:
                with suppress(httpx.TransportError):
                    ask(*SHORT)
                    break
                time.sleep(0.5)
            yield ask, psutil.Process(server.pid)
        finally:
            server.terminate()


def throughput(folder: str) -> str:
    """Eight completions of 32 tokens to each prompt of 500, from four clients."""
    tokenizer, words = transformers.AutoTokenizer.from_pretrained(folder), count()

    def text(tokens: int) -> str:
        start = next(words) * 7
        spelt = "".join(f" {WORDS[(start + n * n) % len(WORDS)]}" for n in range(tokens))
        return tokenizer.decode(tokenizer.encode(spelt, add_special_tokens=False)[:tokens])

    requests, rates, scores = [(text(500), [text(32) for _ in range(8)]) for _ in range(12)], [], []
    for command in (("preftune", "serve", folder), ("benchmarks.serving", "--pipeline", folder)):
        with served(*command) as (ask, _), ThreadPoolExecutor(4) as pool:
            started = time.perf_counter()
            scores.append(torch.tensor(list(pool.map(ask, *zip(*requests, strict=True)))))
            rates.append(len(requests) / (time.perf_counter() - started))
    gap = float((scores[0] - scores[1]).abs().max())
    ours, theirs = rates
    return (
        f"{ours:.2f} requests/s, against {theirs:.2f} for a pipeline: {ours / theirs:.1f}×, within {gap:.0e}"
    )


def under_load(folder: str, seconds: float) -> str:
    prompts, completions = [f"{SHORT[0]} " + " ".join(WORDS[:n]) for n in range(CLIENTS)], SHORT[1]
    rows = [{"prompt": prompt, "completion": text} for prompt in prompts for text in completions]
    expected = torch.tensor([row["score"] for row in preftune.score(model=folder, data=rows, quiet=True)])
    with served("preftune", "serve", folder) as (ask, server), ThreadPoolExecutor(CLIENTS) as pool:
        deadline, memory = time.monotonic() + seconds, []

        def client(prompt: str, wanted: torch.Tensor) -> list[float]:
            gaps = []
            while time.monotonic() < deadline:
                gaps.append(float((torch.tensor(ask(prompt, completions)) - wanted).abs().max()))
            return gaps

        results = pool.map(client, prompts, expected.view(CLIENTS, -1))
        for _ in range(4):
            time.sleep(seconds / 4)
            memory.append(f"{server.memory_info().rss / 1e6:.0f}")
        gaps = [gap for own in results for gap in own]  # a failed request raises here
    return f"{len(gaps):,} requests, within {max(gaps):.0e} of `score`; MB by quarter: {', '.join(memory)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pipeline", help="be the peer's server, for this folder")
    parser.add_argument("--port", type=int)
    arguments = parser.parse_args()
    tune_process()
    if arguments.pipeline:
        serve_a_pipeline(arguments.pipeline, arguments.port)
        return
    with tempfile.TemporaryDirectory() as scratch:
        encoder, decoder = (
            with_a_head(model, f"{scratch}/{n}") for n, model in enumerate((DISTILBERT, GPT2))
        )
        print(f"four short completions, DistilBERT: {one_call(encoder)}")
        print(f"four short completions, distilgpt2: {one_call(decoder)}")
        print(f"a long prompt, distilgpt2: {throughput(decoder)}")
        print(f"{CLIENTS} clients for a minute, distilgpt2: {under_load(decoder, 60)}")


if __name__ == "__main__":
    main()
