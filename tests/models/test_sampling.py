from collections import Counter
from functools import partial

import numpy as np
import peft
import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import preftune
from preftune.data.trees import Tokens, Tree
from preftune.generation.generator import Request, SamplingParams
from preftune.generation.local_sampler import LocalSampler
from preftune.generation.shared_decoding import SharedDecoding
from preftune.models.devices import Compute
from tests.support import oracle, tiny
from tests.support.combinations import pairwise
from tests.support.reinforcement import PROMPTS, ROWS, completion_terms, lead_of

FAMILIES = [*tiny.DECODERS, *tiny.ENCODER_DECODERS, "pegasus", "opt", "gpt_neox"]


def sampler_of(folder, family, *, ends=None, tokens=1024, device="cpu", caching="in pieces", **params):
    model, tokenizer = oracle.load(folder, tiny.kind_of(family))
    compute = Compute(torch.device(device), torch.float32, tokens)
    ends = ends or [tokenizer.eos_token_id]
    sampler = LocalSampler(model.to(device), compute, ends, caching)
    return sampler, tokenizer, partial(sampler.generate, params=SamplingParams(**params))


def request(sampler, tokenizer, prompt, budget, keys):
    lead = lead_of(sampler.model, tokenizer) if sampler.model.config.is_encoder_decoder else []
    tree = Tree(np.array(tokenizer(prompt)["input_ids"], np.int32), (Tokens.of(lead, scored=False),))
    return Request(tree, budget, keys)


def by_transformers(model, tokenizer, prompt, **settings):
    inputs = {"input_ids": torch.tensor([tokenizer(prompt)["input_ids"]], device=model.device)}
    if model.config.is_encoder_decoder:
        model.generation_config.forced_eos_token_id = None
        inputs["decoder_input_ids"] = inputs["input_ids"].new_tensor([lead_of(model, tokenizer)])
    given = [*inputs.values()][-1].shape[1]
    return model.generate(**inputs, do_sample=False, **settings)[:, given:].tolist()


@pytest.mark.parametrize("tokens", [1024, 12], ids=["one pass", "chunks"])
@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_batches_equal_transformers_one_at_a_time(model_of, family, tokens):
    sampler, tokenizer, generate = sampler_of(model_of(family), family, tokens=tokens, temperature=0)
    budgets = [12, 3, 9, 14, 1]
    requests = [request(sampler, tokenizer, p, b, [(0,)]) for p, b in zip(PROMPTS, budgets, strict=True)]
    for (generated,), prompt, budget in zip(generate(requests), PROMPTS, budgets, strict=True):
        assert [generated.ids] == by_transformers(sampler.model, tokenizer, prompt, max_new_tokens=budget)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("family", FAMILIES)
def test_completions_have_the_models_log_probability_and_stop_at_an_end(model_of, family, device):
    ends = list(range(1, 400, 9))  # with M2M100's pad token, which has no position
    sampler, tokenizer, generate = sampler_of(
        model_of(family), family, ends=ends, temperature=0.7, device=device
    )
    keys = [[(row, sample) for sample in range(3)] for row in range(len(PROMPTS))]
    completions = generate(
        [request(sampler, tokenizer, p, 10, k) for p, k in zip(PROMPTS, keys, strict=True)]
    )
    for prompt, generated in ((p, w) for p, group in zip(PROMPTS, completions, strict=True) for w in group):
        expected, _ = completion_terms(sampler.model, tokenizer, prompt, generated.ids, temperature=0.7)
        assert generated.sampler_outputs.log_prob == pytest.approx(expected.sum().item(), rel=1e-4)
        assert not set(generated.ids[:-1]) & set(sampler.end_ids)
        assert generated.ids[-1] in sampler.end_ids or len(generated.ids) == 10
    assert len({len(generated.ids) for group in completions for generated in group}) > 2


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("family", "tokens", "samples"),
    [
        *(
            (family, 1024, [3] * 5)
            for family in ("gpt2", "gemma2", "gemma4_text", "gpt_oss", "granite", "opt")
        ),
        *(
            ("mistral", tokens, samples)
            for tokens in (7, 1024)
            for samples in ([4] * 5, [1, 4, 2, 2, 6], [1])
        ),
    ],
    ids=str,
)
def test_a_shared_cache_gives_the_completions_of_the_models_own(model_of, family, tokens, samples, device):
    """The prompts begin alike, and the rows end at different times."""
    settings = {"ends": list(range(1, 400, 9)), "tokens": tokens, "device": device}
    found = []
    for caching in ("shared", "in pieces"):
        sampler, tokenizer, generate = sampler_of(model_of(family), family, caching=caching, **settings)
        requests = [
            request(sampler, tokenizer, f"Be brief. {prompt}", 14 - row, [(row, n) for n in range(number)])
            for row, (prompt, number) in enumerate(zip(PROMPTS, samples, strict=False))
        ]
        found.append([generated for group in generate(requests) for generated in group])
    for ours, theirs in zip(*found, strict=True):
        assert ours.ids == theirs.ids
        assert ours.sampler_outputs.log_probs == pytest.approx(theirs.sampler_outputs.log_probs, abs=1e-4)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("family", "system", "samples"),
    pairwise(["gpt2", "mistral", "gpt_oss"], ["", "Be brief and kind. "], [1, 2]),
)
def test_waiting_rows_take_the_place_of_finished_ones(model_of, monkeypatch, family, system, samples, device):
    refilled, refill = [], SharedDecoding.refill
    monkeypatch.setattr(SharedDecoding, "refill", lambda own: refilled.append(refill(own)) or refilled[-1])
    settings, found = {"ends": list(range(1, 400, 9)), "tokens": 12, "device": device}, []
    for caching in ("shared", "in pieces"):
        sampler, tokenizer, generate = sampler_of(model_of(family), family, caching=caching, **settings)
        requests = [
            request(sampler, tokenizer, system + prompt, 20 - row % 7, [(row, n) for n in range(samples)])
            for row, prompt in enumerate([*PROMPTS * 4, "", "Hi there"][: None if system else 20])
        ]
        found.append([generated for group in generate(requests) for generated in group])
    assert sum(refilled) > 4
    for ours, theirs in zip(*found, strict=True):
        assert ours.ids == theirs.ids
        assert ours.sampler_outputs.log_probs == pytest.approx(theirs.sampler_outputs.log_probs, abs=1e-4)


def test_a_long_completion_does_not_hold_up_the_waiting_rows(model_of):
    """Four rows fit at once, and every fourth is long. In batches, that takes 4 × 40 passes."""
    sampler, tokenizer, generate = sampler_of(
        model_of("llama"), "llama", ends=[10**6], tokens=12, caching="shared"
    )
    system, read = "Be brief. ", []
    sampler.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: read.append(ids[0].numel()))
    budgets = [40, 2, 2, 2] * 4
    generate(
        [request(sampler, tokenizer, system + chr(65 + n), most, [(n,)]) for n, most in enumerate(budgets)]
    )
    assert len(read) < 70
    assert sum(read) < 2 * len(tokenizer(system)["input_ids"]) + sum(budgets)  # no refill rereads it


@pytest.mark.gpu
def test_on_a_gpu_each_token_launches_the_same_kernels_while_rows_end(model_of):
    sampler, tokenizer, generate = sampler_of(
        model_of("llama"), "llama", ends=[10**6], device="cuda", caching="shared"
    )
    passes = []

    class Recorded(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            passes[-1].append((operation, tree_map_only(torch.Tensor, torch.Tensor.size, args)))
            return operation(*args, **kwargs or {})

    def forward(*args, own=sampler.model.model.forward, **kwargs):
        passes.append([])
        with Recorded():
            return own(*args, **kwargs)

    sampler.model.model.forward = forward
    generate(
        [request(sampler, tokenizer, p, b, [(0,)]) for p, b in zip(PROMPTS, [12, 3, 12, 7, 12], strict=True)]
    )
    assert len(passes) == 12
    assert all(own == passes[1] for own in passes[2:])


@pytest.mark.parametrize(
    ("family", "config", "merged"),
    [
        ("llama", {"target_modules": "all-linear"}, True),
        ("gpt2", {"target_modules": ["c_attn"], "fan_in_fan_out": True}, True),
        ("gpt2", {"target_modules": ["lm_head"]}, False),
        ("llama", {"target_modules": ["q_proj"], "use_dora": True}, False),
    ],
    ids=["linear", "conv1d", "tied head", "dora"],
)
@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_a_long_rollout_merges_lora_and_leaves_the_weights_as_they_were(model_of, family, config, merged):
    sampler, tokenizer, generate = sampler_of(model_of(family), family, ends=[10**6], caching="shared")
    model, calls = sampler.model, []
    peft.inject_adapter_in_model(peft.LoraConfig(init_lora_weights=False, **config), model)
    down = next(module for name, module in model.named_modules() if name.endswith("lora_A.default"))
    down.register_forward_hook(lambda *_: calls.append(1))
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    ((generated,),) = generate([request(sampler, tokenizer, "Hi", 16, [(0,)])])
    assert bool(calls) != merged
    assert all(weight.equal(before[name]) for name, weight in model.state_dict().items())
    expected, _ = completion_terms(model, tokenizer, "Hi", generated.ids, temperature=1)
    assert generated.sampler_outputs.log_probs == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("budget", [1024, 4], ids=["roomy", "beyond the cache"])
def test_a_system_prompt_is_read_once_for_all_completions(model_of, budget):
    model, tokenizer = oracle.load(model_of("llama"))
    system, read = "Be brief and kind, and answer in English. " * 2, []
    model.get_input_embeddings().register_forward_hook(lambda _, ids, __: read.append(ids[0].numel()))
    rows = [{"prompt": system + word} for word in ("A", "B", "C")]
    settings = {"num_samples": 4, "max_new_tokens": 2, "max_batch_tokens": budget}
    preftune.generate(model=model, tokenizer=tokenizer, data=rows, **settings)
    assert read[-2:] == [len(tokenizer(system + "A")["input_ids"]) + 2, 12] if budget > 4 else read[-1] == 4


@pytest.mark.parametrize(
    "shape",
    [{}, {"temperature": 0.5}, {"top_k": 5}, {"top_p": 0.3}, {"temperature": 2.0, "top_k": 40, "top_p": 0.5}],
    ids=str,
)
def test_token_frequencies_match_the_probabilities(model_of, shape):
    sampler, tokenizer, generate = sampler_of(model_of("llama"), "llama", **shape)
    draws = 6000
    (completions,) = generate([request(sampler, tokenizer, "Hi", 1, [(key,) for key in range(draws)])])
    ids = torch.tensor([tokenizer("Hi")["input_ids"]])
    logits = sampler.model(ids).logits[:, -1].detach() / shape.get("temperature", 1)
    logits = transformers.TopKLogitsWarper(shape.get("top_k", 10**6))(ids, logits)
    expected = transformers.TopPLogitsWarper(shape.get("top_p", 1.0))(ids, logits).softmax(-1)[0].numpy()
    counts = np.bincount([generated.ids[0] for generated in completions], minlength=len(expected))
    possible = expected > 0
    assert not counts[~possible].any()
    chi_square = ((counts - draws * expected)[possible] ** 2 / (draws * expected[possible])).sum()
    freedom = possible.sum() - 1
    assert chi_square < freedom + 5 * (2 * freedom) ** 0.5
    assert completions[0].sampler_outputs.log_prob == pytest.approx(
        np.log(expected[completions[0].ids[0]]), rel=1e-4
    )


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_a_prompt_runs_once_and_finished_rows_leave(model_of, family):
    sampler, tokenizer, generate = sampler_of(model_of(family), family, ends=[10**6])
    shapes, rows = [], []
    embedding = (sampler.model.get_encoder() if family == "t5" else sampler.model).get_input_embeddings()
    embedding.register_forward_hook(lambda _, ids, __: shapes.append(tuple(ids[0].shape)))
    sampler.model.get_output_embeddings().register_forward_hook(lambda _, __, out: rows.append(out.shape[:2]))
    keys = [(key,) for key in range(4)]
    generate([request(sampler, tokenizer, "Hi", 4, keys), request(sampler, tokenizer, "Is it", 2, keys)])
    assert shapes[0][0] == 2
    assert rows == [(2, 1), (8, 1), (4, 1), (4, 1)]


def test_completions_depend_on_the_seed_and_not_on_the_batches(model_of):
    def completions(**options):
        rows = preftune.generate(
            model=model_of("gpt2"), data=ROWS, num_samples=3, max_new_tokens=8, **options
        )
        return [row["completion"] for row in rows]

    first = completions()
    assert first == completions(max_batch_tokens=2)
    assert len({*first, *completions(seed=1)}) == 30


def test_each_row_draws_its_budget(model_of):
    trainer = preftune.GRPOTrainer(model_of("gpt2"), min_reply_budget=2, max_new_tokens=4, num_generations=2)
    completions = trainer.generate(PROMPTS * 8)
    pairs = Counter(
        (len(a.ids), len(b.ids))
        for a, b in zip(completions[::2], completions[1::2], strict=True)
        if not a.finished and not b.finished
    )
    assert set(pairs) == {(2, 2), (3, 3), (4, 4)}


@pytest.mark.parametrize("family", ["gpt2", "mistral", "flan-t5", "m2m_100"])
def test_beams_equal_transformers_one_at_a_time(model_of, family):
    search = {"num_beams": 3, "max_new_tokens": 6, "length_penalty": 0.5}
    rows = preftune.generate(model=model_of(family), data=ROWS, num_samples=2, **search)
    model, tokenizer = oracle.load(model_of(family), tiny.kind_of(family))
    beams = [by_transformers(model, tokenizer, p, num_return_sequences=2, **search) for p in PROMPTS]
    skipped = {tokenizer.eos_token_id, tokenizer.pad_token_id}
    expected = [tokenizer.decode([i for i in ids if i not in skipped]) for pair in beams for ids in pair]
    assert [row["completion"] for row in rows] == expected


@pytest.mark.parametrize(
    ("family", "shape"), [("openai-gpt", {"n_embd": 32, "n_head": 4}), ("mamba", {"hidden_size": 32})]
)
def test_models_with_no_cache_or_a_state_are_sampled_rightly(family, shape):
    tokenizer = tiny.byte_tokenizer()
    sizes = {"vocab_size": len(tokenizer), "num_hidden_layers": 2, "initializer_range": 0.3}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **sizes, **shape)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    rows = preftune.generate(model=model, tokenizer=tokenizer, data=ROWS, temperature=0, max_new_tokens=4)
    for row in rows:
        ids = tokenizer(row["prompt"])["input_ids"]
        for _ in range(4):
            ids.append(model(torch.tensor([ids])).logits[0, -1].argmax().item())
        assert row["completion"] == tokenizer.decode(ids[-4:])


@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_the_probe_notices_a_cache_that_misleads(model_of, monkeypatch, capsys, family):
    def completions():
        options = {"num_samples": 2, "max_new_tokens": 5, "fast_path": False}
        return preftune.generate(model=model_of(family), data=ROWS, **options)

    expected = completions()
    assert "without a key-value cache" not in capsys.readouterr().err
    reorder = transformers.Cache.reorder_cache
    monkeypatch.setattr(transformers.Cache, "reorder_cache", lambda cache, rows: reorder(cache, rows.flip(0)))
    assert completions() == expected
    assert "without a key-value cache" in capsys.readouterr().err


def test_a_model_that_cannot_read_its_prompt_in_pieces_reads_it_whole():
    tokenizer = tiny.byte_tokenizer()
    shape = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    shape |= {"num_experts": 1, "attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False}
    torch.manual_seed(0)
    config = transformers.JambaConfig(
        vocab_size=len(tokenizer), num_hidden_layers=2, initializer_range=0.3, **shape
    )
    settings = {"model": transformers.JambaForCausalLM(config), "tokenizer": tokenizer, "data": ROWS}
    whole, narrow = (preftune.generate(**settings, max_new_tokens=8, max_batch_tokens=n) for n in (999, 10))
    assert whole == narrow
