import html
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import preftune
from preftune.evaluation.report.charts import Axis
from tests.support import tiny
from tests.support.reinforcement import ROWS, vowels
from tests.support.tiny import HELD_OUT, PAIRS, POLITE

pytestmark = pytest.mark.xdist_group("browser")

MARKUP = "<script>document.title='ran'</script><img src=pixel.png>"


def visit(browser, path, **settings):
    page, requests = browser.new_page(**settings), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(path.resolve().as_uri(), wait_until="load")
    return page, requests[1:]


@pytest.fixture
def hostile_report(train, model_of, tmp_path):
    """Markup in a prompt, a completion, a subset, an option, and the names of a file and a folder."""
    rows = [
        {"prompt": MARKUP, "chosen": f" {a}", "rejected": f" {b}", "tag": MARKUP}
        for a, b in (("<b>", "x" * 70), ("x" * 70, "<b>"))
    ]
    data = tiny.write_rows(tmp_path / "<u>.jsonl", rows)
    first = train(
        "dpo",
        model_of("gpt2"),
        eval_data=data,
        max_steps=3,
        output_dir="<s>",
        run_name=MARKUP,
        learning_rate=1e-3,
    )
    second = train("ppo", model_of("gpt2"), data, eval_data=data, reward_function=vowels, max_new_tokens=4)
    preftune.compare(
        model="<s>",
        baseline=model_of("gpt2"),
        data=data,
        reward_function=vowels,
        max_new_tokens=4,
        by="tag",
        output="<s>/comparison.json",
    )
    return preftune.report(runs=[first.output_dir, second.output_dir])


def test_the_page_asks_for_nothing_and_markup_stays_text(browser, hostile_report):
    # Without its content policy too, which is only the second line of defence.
    unguarded, control = Path("unguarded.html"), Path("control.html")
    unguarded.write_text(re.sub("<meta http-equiv.*>", "", hostile_report.read_text()))
    control.write_text(unguarded.read_text() + MARKUP)
    for path in (hostile_report, unguarded):
        page, requests = visit(browser, path)
        assert (requests, page.title()) == ([], "2 runs · preftune")
        assert page.locator("script, img, u, s, .text b").count() == 0
        assert page.locator(".prompt").first.inner_text() == MARKUP
    page, requests = visit(browser, control)
    assert (len(requests), page.title()) == (1, "ran")


def test_it_fits_a_phone_in_light_and_dark(browser, hostile_report):
    backgrounds = set()
    for scheme in ("light", "dark"):
        page, _ = visit(browser, hostile_report, viewport={"width": 360, "height": 740}, color_scheme=scheme)
        page.evaluate("document.querySelectorAll('details').forEach(part => part.open = true)")
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        assert page.locator("section").first.get_attribute("id") == "verdict"
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2


@pytest.mark.parametrize("command", ["sft", "reward", "judge", "dpo", "orpo", "kto", "ppo", "grpo"])
def test_every_run_writes_its_report(train, model_of, command):
    online = {"reward_function": vowels, "max_new_tokens": 4} if command in ("ppo", "grpo") else {}
    reversed_too = [*PAIRS, PAIRS[0] | {"chosen": PAIRS[0]["rejected"], "rejected": PAIRS[0]["chosen"]}]
    run = train(
        command,
        model_of("t5" if command == "judge" else "gpt2"),
        eval_data=reversed_too,
        max_steps=2,
        **online,
    )
    page = (run.output_dir / "report.html").read_text()
    assert run.summary["verdict"] in html.unescape(re.sub("<.*?>", "", page))
    first = [] if command in ("reward", "judge") else ["Completions"]
    last = [] if online or command == "sft" else ["Mistakes"]
    assert re.findall("<h2>(.*)</h2>", page) == [
        *first,
        "Before and after",
        "Curves",
        "Data",
        *last,
        "Repeat it",
    ]
    assert f"preftune {command} --config {run.output_dir}/config.yaml" in page
    assert online or "also there with the opposite verdict" in page


def test_several_runs_are_overlaid_with_the_options_that_differ(cli, train, model_of):
    folders = [train("dpo", model_of("gpt2"), beta=beta, max_steps=3).output_dir for beta in (0.1, 0.25)]
    assert cli("report", *folders)[:2] == (0, "Report: report.html\n")
    page = Path("report.html").read_text()
    assert re.findall(
        'scope="row">(.*?)<', page.partition('id="differences"')[2].partition("</section>")[0]
    ) == ["beta"]
    assert page.partition("<figcaption>Loss")[2].partition("</figure>")[0].count("<polyline") == 2


def test_an_unfinished_run_has_a_report_too(cli, train, model_of):
    folder = train(
        "ppo", model_of("gpt2"), ROWS, reward_function=vowels, max_new_tokens=4, max_steps=3
    ).output_dir
    (folder / "summary.json").unlink()
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "lo')
    code, _, err = cli("report", folder)
    assert (code, "line 4 is damaged" in err) == (0, True)
    assert "this run has not finished" in (folder / "report.html").read_text()


def test_someone_elses_page_is_never_overwritten(cli, train, model_of):
    Path("report.html").write_text("mine")
    assert train("sft", model_of("gpt2"), output_dir=".").report == Path("preftune-report.html")
    assert "is not a report" in cli("report", ".")[2]
    assert Path("report.html").read_text() == "mine"


@pytest.mark.parametrize(
    ("name", "message"),
    [("nowhere", "does not exist"), (".", "no config.yaml"), ("a.json", "not a comparison")],
)
def test_what_is_no_run_is_refused(cli, name, message):
    Path("a.json").write_text("{}")
    code, _, err = cli("report", name)
    assert (code, message in err) == (2, True)


@given(
    st.lists(
        st.floats(-1e12, 1e12, width=64).filter(lambda x: x == 0 or abs(x) > 1e-30), min_size=1, max_size=5
    )
)
def test_an_axis_holds_its_values_with_a_few_ticks(values):
    axis = Axis.over(values)
    assert all(0 <= axis.place(value) <= 100 for value in values)
    assert 2 <= len(axis.ticks) <= 7


@given(st.lists(st.floats(0, 1).map(lambda x: round(x, 6)), min_size=1, max_size=3))
def test_an_axis_of_shares_ends_within_0_and_100(values):
    axis = Axis.over(values, share=True)
    assert 0 <= axis.low < axis.high <= 1
    assert all(0 <= axis.place(value) <= 100 for value in values)


def headline_of(path):
    (found,) = re.findall(r'<div class="verdict (.*?)">(.*?)</div>', path.read_text(), re.DOTALL)
    return found[0], " ".join(html.unescape(re.sub("<.*?>", "", found[1])).split())


def test_a_comparison_with_the_start_becomes_the_one_headline(train, model_of):
    run = train("dpo", model_of("gpt2"), POLITE, eval_data=HELD_OUT, learning_rate=1e-3)
    assert headline_of(run.report)[0] == "better"

    def indifferent(completions):
        return [0] * len(completions)

    result = preftune.compare(model=run.output_dir, reward_function=indifferent, max_new_tokens=4)
    outcome, text = headline_of(run.report)
    assert (outcome, result["verdict"] in text) == ("no-difference-shown", True)
    page = run.report.read_text()
    assert page.index("<h2>Completions") < page.index("held-out accuracy went") < page.index("<h2>Curves")

    train(
        "dpo",
        model_of("gpt2"),
        POLITE,
        eval_data=HELD_OUT,
        learning_rate=2e-3,
        output_dir=run.output_dir,
        overwrite_output_dir=True,
    )
    assert "held-out accuracy went" in headline_of(preftune.report(run.output_dir))[1]
