"""The code on a model card runs, and gives preftune's numbers."""

import re

import pytest

import preftune
from tests.support import tiny
from tests.support.tiny import PAIRS, turns


@pytest.fixture
def printed_by_card(monkeypatch, capsys, tmp_path):
    def run_card(run):
        card = (run.output_dir / "README.md").read_text()
        assert str(tmp_path.parent) not in card
        monkeypatch.chdir(run.output_dir)
        capsys.readouterr()
        exec(re.search(r"```python\n(.*)```", card, re.DOTALL)[1], {})
        return capsys.readouterr().out

    return run_card


@pytest.mark.parametrize("use_peft", [False, True])
@pytest.mark.parametrize("messages", [False, True])
@pytest.mark.parametrize("command", ["dpo", "reward"])
def test_of_a_decoder(train, model_of, printed_by_card, command, messages, use_peft):
    rows = [{"chosen": turns("Hi", "Yes"), "rejected": turns("Hi", "No")}] if messages else PAIRS
    printed = printed_by_card(train(command, model_of("gpt2"), rows, use_peft=use_peft, eval_data=rows))
    if command == "dpo":
        assert ("Name a colour." if messages else "The kettle is") in printed
    else:
        row = {"messages": turns("Name a colour.", "Blue.")} if messages else {"text": "The kettle is hot."}
        assert float(printed) == pytest.approx(preftune.score(model=".", data=[row])[0]["score"], abs=1e-4)


@pytest.mark.parametrize("use_peft", [False, True])
@pytest.mark.parametrize(
    ("command", "family"), [("reward", "granite"), ("reward", "gemma4"), ("sft", "mistral3")]
)
def test_where_the_usual_loader_fails(train, model_of, printed_by_card, command, family, use_peft):
    printed = printed_by_card(train(command, model_of(family), use_peft=use_peft))
    if command == "sft":
        assert "The kettle is" in printed
    else:
        assert preftune.load(".").score("The kettle is", [" hot."]) == pytest.approx(
            [float(printed)], abs=1e-4
        )


def test_an_encoder_that_was_trained_on_messages_gets_strings_as_turns(train, model_of, printed_by_card):
    rows = [{"chosen": turns("Hi", "Yes"), "rejected": turns("Hi", "No")}]
    printed = float(printed_by_card(train("reward", model_of("bert"), rows)))
    as_messages, as_strings = (
        preftune.score(model=".", data=[row])[0]["score"]
        for row in (
            {"messages": turns("Name a colour.", "Blue.")},
            {"prompt": "Name a colour.", "completion": "Blue."},
        )
    )
    loaded = preftune.load(".").score("Name a colour.", ["Blue."])
    assert [as_messages, as_strings, *loaded] == pytest.approx([printed] * 3, abs=1e-5)
    assert preftune.load(".", chat_template="none").score("Name a colour.", ["Blue."]) != pytest.approx(
        loaded
    )


def test_the_card_has_the_prompt_template(train, model_of, printed_by_card):
    printed = printed_by_card(train("reward", model_of("bert"), prompt_template="Of {prompt}:", max_steps=1))
    assert preftune.load(".").score("The kettle is", [" hot."]) == pytest.approx([float(printed)], abs=1e-5)


@pytest.mark.parametrize(("family", "start"), [("flan-t5", "<pad>"), ("m2m_100", "</s>deu_Latn")])
def test_of_an_encoder_decoder(train, model_of, printed_by_card, family, start):
    assert printed_by_card(train("orpo", model_of(family), use_peft=True)).replace(" ", "").startswith(start)


@pytest.mark.parametrize("family", ["llama", "chat", "flan-t5", "bart", "m2m_100"])
def test_of_a_judge(train, model_of, printed_by_card, family):
    model = tiny.save_model("chat", "llama", tiny.chat_tokenizer()) if family == "chat" else model_of(family)
    printed = printed_by_card(train("judge", model, use_peft=True, learning_rate=1e-2))
    (row,) = preftune.score(
        model=".", data=[{"prompt": "Name a colour.", "chosen": "Blue.", "rejected": "No."}]
    )
    assert float(printed) == pytest.approx(row["p_chosen_as_a"], abs=1e-5)
