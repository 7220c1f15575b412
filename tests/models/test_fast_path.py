import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import preftune
from preftune.data.trees import Tokens, Tree
from preftune.models.fast import attention, head
from preftune.models.fast.layouts import Layout
from preftune.models.fast.packing import pack
from tests.support import kernels, oracle
from tests.support.tiny import PAIRS

shapes = st.lists(
    st.tuples(st.integers(0, 80), st.lists(st.integers(1, 80), min_size=1, max_size=3)),
    min_size=1,
    max_size=4,
)


def tree(prefix, branches):
    return Tree(
        np.zeros(prefix, np.int32), tuple(Tokens.of([1] * length, scored=True) for length in branches)
    )


def keys_in_reach(keys, place, window):
    at = keys.index(place)
    return keys[max(0, at - window + 1) : at + window] if window else keys


@given(shapes, st.none() | st.integers(1, 40), st.booleans(), st.sampled_from([None, torch.float32]))
def test_attention_equals_a_dense_mask(shapes, window, causal, varlen_in):
    packed = pack([tree(*shape) for shape in shapes], "last_token", share=causal)
    size = len(packed.ids)
    visible = torch.zeros(size, size, dtype=torch.bool)
    for own, prefix in packed.segments:
        for place in own:
            keys = [*prefix, *(key for key in own if key <= place or not causal)]
            visible[place, keys_in_reach(keys, place, window)] = True
    generator = torch.Generator().manual_seed(0)
    query, key, value = (torch.randn(1, heads, size, 8, generator=generator) for heads in (4, 2, 2))
    weights = (query @ key[:, [0, 0, 1, 1]].mT / 8**0.5).masked_fill(~visible, -torch.inf).softmax(-1)

    layout = Layout(packed.segments, "causal" if causal else "mutual", torch.device("cpu"), varlen_in)
    with pytest.MonkeyPatch.context() as patch:
        calls = kernels.install_varlen(patch)
        actual, _ = attention.tree_attention(
            None, query, key, value, None, tree_layout=layout, sliding_window=window
        )
    assert len(calls) == bool(varlen_in)
    torch.testing.assert_close(actual, (weights @ value[:, [0, 0, 1, 1]]).transpose(1, 2))


def test_a_shared_prompt_is_packed_once_and_rows_share_kernel_calls():
    branches = (Tokens.of([1] * 3, scored=True), Tokens.of([2] * 5, scored=True))
    packed = pack([Tree(np.full(20, row, np.int32), branches) for row in range(50)], "next_tokens")
    assert len(packed.ids) == 50 * (20 + 2 + 4)
    assert len(Layout(packed.segments, "causal", torch.device("cpu")).grouping.groups) == 2


def test_the_head_keeps_no_more_than_its_bound(monkeypatch):
    monkeypatch.setattr(head, "BLOCK_LOGITS", 1000)
    monkeypatch.setattr(head, "NARROWEST_BLOCK", 1)
    monkeypatch.setattr(head, "KEPT_LOGITS", 2500)
    layer = torch.nn.Linear(4, 100, bias=False)
    result = head.Head(layer, torch.float32).log_probs(torch.randn(95, 4), torch.zeros(95, dtype=torch.long))
    assert sum(block.numel() for block, _ in result.grad_fn.kept.values()) == 2 * 950


@pytest.mark.parametrize("fault", ["wrong", "raises"])
def test_the_probe_steps_aside(train, model_of, monkeypatch, capsys, fault):
    expected = oracle.metrics(train("sft", model_of("llama")))[0]["loss"]
    right = head.Head.log_probs
    monkeypatch.setattr(
        head.Head, "log_probs", lambda *args: right(*args) * 1.01 if fault == "wrong" else 1 / 0
    )
    run = train("sft", model_of("llama"))
    assert not run.summary["fast_path"]
    assert oracle.metrics(run)[0]["loss"] == pytest.approx(expected, rel=1e-5)
    assert capsys.readouterr().err.count("plain path instead") == 1


def test_a_model_in_memory_is_handed_back_usable(train, model_of):
    model, tokenizer = oracle.load(model_of("gpt2"))
    run = train("dpo", model, tokenizer=tokenizer, gradient_checkpointing=True, learning_rate=1e-2)
    assert run.model is model
    assert model.config._attn_implementation == "eager"
    assert not any("forward" in vars(module) or module._forward_pre_hooks for module in model.modules())
    saved = preftune.score(model=run.output_dir, data=PAIRS)[0]["chosen_score"]
    assert oracle.log_prob(model, tokenizer, "The kettle is", " hot.")[0].item() == pytest.approx(
        saved, abs=1e-4
    )


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_callers_mode_does_not_stop_training(train, model_of, mode):
    with mode():
        assert oracle.metrics(train("dpo", model_of("llama")))[0]["grad_norm"] > 0


def test_gradient_checkpointing_recomputes(train, model_of):
    def calls(**options):
        model, tokenizer = oracle.load(model_of("llama"))
        seen = []
        model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: seen.append(torch.is_grad_enabled()))
        train("sft", model, tokenizer=tokenizer, **options)
        return sum(seen)

    assert (calls(), calls(gradient_checkpointing=True)) == (1, 2)
