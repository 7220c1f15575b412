"""A command's result on standard output. The verdict comes last, to stay in sight."""

import json
import textwrap
from collections.abc import Iterable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

from preftune.config.decoding import CompareOptions
from preftune.config.inference import CheckOptions, DemoOptions, ExportOptions
from preftune.config.judging import ForecastOptions
from preftune.config.labelling import LabelOptions
from preftune.config.recipes import written
from preftune.config.serving import LoadOptions
from preftune.config.sweeping import Sweep
from preftune.console import count, excerpt, printable, say
from preftune.distributed import Distributed
from preftune.errors import PreftuneError
from preftune.evaluation.text import (
    aligned,
    comparison_tables,
    generated_tables,
    subset_table,
    table,
    trial_table,
)
from preftune.kinds import Metrics
from preftune.training.result import Run

_WIDTH = 110
_CHARACTERS_SHOWN = 300
_DIFFERENCES_SHOWN = 2


def show(result: Any, options: Any) -> None:
    if isinstance(options, LoadOptions):  # `serve` and `chat` have said it all
        return
    if isinstance(options, ForecastOptions) and options.dry_run:
        forecast = result["dry_run"]["judge"]
        print(json.dumps(result) if getattr(options, "json", False) else of_judge_forecast(forecast))
    elif isinstance(options, LabelOptions):
        print(json.dumps(result) if options.json else of_labelling(result))
    elif isinstance(options, DemoOptions):
        comparison = json.loads((result.output_dir / "comparison.json").read_bytes())
        print(of_comparison(comparison, CompareOptions.preview))
        print(printable(f"\nReport: {result.report}"))
    elif isinstance(result, Run):
        if Distributed.from_env().is_main:
            print(of_dry_run(result.summary["dry_run"]) if options.dry_run else of_run(result))
    elif isinstance(options, Sweep):
        print(json.dumps(result) if options.json else of_sweep(result))
    elif isinstance(options, ExportOptions):
        print(json.dumps(result) if options.json else of_export(result))
    elif isinstance(result, Path):
        print(printable(f"Report: {result}"))
    elif isinstance(options, CheckOptions):
        from preftune.cli.check_report import check_report

        print(json.dumps(result) if options.json else check_report(result), flush=True)
        if "stops_at" in result:
            raise PreftuneError(
                f"{result['stops_at']}.", "Correct it, or pass --skip_bad_rows to go on without it."
            )
    elif isinstance(options, CompareOptions):
        print(json.dumps(result) if options.json else of_comparison(result, options.preview))
    elif isinstance(result, dict):
        print(json.dumps(result) if options.json else of_evaluation(result))
    elif options.output is None:
        for row in result:
            print(json.dumps(row, default=str), flush=True)
    else:
        say("saved", f"{count(sum(1 for _ in result), 'row')} in {options.output}")


def of_run(run: Run) -> str:
    summary = run.summary
    saved = f"Trained in {summary['train_seconds']:.0f} s. Saved to {run.output_dir}\nReport: {run.report}"
    tables = [
        table(summary["eval"]),
        *generated_tables(summary["eval"].get("after", {}).get("generated", {})),
    ]
    return _blocks([*(map(aligned, tables) if summary["eval"] else []), *_conclusion(summary), saved])


def of_sweep(result: Metrics) -> str:
    best = " ".join(f"--{name} {written(value)}" for name, value in result["best"].items())
    saved = f"The best is {best}. Saved to {result['output_dir']}\nReport: {result['report']}"
    return _blocks([aligned(trial_table(result)), *_conclusion(result), saved])


def of_dry_run(forecast: Metrics) -> str:
    parts = [
        [f"  {name}", _duration(seconds)] for name, seconds in forecast["seconds_by_part"].items() if seconds
    ]
    rows = [
        [f"peak memory on {forecast['device']}", f"{forecast['peak_memory_bytes'] / 1e9:.2f} GB a process"],
        ["--max_batch_tokens", f"{forecast['max_batch_tokens']:,}"],
        ["a checkpoint", f"{forecast['checkpoint_bytes'] / 1e9:.2f} GB"],
        [f"{forecast['steps']:,} steps would take about", _duration(forecast["seconds"])],
    ]
    judge = of_judge_forecast(forecast["judge"]) if "judge" in forecast else ""
    return _blocks(
        [aligned(rows + parts), judge, "The heaviest step and a save went through. Nothing was kept."]
    )


def of_judge_forecast(forecast: Metrics) -> str:
    rows = [
        [f"calls to {forecast['name']}, at most", f"{forecast['calls']:,}"],
        ["already in the cache", f"{forecast['cached']:,}"],
        ["tokens in, about", f"{forecast['prompt_tokens']:,}"],
        ["tokens out, about", f"{forecast['completion_tokens']:,}"],
    ]
    more = "No call was made. An unreadable reply is asked for again, and a reasoning model writes more."
    return _blocks([aligned(rows), more])


def of_labelling(summary: Metrics) -> str:
    if not summary["votes"]:
        return "No vote was cast."
    counts = summary["votes"] | {f"by {name}": number for name, number in summary.get("raters", {}).items()}
    rows = [[name, f"{number:,}"] for name, number in counts.items()]
    if summary.get("share_a") is not None:
        rows.append(["picks the first completion", f"{summary['share_a']:.1%}"])
    if "shared" in summary:
        rows.append([f"agreement on {summary['shared']:,} shared", f"{summary['rater_agreement']:.1%}"])
        rows += [] if summary["alpha"] is None else [["Krippendorff's alpha", f"{summary['alpha']:.2f}"]]
    by = f", model-labelled by {summary['model_labelled_by']}" if "model_labelled_by" in summary else ""
    return _blocks(
        [aligned(rows), f"{count(sum(summary['votes'].values()), 'vote')} in {summary['output']}{by}."]
    )


def of_export(result: Metrics) -> str:
    lines = []
    if into := result["merged_into"]:
        bits = f" ({into['quantization']} in training)" if into["quantization"] else ""
        lines.append(f"Merged into the {into['weights']} weights of {into['base']}{bits}.")
    moved = (
        f"{result['scores']:,} scores, of size {result['mean_size']:.3g} on average, moved by "
        f"{result['mean_change']:.2g} on average and {result['largest_change']:.2g} at most."
    )
    saved = "\n".join([*lines, moved, f"Saved to {result['output_dir']}"])
    return _blocks(
        [saved, *(_of_the_check(result["check"]) if "check" in result else []), result.get("next", "")]
    )


def _of_the_check(check: Metrics) -> Iterator[str]:
    if "not_checked" in check:
        yield f"Its completions in {check['target']} were not checked: {check['not_checked']}."
        return
    yield f"{check['same']} of {check['prompts']} greedy completions from {check['target']} are ours too."
    for row in check["differing"][:_DIFFERENCES_SHOWN]:
        texts = {side: row[side] + " …" * (not row[f"{side}_ended"]) for side in ("ours", "theirs")}
        yield _labelled("", {"prompt": row["prompt"]} | texts)


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def of_evaluation(metrics: Metrics) -> str:
    bins = [
        [f"{own['confidence']:.0%}", f"{own['accuracy']:.0%}", f"{own['n']:,}"]
        for own in metrics.get("calibration", [])
    ]
    mistakes = [
        _labelled(
            f"{row['where']}: prefers the rejected completion by {row['margin']:.3g}",
            {name: row[name] for name in ("prompt", "chosen", "rejected")},
        )
        for row in metrics.get("mistakes", [])
    ]
    samples = [
        _labelled(
            "", {"prompt": row["prompt"], "completion": row["completion"], "reference": row["reference"]}
        )
        for row in metrics.get("samples", [])
    ]
    return _blocks(
        [
            aligned(table({"": metrics})),
            aligned([["when so sure", "it is right", "pairs"], *bins]) if len(bins) > 1 else "",
            _subsets(metrics),
            *(["The most confident mistakes:", *mistakes] if mistakes else []),
            *samples,
            *_conclusion(metrics),
        ]
    )


def of_comparison(metrics: Metrics, shown: int) -> str:
    samples = [
        _labelled(
            "",
            {
                "prompt": row["prompt"],
                f"baseline {row['baseline_reward']:+.2f}": row["baseline_completion"],
                f"model    {row['reward']:+.2f}": row["completion"],
            },
        )
        for row in metrics["samples"][:shown]
    ]
    return _blocks(
        [*map(aligned, comparison_tables(metrics)), _subsets(metrics), *samples, *_conclusion(metrics)]
    )


def _subsets(metrics: Metrics) -> str:
    return aligned(subset_table(metrics["by_column"], metrics["by"])) if "by" in metrics else ""


def _conclusion(metrics: Metrics) -> Iterator[str]:
    for warning in metrics.get("warnings", []):
        yield _wrapped(warning.replace("\n", " "), "warning: ")
    yield _wrapped(metrics.get("verdict", ""), "")


def _labelled(heading: str, texts: dict[str, Any]) -> str:
    width = max(map(len, texts)) + 2
    lines = [
        _wrapped(
            excerpt(text, _CHARACTERS_SHOWN).replace("\n", "\\n").strip() or "(empty)", f"  {name:{width}}"
        )
        for name, text in texts.items()
        if text or name != "prompt"
    ]
    return "\n".join(filter(None, [heading.replace("\n", "\\n"), *lines]))


def _wrapped(text: str, label: str) -> str:
    indent = " " * len(label)
    return textwrap.fill(
        printable(text), _WIDTH, initial_indent=label, subsequent_indent=indent, break_on_hyphens=False
    )


def _blocks(blocks: Iterable[str]) -> str:
    return printable("\n\n".join(filter(None, blocks)))
