"""What a page says of each run, and of how several differ."""

import json
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import starmap
from pathlib import Path
from typing import Any, NamedTuple

from preftune.config.importing import name_of
from preftune.config.recipes import changed, written
from preftune.data.row_log import DROPS, NOTES, model_labelled, unknown_shares
from preftune.evaluation import diagnostics, verdicts
from preftune.evaluation.history import History
from preftune.evaluation.report.charts import Curves, Series
from preftune.evaluation.text import baseline_table, generated_tables, remarks_on_labels
from preftune.kinds import Metrics
from preftune.naming import short_name
from preftune.run_format import CONFIG_FILE

_MOST_SAMPLES = 4


class Side(NamedTuple):
    label: str
    text: Any
    note: str = ""
    ahead: bool = False
    turns: Sequence[tuple[str, str]] = ()
    """Of an episode, in place of the text: who, and what."""


class Card(NamedTuple):
    prompt: Any
    sides: list[Side]
    note: str = ""


def named(runs: list[History]) -> dict[str, History]:
    """By their folders' names, or by their paths where the names are the same."""
    names = [run.folder.resolve().name for run in runs]
    times = Counter(names)
    return {name if times[name] == 1 else str(run.folder): run for name, run in zip(names, runs, strict=True)}


def differing_options(runs: dict[str, History]) -> list[list[str]]:
    options = [{"method": run.method} | run.options for run in runs.values()]
    names = [name for name in dict.fromkeys(name for own in options for name in own) if name != "output_dir"]
    differing = [name for name in names if any(own.get(name) != options[0].get(name) for own in options)]
    return [["", *runs], *([name, *(written(own.get(name, "")) for own in options)] for name in differing)]


def matches_of(comparison: Metrics) -> list[Card]:
    """The first ones, whoever won them."""
    return [
        Card(row["prompt"], _facing(("baseline", _of_the_baseline(row)), ("model", row)))
        for row in comparison["samples"][:_MOST_SAMPLES]
    ]


@dataclass(frozen=True)
class RunView:
    run: History

    @property
    def title(self) -> str:
        options, method = self.run.options, self.run.method
        source = options.get("data")
        first = source[0] if isinstance(source, list) else source
        # A file that is named for its split says less than its folder.
        data = short_name(first, "data in memory")
        data = short_name(str(Path(first or "").parent), data) if data == "train" else data
        kind = self.run.method_class.title or method
        kind += f" with the loss {name_of(loss)}" if (loss := options.get("loss_function")) else ""
        return f"{kind}: {short_name(options.get('model'), 'a model in memory')} on {data}"

    @property
    def verdict(self) -> verdicts.Verdict:
        return verdicts.on_run(self.run)

    @property
    def warnings(self) -> list[str]:
        """A summary with a verdict has them all."""
        summary = self.run.summary
        return [*summary.get("warnings", []), *([] if "verdict" in summary else diagnostics.of_run(self.run))]

    @property
    def counts(self) -> list[list[str]]:
        """A column for training, and one for the held-out rows."""
        row_logs = {
            label: rows
            for label, key in (("training", "rows"), ("held out", "eval_rows"))
            if (rows := self.run.summary.get(key))
        }
        lines: dict[str, dict[str, str]] = {}
        for label, rows in row_logs.items():
            numbers = {
                "read": rows["read"],
                "made by converting": rows.get("added"),
                "set aside": rows["held_out"],
            }
            numbers |= {f"dropped: {DROPS.get(key, key)}": number for key, number in rows["dropped"].items()}
            numbers |= {"used": rows["used"]}
            numbers |= {f"kept: {NOTES.get(key, key)}": number for key, number in rows["noted"].items()}
            for name, number in numbers.items():
                if number:
                    lines.setdefault(name, {})[label] = f"{number:,}"
        order = sorted(lines, key=lambda name: {"used": 1, "kept": 2}.get(name[:4], 0))
        cells = [[name, *(lines[name].get(label, "") for label in row_logs)] for name in order]
        return [["rows", *row_logs], *cells] if cells else []

    @property
    def remarks(self) -> list[str]:
        summary = self.run.summary
        unknown = summary.get("rows", {}).get("unknown_tokens")
        raters = summary.get("rows", {}).get("model_labelled_by")
        of_rewards = [
            f"for {name}, {NOTES.get(key, key)} ({number:,} times)"
            for name, noted in summary.get("reward_inputs", {}).items()
            for key, number in noted.items()
        ]
        return [
            *([f"The training rows are {model_labelled(raters)}."] if raters else []),
            *summary.get("data_warnings", []),
            *([unknown_shares(unknown)] if unknown else []),
            *of_rewards,
        ]

    @property
    def completions(self) -> list[Card]:
        """To held-out prompts, before and after; without those, the last step's."""
        rows = self._rows("eval")
        if not rows:
            rows = self._rows("train")
            latest = [row for row in rows if row["step"] == rows[-1]["step"]][:_MOST_SAMPLES]
            return [Card(row["prompt"], _facing((f"step {row['step']}", row))) for row in latest]
        first, last = [row for row in rows if row["step"] == rows[0]["step"]], self._of_the_model(rows)
        cards = []
        for before, after in zip(first[:_MOST_SAMPLES], last, strict=False):
            before = before | ({"reward": after["baseline_reward"]} if "baseline_reward" in after else {})
            sides = _facing(("before", before), *([("after", after)] if after["step"] else []))
            reference = [Side("reference", after["reference"])] if "reference" in after else []
            cards.append(Card(after["prompt"], sides + reference))
        return cards

    @property
    def generated(self) -> list[list[list[str]]]:
        return generated_tables(self.run.generated)

    @property
    def mistakes(self) -> list[Card]:
        cards = []
        for row in self._of_the_model(self._rows("mistakes")):
            sure = f"{row['confidence']:.0%} sure" if "confidence" in row else f"by {row['margin']:.3g}"
            sides = [Side("chosen", row["chosen"]), Side("rejected", row["rejected"], f"preferred, {sure}")]
            cards.append(Card(row["prompt"], sides, row["where"]))
        return cards

    @property
    def labels(self) -> Metrics:
        """What the training rows can teach, if there were enough to tell."""
        words, head = (self.run.summary.get(key, {}) for key in ("baselines", "head"))
        head = head if "metric" in head else {}
        if not (words or head):
            return {}
        named = [(name, own) for name, own in (("words", words), ("the fitted head", head)) if own]
        series = [Series(name, own["curve"], colour) for colour, (name, own) in enumerate(named)]
        doubtful = words.get("likely_mislabelled", {})
        return {
            "table": baseline_table(words, head),
            "remarks": remarks_on_labels(words, head, self.run.options.get("criterion_column")),
            "curve": Curves.of("Learning curve, by the rows learnt from", series, share=True),
            "doubtful": doubtful.get("count", 0),
            "cards": [
                Card(row["prompt"], [*starmap(Side, row["completions"].items())], row["where"])
                for row in doubtful.get("rows", [])
            ],
        }

    @property
    def command(self) -> str:
        recipe = shlex.quote(str(self.run.folder / CONFIG_FILE))
        return (
            f"preftune {self.run.method_class.command or 'train'} --config {recipe} --output_dir NEW_FOLDER"
        )

    @property
    def changed_options(self) -> list[list[str]]:
        options = changed(self.run.options, self.run.method_class)
        return [["option", "value"], *map(list, options.items())]

    @property
    def circumstances(self) -> str:
        summary = self.run.summary
        if not summary:
            return ""
        versions = ", ".join(f"{name} {version}" for name, version in summary["versions"].items())
        return (
            f"{summary['steps']:,} steps in "
            f"{summary['train_seconds']:,.0f} s, on {summary['device']} in {summary['dtype']}. {versions}."
        )

    def _of_the_model(self, rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """From the step whose weights were saved, or from the latest so far."""
        return [row for row in rows if row["step"] == self.run.summary.get("kept_step", rows[-1]["step"])]

    def _rows(self, split: str) -> list[dict[str, Any]]:
        return [row for row in self.run.samples if row.get("split") == split]


def _facing(*completions: tuple[str, dict[str, Any]]) -> list[Side]:
    rewards = [row["reward"] for _, row in completions if "reward" in row]
    return [
        Side(
            label,
            row["completion"] + ("" if row["finished"] else " …"),
            f"reward {row['reward']:+.2f}" if "reward" in row else "",
            ahead="reward" in row and row["reward"] > min(rewards),
            turns=[*_turns_shown(row)],
        )
        for label, row in completions
    ]


def _turns_shown(row: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for turn in row.get("turns") or ():
        if turn["content"] or not turn.get("tool_calls"):
            yield turn.get("name", turn["role"]), turn["content"]
        for call in (own["function"] for own in turn.get("tool_calls", ())):
            yield "call", f"{call['name']}({json.dumps(call['arguments'], ensure_ascii=False)})"
    if row.get("turns") and not row["finished"]:
        yield "out of tokens or turns", "…"


def _of_the_baseline(row: dict[str, Any]) -> dict[str, Any]:
    return {name: row.get(f"baseline_{name}") for name in ("completion", "finished", "reward", "turns")}
