import itertools
from functools import cache

import hypothesis
import pytest
import torch

import preftune
from preftune.cli.main import main
from tests.support import tiny

hypothesis.settings.register_profile(
    "seeded", derandomize=True, max_examples=150, deadline=None, database=None
)
hypothesis.settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _own_folder_on_the_cpu(request, tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PREFTUNE_CACHE", str(tmp_path_factory.mktemp("cache")))
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)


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
