"""The real hub client against a stand-in on the loopback address."""

import base64
import json
import shutil
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import HfApi

import preftune
from preftune import PreftuneError
from preftune.training.saving import uploading
from tests.support.tiny import PAIRS


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        if "/tree/" in self.path:
            return self.respond(
                [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in self.server.files]
            )
        name = self.path.removeprefix("/api/models/").partition("?")[0]
        return self.respond({"id": name, "private": self.server.private[name]})

    def do_POST(self):
        hub, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        if self.path == "/api/repos/create":
            asked = json.loads(body)
            name = f"{asked.get('organization') or 'me'}/{asked['name']}"
            hub.private.setdefault(name, bool(asked.get("private") or asked.get("visibility") == "private"))
            return self.respond({"url": f"{hub.address}/{name}"})
        if "/preupload/" in self.path:
            files = json.loads(body)["files"]
            return self.respond(
                {
                    "files": [
                        {"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in files
                    ]
                }
            )
        if "/commit/" not in self.path:
            return self.respond({})
        if hub.refusing:
            return self.respond({"error": "over quota"}, 403)
        lines = [json.loads(line) for line in body.splitlines()]
        for line in lines:
            if line["key"] == "deletedFile":
                del hub.files[line["value"]["path"]]
        hub.files |= {
            line["value"]["path"]: base64.b64decode(line["value"]["content"])
            for line in lines
            if line["key"] == "file"
        }
        return self.respond({"commitUrl": f"{hub.address}/me/run/commit/{'0' * 40}", "commitOid": "0" * 40})

    def respond(self, content, status=200):
        body = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.address = f"http://127.0.0.1:{server.server_port}"
        server.private, server.files, server.refusing = {}, {}, False
        monkeypatch.setattr(uploading, "HfApi", partial(HfApi, endpoint=server.address, token="hf_made_up"))
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_the_model_goes_to_a_private_repository_and_nothing_else_does(hub, run, tmp_path, model_of):
    rows = [row | {"prompt": f"SECRET {row['prompt']}"} for row in PAIRS]
    Path("run").mkdir()
    Path("run/notes.json").write_text("SECRET")
    run("ppo", "run", data=rows, eval_data=rows, push_to_hub=True, save_steps=3)
    assert hub.private == {"me/run": True}
    assert {
        "README.md",
        "model.safetensors",
        "config.json",
        "tokenizer.json",
        "preftune.json",
    } <= hub.files.keys()
    for name, content in hub.files.items():
        assert b"SECRET" not in content, name
        assert str(tmp_path.parent).encode() not in content, name
        (tmp_path / name).write_bytes(content)
    assert preftune.score(model=tmp_path, data=PAIRS) == preftune.score(model="run", data=PAIRS)


def test_a_public_repository_must_be_asked_for(hub, run):
    hub.private["org/open"] = False
    with pytest.raises(PreftuneError, match="is public"):
        run("sft", "run", push_to_hub=True, hub_model_id="org/open")
    assert not Path("run").exists()
    folder = run("sft", "run", use_peft=True).output_dir
    preftune.export(model=folder, push_to_hub=True, hub_private_repo=False)
    assert (hub.private["me/run-merged"], "model.safetensors" in hub.files) == (False, True)


def test_a_failed_upload_leaves_the_model_safe_and_can_be_tried_again(hub, run):
    hub.refusing = True
    with pytest.raises(PreftuneError, match="The model is safe in run"):
        run("sft", "run", push_to_hub=True)
    hub.refusing = False
    run("sft", "run", resume=True)
    assert hub.files["model.safetensors"] == Path("run/model.safetensors").read_bytes()


def test_an_earlier_models_files_are_removed_and_no_others(hub, run):
    hub.files = dict.fromkeys(
        ["pytorch_model.bin", "model-00001-of-00002.safetensors", "LICENSE", "model.gguf"], b""
    )
    run("sft", "adapter", use_peft=True, push_to_hub=True, hub_model_id="me/one")
    assert {name for name in hub.files if "model" in name} == {"adapter_model.safetensors", "model.gguf"}
    preftune.export("adapter", push_to_hub=True, hub_model_id="me/one")
    assert {name for name in hub.files if "model" in name or "adapter" in name} == {
        "model.safetensors",
        "model.gguf",
    }
    assert "LICENSE" in hub.files


def test_a_models_own_code_goes_with_it_and_the_users_does_not(hub, run, model_of):
    start = Path(shutil.copytree(model_of("llama"), "start"))
    (start / "base.py").write_text("from transformers import LlamaForCausalLM\n")
    (start / "own.py").write_text("from .base import LlamaForCausalLM\nclass Own(LlamaForCausalLM): ...\n")
    config = json.loads((start / "config.json").read_text()) | {
        "auto_map": {"AutoModelForCausalLM": "own.Own"}
    }
    (start / "config.json").write_text(json.dumps(config))
    Path("run").mkdir()
    Path("run/rewards.py").write_text("SECRET = 1")
    run("sft", "run", model=start, trust_remote_code=True, push_to_hub=True)
    assert {name for name in hub.files if name.endswith(".py")} == {"own.py", "base.py"}


def test_an_adapters_own_base_is_not_removed(hub, run, model_of):
    shutil.copytree(model_of("llama"), "me/base")
    folder = run("sft", "run", model="me/base", use_peft=True).output_dir
    config = json.loads((folder / "adapter_config.json").read_text()) | {"base_model_name_or_path": "me/base"}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    hub.files = {"model.safetensors": b"", "config.json": b""}
    uploading.upload(folder, "me/base", "")
    assert {"model.safetensors", "config.json", "adapter_model.safetensors"} <= hub.files.keys()
