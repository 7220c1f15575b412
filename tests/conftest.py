import gc
import itertools
import os
import shutil
from functools import cache
from importlib import import_module

import hypothesis
import pytest
import torch
from playwright.sync_api import sync_playwright

import preftune
from preftune.cli.main import keep_freed_memory, main
from tests.support import tiny
from tests.support.judges import JudgeServer
from tests.support.processes import spare_the_collector
from tests.support.runs import settings_of

hypothesis.settings.register_profile(
    "seeded", derandomize=True, max_examples=150, deadline=None, database=None
)
hypothesis.settings.load_profile("seeded")
# For tiny models, starting threads takes longer than the work that they would share.
os.environ |= {"HF_DEACTIVATE_ASYNC_LOAD": "1", "TOKENIZERS_PARALLELISM": "false"}


def pytest_collection_finish():
    import_module("preftune.training.run")
    spare_the_collector()
    keep_freed_memory()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("servers") and item.config.getoption("markexpr") != "servers":
        pytest.skip("is run by make test-servers")


@pytest.fixture(autouse=True)
def _own_folder_on_the_cpu(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PREFTUNE_CACHE", str(tmp_path.parent / "caches" / tmp_path.name))
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)


@pytest.fixture(scope="module", autouse=True)
def _short_collections():
    """Or each `gc.collect()` would search all that earlier modules imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _one_cache_for_models_code(tmp_path_factory):
    """A process imports that folder as a package, once, so no test can have its own."""
    with pytest.MonkeyPatch.context() as patch:
        folder = tmp_path_factory.mktemp("modules")
        patch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(folder))
        yield


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    """The folder of a tiny model of a family. Shared between tests, so never to be changed."""
    return cache(
        lambda family, **options: tiny.save_model(tmp_path_factory.mktemp(family), family, **options)
    )


@pytest.fixture
def train(tmp_path):
    """Run a training command into a new folder."""
    numbers = itertools.count()

    def run(command, model, data=tiny.PAIRS, **options):
        options.setdefault("output_dir", tmp_path / f"run{next(numbers)}")
        return getattr(preftune, command)(model=model, data=data, **options)

    return run


@pytest.fixture
def cli(capsys):
    """Run the command line, and return its exit code, standard output and standard error."""

    def run(*arguments):
        capsys.readouterr()
        return main([str(argument) for argument in arguments]), *capsys.readouterr()

    return run


@pytest.fixture
def run(model_of):
    """Six updates of a tiny model into a folder, with held-out data."""

    def start(method, folder, **options):
        return getattr(preftune, method)(
            **settings_of(method, model=model_of("llama"), output_dir=folder) | options
        )

    return start


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not program and not os.environ.get("PREFTUNE_REQUIRE_BROWSER"):
        pytest.skip("needs chromium on the PATH")
    quiet = [
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-quic",
        "--disable-sync",
    ]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=quiet)


@pytest.fixture
def judge_server(monkeypatch):
    """A stand-in for an OpenAI-compatible server, which `--judge openai:mock` then reaches."""
    with JudgeServer() as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setenv("OPENAI_API_KEY", server.key)
        yield server
