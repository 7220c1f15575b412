"""preftune's side of a job, in a process that is set up as the command's is."""

import time
from pathlib import Path

import preftune
from benchmarks.sides import COMPARED_ROWS, FIXED_COMPLETION, WARM_UP, serve
from preftune.cli.main import tune_process


def timed(command: str, model: str, rows: list[dict], settings: dict, folder: str, side: str) -> dict:
    if command not in ("score", "generate"):
        lora = {"use_peft": True} if "lora_r" in settings else {}
        summary = getattr(preftune, command)(
            model=model, data=rows, output_dir=folder, eval_fraction=0, **settings | lora
        ).summary
        return {"seconds": summary["train_seconds"], "rows": summary["rows"]["used"]}

    import transformers

    kind = "SequenceClassification" if command == "score" else "CausalLM"
    loaded = {
        "model": getattr(transformers, f"AutoModelFor{kind}").from_pretrained(model),
        "tokenizer": transformers.AutoTokenizer.from_pretrained(model),
    }
    settings = settings | ({"do_sample": False} if command == "generate" else {})
    getattr(preftune, command)(data=rows[:1], **loaded, **settings)  # its imports are not timed
    started = time.perf_counter()
    results = getattr(preftune, command)(data=rows, **loaded, **settings)
    outputs = [
        [row["completion"]] if command == "generate" else [row["chosen_score"], row["rejected_score"]]
        for row in results
    ]
    return {"seconds": time.perf_counter() - started, "rows": len(results), "scores": outputs}


def examined(command: str, model: str, rows: list[dict], settings: dict, folder: str, side: str) -> dict:
    """The arithmetic in a run's matrix products, and the first rows' scores before it."""
    from benchmarks.floor import counted

    with counted() as flops:
        result = timed(command, model, rows, settings, folder, side)
    scores = result.get("scores") or _first_scores(command, model, rows[:COMPARED_ROWS], settings, folder)
    return {"flops": flops.get_total_flops(), "scores": scores}


def _first_scores(
    command: str, model: str, rows: list[dict], settings: dict, folder: str
) -> list[list[float]]:
    shared = {name: settings[name] for name in ("max_length", "use_cpu") if name in settings}
    if command == "ppo":
        rows = [row | {"completion": FIXED_COMPLETION} for row in rows]
    if command == "judge":  # only a run makes a model a judge
        untrained = {"output_dir": Path(folder, "untrained"), "learning_rate": 0, "max_steps": 1}
        model = preftune.judge(model=model, data=rows, **untrained, **shared).output_dir
    names = ("chosen_score", "rejected_score", "score", "p_chosen")
    scored = preftune.score(model=model, data=rows, **shared)
    return [[row[name] for name in names if name in row] for row in scored]


def sampled(
    model: str, prompts: list[list[dict]], num_samples: int, max_new_tokens: int, folder: str
) -> dict:
    """As a rollout of GRPO's."""
    trainer = preftune.GRPOTrainer(
        model,
        num_generations=num_samples,
        max_new_tokens=max_new_tokens,
        temperature=1.0,
        beta=0,
        use_cpu=True,
    )
    trainer.generate([WARM_UP])
    started = time.perf_counter()
    tokens = sum(len(completion.ids) for completion in trainer.generate(prompts))
    return {"seconds": time.perf_counter() - started, "tokens": tokens}


def with_a_head(model: str, target: str, folder: str) -> dict:
    """So that both sides start a reward model from the same random head."""
    import transformers

    transformers.set_seed(0)
    transformers.AutoModelForSequenceClassification.from_pretrained(model, num_labels=1).save_pretrained(
        target
    )
    transformers.AutoTokenizer.from_pretrained(model).save_pretrained(target)
    return {}


if __name__ == "__main__":
    tune_process()
    serve(timed, examined, sampled, with_a_head)
