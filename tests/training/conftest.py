import pytest

import preftune
from tests.support.runs import settings_of


@pytest.fixture
def run(model_of):
    """Six updates of a tiny model into a folder, with held-out data."""

    def start(method, folder, **options):
        return getattr(preftune, method)(
            **settings_of(method, model=model_of("llama"), output_dir=folder) | options
        )

    return start
