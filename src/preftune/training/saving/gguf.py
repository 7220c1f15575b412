"""An exported folder as a GGUF file, by llama.cpp's own converter and quantiser."""

import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from preftune.config.schema import Location
from preftune.errors import PreftuneError
from preftune.models.loading.spec import ModelSpec
from preftune.outputs import new_file
from preftune.training.saving.targets import CHECK_TOKENS, Reply, ask, run_program

_CONVERTER = "convert_hf_to_gguf.py"
_BY_THE_CONVERTER = ("f32", "f16", "bf16", "q8_0")
_SECONDS_TO_START = 300


class GGUF:
    title = "llama-server"

    def __init__(self, llama_cpp: Location | None, quantization: str | None) -> None:
        """Find the programs before the work."""
        home = Path(llama_cpp).expanduser().absolute() if llama_cpp else None
        self._search = os.pathsep.join(
            [*([str(home), str(home / "build/bin")] if home else []), *os.get_exec_path()]
        )
        self._kind = (quantization or "f16").lower()
        self._converter = shutil.which(_CONVERTER, os.R_OK, self._search)
        if not self._converter:
            raise PreftuneError(
                f"llama.cpp's {_CONVERTER} is {f'neither in {home} nor' if home else 'not'} on the PATH.",
                "Run `git clone https://github.com/ggml-org/llama.cpp`, and give that folder in --llama_cpp.",
            )
        self._quantiser = shutil.which("llama-quantize", path=self._search)
        if self._kind not in _BY_THE_CONVERTER and not self._quantiser:
            raise PreftuneError(
                f"{quantization} needs llama-quantize, which is not on the PATH.",
                "Build llama.cpp, or install it from conda-forge or Homebrew; or pass --quantization q8_0.",
            )
        self._server = shutil.which("llama-server", path=self._search)
        self.missing = None if self._server else "llama-server is not on the PATH"

    def deliver(self, folder: Path, spec: ModelSpec) -> dict[str, str]:
        self._file, direct = folder / f"model-{self._kind}.gguf", self._kind in _BY_THE_CONVERTER
        converted = self._file if direct else folder / "model-f16.gguf"
        safe = f"The model is safe in {folder}."
        with new_file(converted) as draft:
            flags = ["--outfile", str(draft), "--outtype", self._kind if direct else "f16"]
            run_program(
                [sys.executable, str(self._converter), folder, *flags],
                f"{safe} Check that llama.cpp is recent, and knows this architecture.",
            )
        if not direct:
            with new_file(self._file) as draft:
                remedy = f"{safe} `llama-quantize --help` lists the values of --quantization."
                run_program([str(self._quantiser), converted, draft, self._kind], remedy)
            converted.unlink()
        return {"gguf": str(self._file), "next": f"Serve it with: llama-server --jinja --model {self._file}"}

    def complete(self, prompts: Sequence[str], spec: ModelSpec) -> list[Reply]:
        """As a user's client would ask, so that the template is checked too."""
        chats, replies = spec.processor.templates_strings, []
        with self._serving() as url:
            for prompt in prompts:
                asked = {"messages": [{"role": "user", "content": prompt}]} if chats else {"prompt": prompt}
                settings = {"temperature": 0, "max_tokens": CHECK_TOKENS}
                (choice,) = ask(f"{url}/v1/{'chat/' * chats}completions", settings | asked)["choices"]
                text = choice["message"]["content"] if chats else choice["text"]
                replies.append(Reply(text, choice["finish_reason"] == "stop"))
        return replies

    @contextmanager
    def _serving(self) -> Iterator[str]:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        flags = ["--jinja", "--reasoning-format", "none", "--ctx-size", "1024", "--host", "127.0.0.1"]
        command = [str(self._server), "--model", str(self._file), *flags, "--port", str(port)]
        url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + _SECONDS_TO_START
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
            try:
                while not _is_ready(url):
                    if server.poll() is not None or time.monotonic() > deadline:
                        raise OSError("it did not start")
                    time.sleep(0.1)
                yield url
            finally:
                server.kill()


def _is_ready(url: str) -> bool:
    with suppress(OSError):
        return bool(ask(f"{url}/health"))
    return False
