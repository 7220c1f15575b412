import random

import numpy as np
import pytest

from preftune.data.clusters import clusters_of, keys_in
from preftune.data.splits.choosing import training_splits
from preftune.data.splits.overlap import hashes_of
from preftune.methods.dpo import DPO
from preftune.methods.grpo import GRPO
from tests.support.processing import examples_of


def text(seed, words=60):
    draw = random.Random(seed)
    return " ".join(f"w{draw.randrange(5000)}" for _ in range(words))


def pair(prompt, chosen=None):
    return {
        "prompt": prompt,
        "chosen": chosen or text((prompt, 0).__repr__()),
        "rejected": text(repr(prompt)),
    }


def chat(*said):
    return [{"role": ("user", "assistant")[n % 2], "content": own} for n, own in enumerate(said)]


def clusters(rows):
    return clusters_of(keys_in(examples_of([row])[0] for row in rows))


OTHERS = [pair(text(n)) for n in range(100, 112)]
ASKED = "\n\nHuman: Why?\n\nAssistant:"
RELATED = {
    "letter case and punctuation": [pair("Why is it hot?"), pair("why is it  HOT")],
    "one word": [pair(text(1)), pair(text(1) + " please")],
    "one word of Chinese": [
        pair(own + "水壶里的水已经烧开了所以请你千万不要用手去碰它否则会被烫伤的谢谢你的配合")
        for own in "啊哦"
    ],
    "a completion": [pair("Why?", text(2)), pair("How?", text(2))],
    "nearly a completion": [pair("Why?", text(2)), pair("How?", f"Well, {text(2)}")],
    "a transcript": [pair(ASKED, " So."), pair(f"{ASKED} So.\n\nHuman: And?\n\nAssistant:", " No.")],
    "a conversation with gaps": [pair(chat("Why?", "So.", "And?", *["More.", "Go on."] * n)) for n in (0, 9)],
}


@pytest.mark.parametrize("shared", RELATED)
def test_rows_are_joined_by(shared):
    found = clusters(RELATED[shared] + OTHERS)
    assert (found[0] == found[1], len(set(found))) == (True, 1 + len(OTHERS))


UNRELATED = {
    "an instruction": [pair("Write a line.", text(n)) | {"rejected": text(n + 50)} for n in range(30)],
    "a long template": [pair(f"{text(0, 400)} number {n}") for n in range(30)],
    "several templates": [pair(f"{text(n % 2, 400)} number {n}") for n in range(60)],
    "a short completion": [pair(text(n), "Yes, it is.") for n in range(30)],
    "a stock refusal": [pair(text(n), text(99) if n % 2 else None) for n in range(30)],
    "a greeting": [pair(chat("Hi", "Hello!", text(n))) for n in range(30)],
    "a chain of borrowed completions": [
        pair(f"{n}?", text(n)) | {"rejected": text(n + 1)} for n in range(30)
    ],
    "one rejected completion for all": [pair("", text(n)) for n in range(30)],
}


@pytest.mark.parametrize("shared", UNRELATED)
def test_rows_are_not_joined_by(shared):
    assert len(set(clusters(UNRELATED[shared]))) == len(UNRELATED[shared])


def split(rows, **options):
    sides = training_splits(DPO(model="none", data=rows, eval_fraction=0.2, **options), DPO.kinds)
    return [
        sorted((str(own.prompt), str(own.chosen)) for own in side.examples) if side else [] for side in sides
    ]


def test_a_cluster_stays_on_one_side_whatever_the_order_of_rows():
    rows = [pair(text(n) + ending) for n in range(40) for ending in ("", " please", "?")]
    train, held_out = split(rows)
    assert (len(held_out), {p[:40] for p, _ in train} & {p[:40] for p, _ in held_out}) == (24, set())
    assert split(rows[::-1]) == [train, held_out]
    train, held_out = split(rows, split_clusters=False)
    assert {p[:40] for p, _ in train} & {p[:40] for p, _ in held_out}


def test_independent_rows_are_split_as_by_their_prompts():
    assert split(OTHERS) == split(OTHERS, split_clusters=False)


def test_an_instruction_gets_held_out_rows():
    assert [*map(len, split(UNRELATED["an instruction"]))] == [24, 6]


def test_a_dominant_prompt_is_never_held_out():
    rows = OTHERS + [pair(f"{n}?") for n in range(20)] + [pair("Usual", text(n)) for n in range(60)]
    assert {len(split(rows, seed=seed)[1]) for seed in range(12)} == {7}


def test_the_hashes_that_run_folders_store_have_not_changed():
    rows = [
        {"prompt": p, "chosen": "Hot.", "rejected": "Cold."}
        for p in ("Why?", ASKED + " So.\n\nHuman: And?\n\nAssistant:")
    ]
    hashes = hashes_of(keys_in(examples_of(rows)))
    assert (len(hashes), int(np.bitwise_xor.reduce(hashes))) == (6, 5912572434683159947)


def test_one_prompt_to_be_sampled_many_times_gets_held_out_rows_too():
    method = GRPO(model="none", data=[{"prompt": "Write a line."}] * 50, eval_fraction=0.2)
    assert [len(side.examples) for side in training_splits(method, GRPO.kinds)] == [40, 10]
