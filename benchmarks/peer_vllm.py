"""vLLM's side of sampling: its engine in this process, with its prefix cache. It has its own environment."""

import time

import vllm

from benchmarks.sides import WARM_UP, serve


def sampled(
    model: str,
    prompts: list[list[dict]],
    num_samples: int,
    max_new_tokens: int,
    enforce_eager: bool,
    folder: str,
) -> dict:
    engine = vllm.LLM(model, dtype="float32", max_model_len=1024, enforce_eager=enforce_eager)
    params = vllm.SamplingParams(n=num_samples, max_tokens=max_new_tokens, temperature=1.0)
    engine.chat([WARM_UP], params, use_tqdm=False)
    started = time.perf_counter()
    results = engine.chat(prompts, params, use_tqdm=False)
    tokens = sum(len(output.token_ids) for result in results for output in result.outputs)
    return {"seconds": time.perf_counter() - started, "tokens": tokens}


if __name__ == "__main__":
    serve(sampled)
