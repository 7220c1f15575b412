"""Measure rewrites of rude sentences: python -m benchmarks.detox ROWS CRITIC RUN …

ROWS has lang, toxic_sentence and neutral_sentence. CRITIC is a reward model from `benchmarks.polite_pairs`,
with centred rewards, so that a text above zero counts as non-toxic. Changes are from the first RUN.
"""

import argparse
from pathlib import Path

from sacrebleu.metrics import CHRF

import preftune
from benchmarks import figures
from benchmarks.non_toxic import politeness
from benchmarks.rows import read
from benchmarks.sides import table

HEADER = ["rewrites", "chrF", "non-toxic", "change in a sentence's chrF", "change in non-toxic, points"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=Path)
    parser.add_argument("critic")
    parser.add_argument("runs", nargs="+")
    options = parser.parse_args()
    rows = read(options.rows)
    sources, references = ([row[name] for row in rows] for name in ("toxic_sentence", "neutral_sentence"))
    rewrites = {"the source, copied": sources, "the people's own": references}
    for run in options.runs:
        written = preftune.generate(model=run, data=rows, do_sample=False, max_new_tokens=48)
        rewrites[run] = [row["completion"].strip() for row in written]

    chrf, lines, first = CHRF(), [], None
    for name, texts in rewrites.items():
        clean = [score > 0 for score in politeness(options.critic, texts)]
        each = [chrf.sentence_score(text, [own]).score for text, own in zip(texts, references, strict=True)]
        measured = each, [100.0 * verdict for verdict in clean]
        changes = map(change, measured, first) if first else ["", ""]
        overall = chrf.corpus_score(texts, [references]).score
        lines.append([name, f"{overall:.1f}", figures.share(clean), *changes])
        first = measured if name == options.runs[0] else first
    print(table(HEADER, lines))


def change(values: list[float], earlier: list[float]) -> str:
    return figures.mean([now - then for now, then in zip(values, earlier, strict=True)], "+.1f")


if __name__ == "__main__":
    main()
