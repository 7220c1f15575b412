"""What a model was trained on, as hashes, and how much of other data is among it.

Run folders store these hashes, so the way in which they are made must not change.
"""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from preftune.console import say
from preftune.data.clusters import Keys, is_an_instruction, keys_in
from preftune.data.examples import Example
from preftune.errors import first_line
from preftune.run_format import TRAINED_ON_FILE, run_folder_of

Hashes = NDArray[np.uint64]


def hashes_of(keys: Keys) -> Hashes:
    names = ["texts", "conversation"] + ([] if is_an_instruction(keys) else ["prompt"])
    hashes = np.unique(np.concatenate([keys[name].flatten() for name in names]))
    return hashes[hashes != 0]


def stored_hashes(model: object) -> Hashes:
    """Of a run or its checkpoints, with those of the runs that it continued. Other models have none."""
    folder = run_folder_of(model)
    if folder and (path := folder / TRAINED_ON_FILE).exists():
        try:
            return np.load(path)
        except (OSError, ValueError, EOFError) as error:
            say("warning", f"cannot read {path}, so an overlap would go unnoticed: {first_line(error)}")
    return np.empty(0, np.uint64)


def write_hashes(hashes: Hashes, folder: Path) -> None:
    np.save(folder / TRAINED_ON_FILE, hashes)


def overlap_of(keys: Keys, trained: Hashes) -> dict[str, int]:
    """How many `rows` were trained on, and how many have `prompts` or conversations that were.

    Where the prompt is an instruction or empty, one completion counts as the prompt does.
    """
    texts, present = np.isin(keys["texts"], trained), keys["texts"] != 0
    related = texts.any(1) | np.isin(keys["prompt"], trained) | np.isin(keys["conversation"], trained)
    return {"rows": int(((texts == present).all(1) & present.any(1)).sum()), "prompts": int(related.sum())}


def overlap_with(model: object, examples: Iterable[Example]) -> dict[str, dict[str, int]]:
    """Under the key `overlap`, if the model is a run that was trained on any of them."""
    trained = stored_hashes(model)
    overlap = overlap_of(keys_in(examples), trained) if len(trained) else {}
    return {"overlap": overlap} if any(overlap.values()) else {}
