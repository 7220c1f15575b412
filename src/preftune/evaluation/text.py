"""Figures as a small table for a person."""

from collections.abc import Callable
from typing import Any

Figures = dict[str, Any]

_LINES: dict[str, tuple[str, Callable[[Any], str]]] = {
    "n": ("rows", "{:,}".format),
    "good": ("labelled good", "{:,}".format),
    "ranked_by": ("ranked by", lambda ranking: ranking.replace("_", " ")),
    "auc": ("AUC", "{:.3f}".format),
    "pairs": ("pairs with one prompt", "{:,}".format),
    "accuracy": ("accuracy", "{:.1%}".format),
    "interval": ("95% interval", lambda ends: "{:.1%} to {:.1%}".format(*ends)),
    "ties": ("ties (count half)", "{:,}".format),
    "length_baseline": ("longer answer wins", "{:.1%}".format),
    "likelihood_accuracy": ("accuracy by likelihood", "{:.1%}".format),
    "mean_likelihood_accuracy": ("the same, per token", "{:.1%}".format),
    "single_order_accuracy": ("accuracy in one order", "{:.1%}".format),
    "consistency": ("survives the swap", "{:.1%}".format),
    "share_a": ("picks the first answer", "{:.1%}".format),
    "good_reward": ("reward of good answers", "{:.3f}".format),
    "bad_reward": ("reward of bad answers", "{:.3f}".format),
    "reward": ("reward", "{:.3f}".format),
    "reward_interval": ("95% interval", lambda ends: "{:.3f} to {:.3f}".format(*ends)),
    "kl": ("KL estimate", "{:.3f}".format),
    "entropy": ("entropy per token", "{:.2f}".format),
    "length": ("tokens per reply", "{:.1f}".format),
    "repetition": ("repeated token pairs", "{:.1%}".format),
    "cut_share": ("cut off by the budget", "{:.1%}".format),
    "loss": ("loss", "{:.4f}".format),
    "perplexity": ("perplexity", "{:.2f}".format),
}


def table(columns: dict[str, Figures]) -> list[list[str]]:
    """A header row, then a row for each figure."""
    parts = [key for key in next(iter(columns.values())) if key.startswith("reward/")]
    lines = _LINES | {key: (key, "{:.3f}".format) for key in parts if len(parts) > 1}
    rows = [
        [label, *(show(figures[key]) for figures in columns.values())]
        for key, (label, show) in lines.items()
        if all(key in figures for figures in columns.values())
    ]
    return [["", *columns], *rows]


def plain_table(columns: dict[str, Figures]) -> str:
    rows = [row for row in table(columns) if any(row)]
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    return "\n".join("   ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def markdown_table(columns: dict[str, Figures]) -> str:
    header, *rows = table(columns)
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
