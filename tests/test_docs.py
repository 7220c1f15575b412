"""The manual against the code."""

import re

import pytest

import preftune
from preftune.cli.reference import STUB_FILE, reference, stub
from tests.support import manual
from tests.support.manual import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
WITH_EXAMPLES = [page for page in PAGES if manual.blocks_of(page.read_text(encoding="utf-8"))]


def test_the_list_of_options_and_the_editors_stub_are_current():
    written = [path.read_text(encoding="utf-8") for path in (ROOT / "docs/options.md", STUB_FILE)]
    assert written == [reference() + "\n", stub() + "\n"], "run: python -m preftune.cli.reference"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]


def test_every_public_name_is_explained():
    section = (ROOT / "docs/commands.md").read_text(encoding="utf-8").partition("## Python")[2]
    assert [name for name in preftune.__all__ if f"`{name}`" not in section] == []


@pytest.fixture(scope="module")
def stocked(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PREFTUNE_CACHE", str(tmp_path_factory.mktemp("cache")))
        return manual.stock(tmp_path_factory.mktemp("stock"))


@pytest.mark.xdist_group("manual")
@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
def test_the_examples_run(stocked, page, judge_server):
    judge_server.models.add("gpt-5-mini")
    judge_server.quality = len
    text = page.read_text(encoding="utf-8")
    manual.furnish(stocked, text)
    for language, code in manual.blocks_of(text):
        manual.run_block(language, code)


@pytest.mark.parametrize(
    ("language", "code"),
    [("sh", "preftune check --data lost.jsonl"), ("sh", "make tea"), ("yaml", "lerning_rate: 1")],
)
def test_a_wrong_example_would_be_noticed(language, code):
    with pytest.raises((AssertionError, preftune.PreftuneError)):
        manual.run_block(language, code)


def test_each_sample_of_feedback_suits_its_command(train, model_of, tmp_path):
    page = (ROOT / "docs/reading.md").read_text(encoding="utf-8")
    samples = re.findall(r"\| `(.*)` \| `preftune (\w+) --data (\S+?)(?: --threshold (\d))?` \|", page)
    assert len(samples) == 9
    for lines, command, name, threshold in samples:
        (tmp_path / name).write_text(lines.replace("`<br>`", "\n" if name.endswith("csv") else " "))
        run = train(command, model_of("llama"), name, threshold=threshold or None)
        assert run.summary["rows"]["used"] == 1
