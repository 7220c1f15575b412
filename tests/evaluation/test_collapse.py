import numpy as np
import pytest

from preftune.data.examples import Example, Row
from preftune.data.trees import Item
from preftune.evaluation import verdicts
from preftune.evaluation.collapse import describe_faults
from preftune.generation.generator import Completion, Sample

SOUND = "The kettle is very hot, so please do not touch it."
FAULTY = {
    "empty": (" \n", True),
    "repetitive": ("it is very " * 8, True),
    "padded": ("It is wonderful." + "\n" * 12, True),
    "unfinished": (SOUND, False),
    "other_language": ("Der Wasserkocher ist sehr heiß, bitte nicht anfassen.", True),
}


def samples(text, finished=True, times=20):
    completion = Completion(text)
    completion.ids, completion.finished = [*text.split()], finished
    item = Item(Example(row=Row({}, ""), prompt="Tell me something about the kettle."), None)
    return [Sample(item, completion, completion.ids, text, continues=False)] * times


def collapse(own, baselines, references=()):
    return describe_faults(own, baselines, np.arange(len(own)), references)


@pytest.mark.parametrize("name", FAULTY)
def test_each_fault_is_found_and_vetoes_a_win(name):
    metrics = collapse(samples(*FAULTY[name]), samples(SOUND), samples(SOUND))
    assert set(metrics["collapse"]) - {"identical"} == {name}
    verdict = verdicts.on_comparison(metrics | {"win_rate": 1, "interval": [0.8, 1], "prompts": 20})
    assert verdict.outcome == ("no difference shown" if name in ("unfinished", "other_language") else "worse")


@pytest.mark.parametrize("name", FAULTY)
def test_it_is_no_collapse_if_the_start_had_it_or_the_data_teaches_it_or_it_is_rare(name):
    faulty, sound = samples(*FAULTY[name]), samples(SOUND)
    assert collapse(faulty, faulty, sound)["collapse"] == []
    assert collapse(faulty, sound, faulty)["collapse"] == []
    assert collapse(faulty[:5] + sound[5:], sound, sound)["collapse"] == []
    assert collapse(faulty[:2], sound[:2], sound[:2])["collapse"] == []


def test_closing_brackets_are_no_padding():
    assert collapse(samples('{"a": {"b": [1]\n  }\n}\n```\n'), samples(SOUND))["padded"] == 0


def test_one_answer_to_everything_is_a_collapse_unless_the_data_has_it():
    varied = [own for n in range(20) for own in samples(f"{SOUND} {n}", times=1)]
    same = samples("I do not care.")
    assert collapse(same, varied, varied)["collapse"] == ["identical"]
    assert (
        collapse(same, varied, varied[1:] + same[:1])["collapse"] == collapse(same, varied)["collapse"] == []
    )
