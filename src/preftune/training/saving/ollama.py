"""An exported folder as a model in Ollama, which converts the weights itself."""

import json
import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import urlsplit

from preftune.console import say
from preftune.data.processors.templates import MARK, ChatTemplate
from preftune.errors import BadRow, PreftuneError
from preftune.models.loading.spec import ModelSpec
from preftune.outputs import write_text
from preftune.training.saving.targets import CHECK_TOKENS, Reply, ask, run_program

MODELFILE = "Modelfile"
_PORT = 11434


class Ollama:
    title = "Ollama"

    def __init__(self, name: str, quantization: str | None) -> None:
        """Refuse a name that is taken before the work, since `ollama create` would replace that model."""
        if not re.fullmatch(r"([\w.-]+/)?\w[\w.-]*(:\w[\w.-]*)?", name, re.ASCII):
            raise PreftuneError(f"Ollama cannot have a model named {name}.", "Give a plain name in --name.")
        self._name, self._url = name, _address()
        self._command = ["ollama", "create", name, "-f", MODELFILE]
        self._command += ["--quantize", quantization] if quantization else []
        self.missing = None if shutil.which("ollama") else "ollama is not on the PATH"
        try:
            taken = [] if self.missing else [own["name"] for own in ask(f"{self._url}/api/tags")["models"]]
        except OSError:
            self.missing, taken = f"no Ollama server answers at {self._url}", []
        if {name.lower(), f"{name.lower()}:latest"} & {own.lower() for own in taken}:
            raise PreftuneError(
                f"Ollama already has a model named {name}.",
                f"Choose another --name, or run `ollama rm {name}`.",
            )

    def deliver(self, folder: Path, spec: ModelSpec) -> dict[str, str]:
        write_text(folder / MODELFILE, modelfile(folder, spec))
        by_hand = f"In {folder}, run: {' '.join(self._command)}"
        if self.missing:
            return {"next": by_hand}
        run_program(
            self._command, f"The model is safe, and Ollama may lack its architecture. {by_hand}", folder
        )
        return {"ollama_model": self._name, "next": f"Talk to it with: ollama run {self._name}"}

    def complete(self, prompts: Sequence[str], spec: ModelSpec) -> list[Reply]:
        """As a user's client would ask, so that the template is checked too."""
        options = {"temperature": 0, "num_predict": CHECK_TOKENS}
        asked = {"model": self._name, "stream": False, "options": options}
        replies = [
            ask(f"{self._url}/api/chat", asked | {"messages": [{"role": "user", "content": prompt}]})
            for prompt in prompts
        ]
        return [Reply(reply["message"]["content"], reply["done_reason"] == "stop") for reply in replies]


def modelfile(folder: Path, spec: ModelSpec) -> str:
    adds_bos = json.loads((folder / "tokenizer_config.json").read_bytes()).get("add_bos_token")
    template = _go_template(spec, without=spec.tokenizer.bos_token if adds_bos else "")
    lines = ["FROM .", *([f'TEMPLATE """{template}"""'] if template else [])]
    lines += [f'PARAMETER stop "{token}"' for token in spec.tokenizer.convert_ids_to_tokens(spec.end_ids)]
    return "\n".join(
        [
            *lines,
            "# Ollama's default penalises repeats, which training never did.",
            "PARAMETER repeat_penalty 1\n",
        ]
    )


def _go_template(spec: ModelSpec, without: str) -> str | None:
    """Ollama reads no Jinja. So render a few conversations, and keep what stands between their turns."""
    if not spec.processor.templates_strings:
        opening = "".join(spec.tokenizer.convert_ids_to_tokens(spec.processor.vocabulary.opening))
        return _text(opening.removeprefix(without)) + "{{ .Prompt }}"
    template = ChatTemplate(spec.tokenizer, spec.processor.config.chat_template_kwargs)

    def between(*roles: str) -> list[str]:
        turns = [{"role": role, "content": MARK} for role in roles]
        return template.write(turns, ask=True).removeprefix(without).split(MARK)

    opening, *exchange, closing = between("user", "assistant", "user")
    try:
        *around_system, asking = between("system", "user")
    except BadRow:  # it has no such role, so that text goes in front of the first question
        around_system, asking = [opening, "\n\n"], closing
    regular = (
        between("user") == [opening, closing]
        and asking == closing
        and len(around_system) == len(exchange) == 2
    )
    if not regular or between(*["user", "assistant"] * 2, "user") != [opening, *exchange * 2, closing]:
        say(
            "warning",
            "this chat template does not treat all turns alike, so Ollama will guess its own.\n"
            f"If its completions differ, write a TEMPLATE into the {MODELFILE}.",
        )
        return None
    system, reply = (
        f"{_text(before)}{{{{ {field} }}}}{_text(after)}"
        for field, (before, after) in ((".System", around_system), (".Content", exchange))
    )
    return (
        f"{{{{ if .System }}}}{system}{{{{ else }}}}{_text(opening)}{{{{ end }}}}"
        '{{ range .Messages }}{{ if eq .Role "user" }}{{ .Content }}{{ else if eq .Role "assistant" }}'
        f"{reply}{{{{ end }}}}{{{{ end }}}}{_text(closing)}"
    )


def _text(text: str) -> str:
    """As a string constant, in which braces and quotes do nothing."""
    return f"{{{{ {json.dumps(text, ensure_ascii=False)} }}}}" if text else ""


def _address() -> str:
    """As the `ollama` command reads it."""
    host = os.environ.get("OLLAMA_HOST") or "127.0.0.1"
    if "://" in host:
        return host.rstrip("/")
    parts = urlsplit(f"//{host}")
    return f"http://{'127.0.0.1' * (not parts.hostname)}{host}" + ("" if parts.port else f":{_PORT}")
