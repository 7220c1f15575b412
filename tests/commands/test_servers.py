"""Trained models in the real programs that people load them in: make test-servers."""

import json
import os
import shutil
import subprocess

import httpx
import pytest

import preftune
from preftune.commands.exporting import CHECK_PROMPTS
from tests.support import tiny
from tests.support.servers import VLLM_ON_A_CPU, python_with, running

pytestmark = pytest.mark.servers

INSTRUCT, BASE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-135M"
FACTS = {
    **{
        f"What is the capital of {a}?": b
        for a, b in (("Spain", "Madrid"), ("Italy", "Rome"), ("Japan", "Tokyo"))
    },
    **{f"What is the opposite of {a}?": b for a, b in (("big", "small"), ("up", "down"), ("wet", "dry"))},
    **{"Say goodbye.": "goodbye", "Name an animal.": "a cat", "Who wrote Emma?": "Jane Austen"},
    **{
        "What is one plus two?": "three",
        "Is ice cold? Answer yes or no.": "yes",
        "Thanks a lot!": "a pleasure",
    },
}
ROWS = [{"messages": tiny.turns(question, f"Gladly: it is {answer}.")} for question, answer in FACTS.items()]


def needs(*programs):
    if missing := [name for name in programs if not shutil.which(name, os.R_OK)]:
        pytest.skip(f"needs {missing[0]} on the PATH")


def with_new_tokens(folder):
    """The base model, with its own ChatML tokens renamed, so that training has to add them."""
    from huggingface_hub import snapshot_download

    shutil.copytree(snapshot_download(BASE, allow_patterns=["*.json", "*.safetensors"]), folder)
    for file in folder.glob("*.json"):
        file.write_text(file.read_text().replace("<|im_", "<|old_"))
    return folder


@pytest.fixture(scope="module", params=["its own template", "ChatML and new tokens"])
def trained(request, tmp_path_factory):
    """The adapter, the merged model, and our greedy completions."""
    folder = tmp_path_factory.mktemp("trained")
    model = INSTRUCT if request.param == "its own template" else with_new_tokens(folder / "start")
    settings = {
        "use_peft": True,
        "learning_rate": 1e-3,
        "batch_size": 4,
        "max_steps": 12 if model == INSTRUCT else 40,
    }
    run = preftune.sft(model=model, data=ROWS, output_dir=folder / "run", use_cpu=True, **settings).output_dir
    preftune.export(run, output_dir=folder / "merged")
    policy = preftune.load(run, use_cpu=True)
    ours = [policy.generate(prompt, max_new_tokens=64) for prompt in CHECK_PROMPTS]
    assert all(completion.finished and completion.startswith("Gladly") for completion in ours), ours
    return run, folder / "merged", ours


def agreeing(url, model, ours):
    asked = {"model": model, "temperature": 0, "max_tokens": 64}
    replies = [
        httpx.post(
            f"{url}/v1/chat/completions",
            json=asked | {"messages": tiny.turns(prompt)},
            timeout=300,
            trust_env=False,
        )
        for prompt in CHECK_PROMPTS
    ]
    theirs = [
        (own["message"]["content"], own["finish_reason"])
        for reply in replies
        for own in reply.json()["choices"]
    ]
    same = sum(reply == (text, "stop") for reply, text in zip(theirs, ours, strict=True))
    print(f"{same} of 10 from {model}")
    return same


def test_ollama(trained, tmp_path, monkeypatch):
    needs("ollama")
    run, _, ours = trained
    monkeypatch.setenv("HOME", str(tmp_path))
    with running(
        lambda port: (["ollama", "serve"], {"OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}),
        "/api/tags",
    ) as url:
        monkeypatch.setenv("OLLAMA_HOST", url)
        assert preftune.export(run, to="ollama", name="tuned")["check"]["same"] >= 9
        assert agreeing(url, "tuned", ours) >= 9
        turns = [{"role": "system", "content": 'Be "calm".'}, *tiny.turns("Hi", "Hello!", "And then?")]
        asked = {"model": "tuned", "messages": turns, "stream": False, "_debug_render_only": True}
        shown = httpx.post(f"{url}/api/chat", json=asked, trust_env=False, timeout=300).json()
    tokenizer = preftune.load(run).spec.tokenizer
    expected = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
    assert shown["_debug_info"]["rendered_template"] == expected


def test_llama_server(trained):
    needs("llama-server", "llama-quantize", "convert_hf_to_gguf.py")
    exact, small = (
        preftune.export(trained[0], to="gguf", quantization=kind, output_dir=kind)["check"]
        for kind in ("f16", "Q5_K_M")
    )
    print(f"{exact['same']} of 10 from llama-server, and {small['same']} at Q5_K_M")
    assert exact["same"] >= 9


def test_vllm(trained):
    python, (run, merged, ours) = python_with("VLLM_PYTHON"), trained
    common = [python, "-m", "vllm.entrypoints.openai.api_server", "--host", "127.0.0.1", "--dtype", "float32"]
    common += ["--enforce-eager", "--max-model-len", "256"]
    ways = {"merged": ["--model", merged, "--served-model-name", "merged"]}
    if not json.loads((run / "adapter_config.json").read_text())["trainable_token_indices"]:
        ways["adapter"] = ["--model", INSTRUCT, "--enable-lora", "--lora-modules", f"adapter={run}"]
    for name, flags in ways.items():
        with running(
            lambda port, flags=flags: ([*common, *flags, "--port", str(port)], VLLM_ON_A_CPU), "/health"
        ) as url:
            assert agreeing(url, name, ours) >= 9


def test_transformers_4(trained):
    python, (_, merged, ours) = python_with("TRANSFORMERS_4_PYTHON"), trained
    code = """if True:
        import json, sys, transformers
        assert transformers.__version__.startswith("4.")
        chat = transformers.pipeline("text-generation", sys.argv[1])
        asked = ([{"role": "user", "content": prompt}] for prompt in sys.argv[2:])
        turns = [chat(own, do_sample=False, max_new_tokens=64) for own in asked]
        print(json.dumps([own[0]["generated_text"][-1]["content"] for own in turns]))
    """
    printed = subprocess.run(
        [python, "-c", code, merged, *CHECK_PROMPTS], stdout=subprocess.PIPE, check=True
    ).stdout
    assert json.loads(printed) == ours
