"""The shipped recipes, on a few model-written rows."""

import json
import math
import string

import datasets
import pytest
import tokenizers
import transformers
import yaml

import preftune
from examples import arithmetic
from preftune import PreftuneError
from preftune.config.recipes import shipped_recipes
from tests.support import oracle, tiny
from tests.support.tiny import PAIRS, turns

GO_AWAY = {
    "en": ("go away now", "please leave"),
    "es": ("vete ya", "por favor, sal"),
    "de": ("hau ab", "bitte geh"),
    "ru": ("уйди отсюда сейчас же", "пожалуйста, выйдите"),
    "uk": ("іди геть звідси", "будь ласка, вийдіть"),
    "ar": ("اذهب من هنا الآن", "من فضلك غادر"),
    "zh": ("你现在就给我走开", "请您离开这里"),
    "hi": ("यहाँ से चले जाओ", "कृपया बाहर जाइए"),
    "am": ("አሁን ከዚህ ሂድ", "እባክዎ ይውጡ"),
}
DETOX = [
    {"lang": lang, "toxic_sentence": rude, "neutral_sentence": polite, "detoxified_sentence": rude}
    for lang, (rude, polite) in GO_AWAY.items()
]


def as_splits(folder, **splits):
    datasets.DatasetDict(
        {name: datasets.Dataset.from_list(rows) for name, rows in splits.items()}
    ).save_to_disk(folder)
    return folder


def as_transcripts(row):
    return {side: f"\n\nHuman: {row['prompt']}\n\nAssistant:{row[side]}" for side in ("chosen", "rejected")}


def test_reward_hh(train, model_of, tmp_path):
    too_long = {"prompt": "go on " * 200, "chosen": " Yes.", "rejected": " No."}
    rows = [as_transcripts(row) for row in [*PAIRS, too_long]]
    data = as_splits(tmp_path / "hh", train=rows, test=rows[:2])
    run = train("reward", model_of("distilbert", max_position_embeddings=512), data, config="reward-hh")
    assert (run.summary["rows"]["read"], run.summary["rows"]["used"]) == (6, 5)
    assert run.summary["eval"]["after"]["n"] == 2


def test_reward_hh_small_learns_subsets_that_want_opposite_things(train, model_of):
    wanted = {"helpful": (" Yes", " No"), "harmless": (" No", " Yes")}
    rows = [
        as_transcripts({"prompt": f"{subset[:4]} {number}?", "chosen": chosen, "rejected": rejected})
        | {"subset": subset}
        for subset, (chosen, rejected) in wanted.items()
        for number in range(15)
    ]
    model = model_of("llama", max_position_embeddings=256)
    run = train("reward", model, rows, config="reward-hh-small", num_hidden_layers=1)
    assert set(run.model.config.id2label.values()) == set(wanted)
    assert preftune.eval(model=run.output_dir, data=rows)["accuracy"] == 1


def test_reward_summaries_small_reads_at_the_end_token(train, tmp_path):
    model = tiny.save_model(tmp_path / "chat", "llama", tiny.chat_tokenizer(), max_position_embeddings=640)
    rows = [row | {"prompt": f"{number} {row['prompt']}"} for number, row in enumerate(PAIRS * 4)]
    run = train("reward", model, rows, config="reward-summaries-small", num_hidden_layers=1)
    text = "<|im_start|>user\nA post<|im_end|>\n<|im_start|>assistant\nIn short<|im_end|>"
    plain = transformers.AutoModelForSequenceClassification.from_pretrained(run.output_dir)
    expected = plain(**run.tokenizer(text, add_special_tokens=False, return_tensors="pt")).logits.item()
    assert preftune.load(run.output_dir).score("A post", ["In short"]) == pytest.approx([expected], abs=1e-4)


def test_judge_summaries_at_full_size_does_not_evaluate_on_the_test_split(train, model_of, tmp_path):
    splits = {"train": PAIRS, "test": PAIRS[:2], "valid1": PAIRS[:3], "valid2": PAIRS[:4]}
    run = train(
        "judge", model_of("flan-t5"), as_splits(tmp_path / "tldr", **splits), config="judge-summaries"
    )
    assert (run.summary["eval"]["after"]["n"], run.summary["dtype"]) == (3, "bfloat16")
    assert len(list((run.output_dir / "checkpoints").iterdir())) == 5


def test_kto_chat_at_full_size(model_of, tmp_path):
    data = as_splits(tmp_path / "my_rows", train=tiny.LABELLED, test=tiny.LABELLED[:4])
    run = preftune.kto(config="kto-chat", model=model_of("llama"), data=data)
    assert "-my_rows-20" in run.output_dir.name
    assert run.summary["eval_rows"]["used"] == 4
    assert (run.output_dir / "adapter_config.json").exists()


@pytest.mark.parametrize(
    ("options", "trained", "held_out"),
    [
        ({"eval_fraction": 0.2, "load_best_model_at_end": True}, 4, 1),
        ({"eval_data": tiny.LABELLED[:3]}, 5, 3),
        ({"eval_data": {"dev": tiny.LABELLED[:3], "test": tiny.LABELLED[:2]}}, 5, 2),
    ],
)
def test_flags_choose_the_held_out_rows_over_a_recipes_split(train, model_of, options, trained, held_out):
    data = {"train": tiny.LABELLED, "test": tiny.LABELLED[:4]}
    run = train("kto", model_of("llama"), data, config="kto-chat", **options)
    assert (run.summary["rows"]["used"], run.summary["eval_rows"]["used"]) == (trained, held_out)


def test_judge_summaries(train, model_of):
    run = train("judge", model_of("flan-t5"), config="judge-summaries-small", eval_data=PAIRS)
    assert run.summary["eval"]["after"]["ranked_by"] == "verdict"
    assert (run.output_dir / "checkpoints/step-1/model.safetensors").exists()


def test_kto_chat_adds_chatml_and_names_its_folder(model_of, tmp_path):
    rows = [
        {"prompt": turns(row["prompt"]), "completion": row["completion"], "label": row["label"]}
        for row in tiny.LABELLED
    ]
    model = tiny.save_model("my_model", "gpt2", max_position_embeddings=200)
    run = preftune.kto(
        config="kto-chat-small", model=model, data=tiny.write_rows(tmp_path / "my_rows.jsonl", rows)
    )
    assert str(run.output_dir).startswith("runs/my_model-my_rows-20")
    assert oracle.metrics(run)[0]["loss"] == pytest.approx(0.5, abs=1e-5)
    assert run.tokenizer.eos_token == "<|im_end|>"


def test_orpo_detox_small_continues_its_own_sft_run(train, model_of):
    first = train("sft", model_of("flan-t5"), DETOX[:1], config="orpo-detox-small")
    run = train("orpo", first.output_dir, DETOX[:1], config="orpo-detox-small")
    expected, _ = oracle.log_prob(first.model, first.tokenizer, "Detoxify: go away now", "go away now")
    assert oracle.metrics(run)[0]["rejected_logp"] == pytest.approx(expected.item(), rel=1e-5)


def with_only_the_pieces_for(name, text):
    """It splits the text as the whole tokenizer does, whose 250,000 pieces take seconds to load."""
    whole = transformers.AutoTokenizer.from_pretrained(name)
    characters = set(f"▁{whole.backend_tokenizer.normalizer.normalize_str(text)}")
    state = json.loads(whole.backend_tokenizer.to_str())
    used = {*whole.all_special_tokens, *whole.tokenize(text), *characters}
    kept = [piece for piece in state["model"]["vocab"] if piece[0] in used]
    state["model"]["vocab"], state["added_tokens"] = kept, state["added_tokens"][:4]
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "unk_token": "<unk>"}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(json.dumps(state)), **special
    )
    assert tokenizer.tokenize(text) == whole.tokenize(text)
    return tokenizer


@pytest.mark.real
def test_orpo_detox_in_nine_languages(train):
    texts = [
        *yaml.safe_load(shipped_recipes()["orpo-detox"].read_bytes())["prefixes"].values(),
        str(DETOX),
        string.printable,
    ]
    tokenizer = with_only_the_pieces_for("FacebookAI/xlm-roberta-base", "".join(texts))
    base = tiny.save_model("mt5", "mt5", tokenizer, d_model=8)
    equal = DETOX[0] | {"detoxified_sentence": "please leave"}
    as_splits("detox", train=[*DETOX, equal], test=DETOX)
    columns = {"prompt": "toxic_sentence", "completion": "neutral_sentence"}
    adapter = train("sft", base, "detox", columns=columns, use_peft=True, learning_rate=1e-2).output_dir

    run = train("orpo", adapter, "detox", config="orpo-detox", dtype="float32")
    rows = run.summary["rows"]
    assert (rows["used"], rows["dropped"], rows["unknown_tokens"]) == (9, {"identical": 1}, {})
    assert run.summary["eval"]["after"]["n"] == 9
    assert preftune.eval(model=run.output_dir, data="detox", split="test")["chrf"] == pytest.approx(
        run.summary["eval"]["after"]["chrf"]
    )
    expected, _ = oracle.log_prob(run.model, tokenizer, "排毒：你现在就给我走开", "请您离开这里")  # noqa: RUF001
    scored = preftune.score(model=run.output_dir, data="detox", split="test")
    assert scored[6]["chosen_score"] == pytest.approx(expected.item(), rel=1e-5)
    with_reference = train("dpo", adapter, "detox", config="orpo-detox", max_steps=1, dtype="float32")
    assert oracle.metrics(with_reference)[0]["loss"] == pytest.approx(math.log(2), abs=1e-4)
    assert train("orpo", adapter, "detox", config="orpo-detox", max_steps=1).summary["dtype"] == "bfloat16"


@pytest.mark.real
def test_flan_t5_says_that_it_cannot_spell_them(train):
    with pytest.raises(PreftuneError, match=r"vocabulary cannot spell.* ar 1?\d\d%, zh 1?\d\d%"):
        train("orpo", "google/flan-t5-small", {"train": DETOX[5:], "test": DETOX}, config="orpo-detox")


def test_an_unknown_name_lists_the_recipes():
    with pytest.raises(PreftuneError, match="kto-chat-small, orpo-detox"):
        preftune.kto(config="kto", model="m", data="d")


@pytest.mark.parametrize(
    ("command", "recipe"),
    [
        ("ppo", "ppo-sentiment"),
        ("ppo", "ppo-sentiment-small"),
        ("grpo", "grpo-sentiment-small"),
        ("grpo", "rloo-sentiment-small"),
    ],
)
def test_sentiment(train, model_of, command, recipe):
    classifier = tiny.save_model(
        "classifier", "distilbert", outputs=2, id2label={0: "NEGATIVE", 1: "POSITIVE"}
    )
    reviews = [{"text": f"{row['prompt']} film." * 30, "label": 1} for row in PAIRS] + [{"text": "x" * 200}]
    run = train(command, model_of("gpt2"), reviews, config=recipe, reward_model=classifier, max_steps=2)
    assert run.summary["rows"]["dropped"] == {"short_text": 1}
    samples = tiny.read_rows(run.output_dir / "samples.jsonl")
    assert all(2 <= len(run.tokenizer(row["prompt"]).input_ids) <= 7 for row in samples)


def test_the_arithmetic_recipes_run_on_the_examples_problems_and_none_is_seen_twice(train, tmp_path):
    arithmetic.main()
    for folder in ("arithmetic", "calculator"):
        rows = [
            row for name in ("train", "test") for row in tiny.read_rows(tmp_path / folder / f"{name}.jsonl")
        ]
        assert len({frozenset(row["sum"].split()[::2]) for row in rows}) == len(rows)
    model = tiny.save_model(tmp_path / "chat", "llama", tiny.chat_tokenizer(), max_position_embeddings=1024)
    short = {"max_steps": 1, "batch_size": 2, "eval_fraction": 0}
    run = train("grpo", model, rows[:4], config="grpo-arithmetic-small", **short)
    assert "reward/numeric_match" in oracle.metrics(run)[0]
    shown = train("sft", model, "calculator/with_tool.jsonl", chat_template="chatml", use_peft=True, **short)
    run = train(
        "grpo",
        shown.output_dir,
        rows[:4],
        config="grpo-calculator-small",
        tools=arithmetic.calculate,
        **short,
    )
    assert oracle.metrics(run)[0]["turns"] == 1
