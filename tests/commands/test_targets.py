"""What an export hands to other programs, against stand-ins. `test_servers.py` has the real ones."""

import json
import os
import re
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import jinja2
import pytest
import transformers

import preftune
from preftune import PreftuneError
from tests.support import tiny

ROPE = {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}
GEMMA_ROPE = {"full_attention": ROPE, "sliding_attention": {"rope_type": "default", "rope_theta": 70.0}}


@pytest.mark.parametrize(
    ("family", "rope"),
    [("llama", ROPE), ("gemma3_text", GEMMA_ROPE), ("gpt_neox", ROPE | {"partial_rotary_factor": 0.5})],
)
def test_the_older_keys_alone_give_the_same_settings(train, family, rope):
    start = tiny.save_model("start", family, tiny.chat_tokenizer(), rope_parameters=rope)
    folder = train("sft", start, max_steps=1).output_dir
    assert transformers.AutoConfig.from_pretrained(folder).rope_parameters == rope
    config = json.loads((folder / "config.json").read_text())
    del config["rope_parameters"]
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "chat_template.jinja").unlink()
    assert transformers.AutoConfig.from_pretrained(folder).rope_parameters == rope
    assert transformers.AutoTokenizer.from_pretrained(folder).chat_template == tiny.CHATML


def program(name, code):
    Path("bin").mkdir(exist_ok=True)
    Path("bin", name).write_text(f"#!{sys.executable} -S\nimport sys, pathlib\n{code}\n")
    Path("bin", name).chmod(0o755)


def rendered(template, messages):
    """Go's templates, as far as a Modelfile of ours uses them."""
    system = "".join(turn["content"] for turn in messages if turn["role"] == "system")
    code = {"if .System": "{% if system %}", "else": "{% else %}", ".System": "{{ system }}"}
    code |= {"range .Messages": "{% for turn in messages %}", ".Content": "{{ turn.content }}"}
    ends = iter(["{% endif %}", "{% endif %}", "{% endfor %}"])

    def translated(match):
        role = re.fullmatch(r'(else )?if eq .Role (".*")', match[1])
        if role:
            return f"{{% {'el' if role[1] else ''}if turn.role == {role[2]} %}}"
        return next(ends) if match[1] == "end" else code.get(match[1], match[0])

    return jinja2.Template(re.sub(r"{{ (.*?) }}", translated, template)).render(
        system=system, messages=messages
    )


class Ollama(BaseHTTPRequestHandler):
    def do_GET(self):
        self.respond({"models": [{"name": "taken:latest"}]})

    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        completion = self.server.answer(asked["messages"], asked["options"]["num_predict"])
        reason = "stop" if getattr(completion, "finished", True) else "length"
        self.respond({"message": {"content": completion}, "done_reason": reason})

    def respond(self, content):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def ollama(monkeypatch):
    program("ollama", "pathlib.Path('created').write_text(' '.join(sys.argv[1:]))")
    with ThreadingHTTPServer(("127.0.0.1", 0), Ollama) as server:
        monkeypatch.setenv("PATH", f"{Path('bin').absolute()}{os.pathsep}{os.environ['PATH']}")
        monkeypatch.setenv("OLLAMA_HOST", f"127.0.0.1:{server.server_port}")
        monkeypatch.setattr("preftune.training.saving.targets.CHECK_TOKENS", 32)
        monkeypatch.setattr("preftune.training.saving.ollama.CHECK_TOKENS", 32)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_ollama_gets_the_template_and_the_end_token_and_is_checked(ollama, train, model_of, cli):
    rows = [{"messages": tiny.turns("Hi", "Yes")}]
    folder = train("sft", model_of("llama"), rows, use_peft=True, output_dir="bot").output_dir
    policy = preftune.load(folder)
    ollama.answer = lambda messages, budget: policy.generate(messages, max_new_tokens=budget)
    result = preftune.export(folder, to="ollama", quantization="q8_0")
    assert (result["check"]["same"], result["ollama_model"]) == (10, "bot")
    assert Path("bot-merged/created").read_text() == "create bot -f Modelfile --quantize q8_0"
    modelfile = Path("bot-merged/Modelfile").read_text()
    assert 'PARAMETER stop "<|im_end|>"' in modelfile
    for start in ([], [{"role": "system", "content": "Be {{ calm }}."}]):
        messages = start + tiny.turns("Hi", "Yes", "Why?", "So.", "And?")
        expected = policy.spec.tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True
        )
        assert rendered(modelfile.split('"""')[1], messages) == expected

    ollama.answer = lambda *_: "Customer 1815."
    code, out, err = cli("export", folder, "--to", "ollama", "--output_dir", "again")
    assert (code, "0 of 10 greedy" in out, "Customer 1815." in out, "do not ship it" in err) == (
        0,
        True,
        True,
        True,
    )
    with pytest.raises(PreftuneError, match="already has a model named taken"):
        preftune.export(folder, to="ollama", name="taken", output_dir="never")
    assert not Path("never").exists()


def test_without_ollama_it_says_what_to_run_and_that_nothing_was_checked(cli, model_of, monkeypatch):
    monkeypatch.setenv("PATH", "")
    _, out, _ = cli("export", model_of("gpt2"), "--to", "ollama", "--name", "bot", "--output_dir", "out")
    assert (
        "were not checked: ollama is not on the PATH" in out,
        "ollama create bot -f Modelfile" in out,
    ) == (True, True)
    assert 'TEMPLATE """{{ .Prompt }}"""' in Path("out/Modelfile").read_text()
    assert "is for a decoder that generates" in cli("export", model_of("t5"), "--to", "ollama")[2]


def test_gguf_is_made_by_llama_cpps_programs_which_are_looked_for_first(model_of, monkeypatch):
    monkeypatch.setenv("PATH", "")
    asked = {
        "model": model_of("llama"),
        "to": "gguf",
        "llama_cpp": "bin",
        "quantization": "Q4_K_M",
        "output_dir": "out",
    }
    with pytest.raises(PreftuneError, match="git clone"):
        preftune.export(**asked)
    program("convert_hf_to_gguf.py", "pathlib.Path(sys.argv[3]).write_text(sys.argv[5])")
    with pytest.raises(PreftuneError, match="needs llama-quantize"):
        preftune.export(**asked)
    assert not Path("out").exists()
    program(
        "llama-quantize", "_, a, b, kind = sys.argv; pathlib.Path(b).write_text(open(a).read() + ' ' + kind)"
    )
    result = preftune.export(**asked)
    assert [(path.name, path.read_text()) for path in Path("out").glob("*gguf*")] == [
        ("model-q4_k_m.gguf", "f16 q4_k_m")
    ]
    assert result["check"]["not_checked"] == "llama-server is not on the PATH"
    program("convert_hf_to_gguf.py", "sys.exit('Model Tiny is not supported')")
    with pytest.raises(PreftuneError, match=r"Tiny is not supported\s+The model is safe in failed"):
        preftune.export(**asked | {"output_dir": "failed"})


@pytest.mark.parametrize(("family", "tied"), [("t5", True), ("flan-t5", False)])
def test_a_t5_says_whether_its_head_is_tied(train, model_of, family, tied):
    folder = train("sft", model_of(family), max_steps=1).output_dir
    assert json.loads((folder / "config.json").read_text())["tie_word_embeddings"] == tied
