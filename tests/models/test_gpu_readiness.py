"""What a GPU does differently, as far as a CPU can show it."""

import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from torch.nn import functional as F

import preftune
from preftune.distributed import Distributed
from preftune.methods.dpo import DPO
from preftune.models import budget, devices
from preftune.models.loading.locating import locate_model
from preftune.models.loading.spec import make_spec
from preftune.models.loading.weights import load_for_training
from preftune.models.scoring.choice import choose_scorer
from preftune.training import trainer
from tests.support import kernels, oracle
from tests.support.reinforcement import vowels
from tests.support.tiny import DECODERS, ENCODER_DECODERS, ENCODERS, PAIRS
from tests.support.updates import TWO_UPDATES, around_passes, check_second_update

WITHOUT_VARLEN = ("gemma2", "deberta-v2")


@pytest.mark.parametrize(
    ("command", "family"),
    [
        *(("dpo", family) for family in (*DECODERS, *ENCODER_DECODERS)),
        *(("reward", family) for family in ENCODERS),
    ],
)
def test_the_variable_length_kernel_against_the_oracle(train, model_of, monkeypatch, command, family):
    calls = kernels.install_varlen(monkeypatch)
    check_second_update(train, command, model_of(family, **{"d_kv": 8} if "t5" in family else {}))
    longer_than_the_probes = any(len(query) > 60 for query, *_ in calls)
    assert longer_than_the_probes == (family not in WITHOUT_VARLEN)


def no_window(*args, window_size, **options):
    return kernels.varlen_attn(*args, window_size=(-1, window_size[1]), **options)


def no_gradient_for_values(query, key, value, *args, **options):
    return kernels.varlen_attn(query, key, value.detach() + 0 * value, *args, **options)


def not_built(*args, **options):
    raise RuntimeError("USE_FLASH_ATTENTION was not enabled for build.")


@pytest.mark.parametrize("kernel", [no_window, no_gradient_for_values, not_built])
def test_a_faulty_kernel_is_not_used(train, model_of, monkeypatch, capsys, kernel):
    kernels.install_varlen(monkeypatch, kernel)
    run, _ = check_second_update(train, "dpo", model_of("mistral"))
    assert run.summary["fast_path"]
    assert capsys.readouterr().err.count("padded groups instead") == 1


def test_the_kernel_is_given_half_precision(train, model_of, monkeypatch):
    exact = oracle.metrics(train("sft", model_of("llama")))[0]["loss"]
    calls = kernels.install_varlen(monkeypatch)
    half = train("sft", model_of("llama"), bf16=True)
    assert len(calls[-1][0]) > 60
    assert {query.dtype for query, *_ in calls} == {torch.bfloat16}
    assert oracle.metrics(half)[0]["loss"] == pytest.approx(exact, abs=0.05)


@pytest.mark.parametrize("use_peft", [False, True])
@pytest.mark.parametrize("family", ["gpt2", "llama", "qwen3", "gemma2", "gemma4_text", "flan-t5", "mixtral"])
def test_the_budget_allows_for_what_a_pass_keeps(train, model_of, monkeypatch, family, use_peft):
    monkeypatch.setattr("preftune.models.fast.head.KEPT_LOGITS", 0)
    shares = []

    def watch(scorer, work):
        weights, kept = {p.untyped_storage().data_ptr() for p in scorer.parameters()}, {}

        def keep(tensor):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            result = work()
        if kept:
            tokens = sum(tree.num_tokens for tree in work.args[1])
            allowed = budget.bytes_per_token(
                scorer.model, DPO(model="m", data="d", max_length=100), training=True
            )
            shares.append(sum(size for at, size in kept.items() if at not in weights) / tokens / allowed)
        return result

    around_passes(monkeypatch, watch)
    rows = [PAIRS[3] | {"prompt": f"{row} {PAIRS[3]['prompt']}"} for row in range(8)]
    train("orpo", model_of(family), rows, use_peft=use_peft, bf16=True)
    assert 0.2 < max(shares) < 1 / budget.SHARE_USED


@pytest.mark.parametrize(
    ("free_gb", "options", "expected"),
    [
        (74, {}, 8192),
        (34, {}, 2048),
        (34, {"gradient_checkpointing": True}, 8192),
        (34, {"fast_path": False}, 1024),
        (18, {}, 512),
    ],
)
def test_the_budget_of_a_1b_model(monkeypatch, free_gb, options, expected):
    config = transformers.LlamaConfig(
        vocab_size=128_256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_key_value_heads=8,
        tie_word_embeddings=True,
    )
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config)
    monkeypatch.setattr(budget, "free_memory", lambda device: free_gb * 10**9)
    compute = devices.Compute(torch.device("cpu"), torch.bfloat16, 16384, budget_follows_memory=True)
    method = DPO(model="m", data="d", **options)
    budget.fit_budget(model, method, compute, path="fast" if method.fast_path else "plain", training=True)
    assert compute.max_batch_tokens == expected


@pytest.mark.parametrize(
    ("processes", "sharding", "bytes_a_weight"),
    [
        (1, "nothing", 4 + 8 + 2),  # a gradient, Adam's two moments and a copy in half precision
        (8, "nothing", 4 + 8 + 2 + 4),  # and DDP's bucket
        (8, "optimizer", 4 + (8 + 4) / 8 + 2),  # an eighth of the moments, and of ZeRO's copy of the weights
        (8, "gradients", (4 + 8 + 4) / 8 + 2),
        (8, "weights", (4 + 8 + 4 + 2) / 8),
    ],
)
def test_what_each_engine_adds_to_a_weight(processes, sharding, bytes_a_weight):
    compute = devices.Compute(torch.device("cpu"), torch.bfloat16, 1, Distributed(0, processes))
    assert budget.bytes_to_come(torch.nn.Linear(8, 1, bias=False), compute, sharding) == 8 * bytes_a_weight


def test_a_budget_from_memory_is_kept_on_a_resume_but_not_in_the_recipe(train, model_of, monkeypatch):
    def on_a_gpu(options, distributed=None):
        compute = devices.choose_compute(options, distributed)
        return replace(compute, budget_follows_memory=options.max_batch_tokens is None)

    for module in (trainer, preftune.training.setup):
        monkeypatch.setattr(module, "choose_compute", on_a_gpu)
    monkeypatch.setattr(budget, "free_memory", lambda device: 0)
    options = {"output_dir": "run", "max_steps": 2, "save_steps": 1}
    run = train("dpo", model_of("llama"), **options)
    assert run.summary["max_batch_tokens"] == 512
    assert "max_batch_tokens: null" in (run.output_dir / "config.yaml").read_text()
    (run.output_dir / "summary.json").unlink()
    monkeypatch.setattr(budget, "free_memory", lambda device: 10**12)
    assert train("dpo", model_of("llama"), resume=True, **options).summary["max_batch_tokens"] == 512
    assert train("dpo", model_of("llama")).summary["max_batch_tokens"] == 1024


@pytest.mark.parametrize("fast_path", [True, False])
def test_cudnn_never_attends(train, model_of, monkeypatch, fast_path):
    """A backward pass uses the kernel of its forward pass, unless it makes that pass again."""
    attend, allowed = F.scaled_dot_product_attention, set()

    def watched(*args, **options):
        allowed.add(torch.backends.cuda.cudnn_sdp_enabled())
        return attend(*args, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", watched)
    options = {"reward_function": vowels, "max_new_tokens": 3, "max_steps": 1, "gradient_checkpointing": True}
    train("grpo", model_of("llama"), fast_path=fast_path, **options)
    assert (allowed, torch.backends.cuda.cudnn_sdp_enabled()) == ({False}, True)


def test_weights_to_be_sharded_stay_in_their_file_and_are_probed_with_a_cpus_attention(model_of):
    def needs_a_gpu(*_, **__):
        raise RuntimeError("FlashAttention only supports CUDA")

    transformers.AttentionInterface.register("needs_a_gpu", needs_a_gpu)
    folder = model_of("llama", dtype=torch.bfloat16)
    options = DPO(model=folder, data="d", attn_implementation="needs_a_gpu", max_length=100)
    spec, compute = (
        make_spec(locate_model(options), "policy", options, forms={str}, training=True),
        devices.choose_compute(options),
    )
    model = load_for_training(spec, options, compute, sharded=True).model
    scorer = choose_scorer(model, spec, options, compute, training=True, sharding="weights")
    assert (scorer.path, model.config._attn_implementation) == ("fast", "needs_a_gpu")
    if sys.platform == "linux":
        lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if folder in line]
        mapped = [range(*(int(end, 16) for end in line.split()[0].split("-"))) for line in lines]
        assert all(any(weight.data_ptr() in span for span in mapped) for weight in model.parameters())


@pytest.fixture
def compile_with(monkeypatch):
    """In place of the usual backend, which needs a C++ compiler and a minute."""
    torch.compiler.reset()
    yield lambda backend: monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("family", "options"), [("llama", {"gradient_checkpointing": True}), ("flan-t5", {})]
)
def test_compiled_layers_are_used_and_not_compiled_for_each_length(
    train, model_of, compile_with, family, options
):
    graphs, calls = [], []

    def backend(graph, _):
        graphs.append(graph)
        return lambda *inputs: calls.append(graph) or graph(*inputs)

    compile_with(backend)
    check_second_update(train, "dpo", model_of(family), torch_compile=True, max_batch_tokens=40, **options)
    assert 0 < len(graphs) <= 8
    assert len(calls) > 50


def test_a_compiler_that_fails_is_not_used(train, model_of, compile_with, capsys):
    compile_with(not_built)
    check_second_update(train, "dpo", model_of("llama"), torch_compile=True)
    assert capsys.readouterr().err.count("without `torch_compile`") == 1


@pytest.mark.gpu
def test_compiling_on_a_gpu(train, model_of, capsys):
    runs = [train("dpo", model_of("llama"), torch_compile=on, **TWO_UPDATES) for on in (False, True)]
    assert "without `torch_compile`" not in capsys.readouterr().err
    plain, compiled = (oracle.metrics(run)[1]["loss"] for run in runs)
    assert compiled == pytest.approx(plain, abs=0.05)
