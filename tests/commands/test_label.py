"""The page on which people vote: in a browser, and through its routes."""

import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect

import preftune
from preftune import PreftuneError
from preftune.config.labelling import LabelOptions
from preftune.data.labelling.tasks import read_tasks
from preftune.data.labelling.vote_file import VoteFile
from preftune.web.label_queue import LabelQueue
from preftune.web.markup import unescaped, visible
from tests.support import tiny

pytestmark = pytest.mark.xdist_group("browser")

VOTES = Path("votes.jsonl")
MARKUP = (
    "<script>document.title='ran'</script><img src=x onerror=alert(1)> ![a](/pixel) [b](javascript:alert(1))"
)


def unlabelled(size, **more):
    return [{"prompt": f"Question {n}?", "answers": [f" good {n}", f" poor {n}"]} | more for n in range(size)]


@contextmanager
def labelling(data, *flags):
    """The server's process and its link."""
    data = data if isinstance(data[0], str) else [tiny.write_rows(Path("rows.jsonl"), data)]
    command = [
        sys.executable,
        "-m",
        "preftune",
        "label",
        "--output",
        VOTES,
        "--port=0",
        "--data",
        *data,
        *flags,
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server, next(line for line in server.stderr if "open http" in line).split()[-1]
        finally:
            server.kill()


class Person:
    """With a browser of their own, and only a keyboard."""

    def __init__(self, browser, url, name):
        self.page, self.requests = browser.new_context().new_page(), []
        self.page.on("request", lambda request: self.requests.append(request.url))
        self.page.goto(url)
        self.page.keyboard.type(f"{name}\n")
        expect(self.page.locator("#actions")).to_be_visible()

    @property
    def key(self):
        return self.page.locator("#task").get_attribute("data-key")

    @property
    def shown(self):
        return [text.strip() for text in self.page.locator("article .turns").all_inner_texts()]

    def press(self, key):
        before = self.key
        self.page.keyboard.press(key)
        expect(self.page.locator("#task")).not_to_have_attribute("data-key", before)

    def prefer(self, word):
        self.press("a" if word in self.shown[0] else "b")


def test_a_person_labels_by_keyboard_reloads_undoes_and_edits_and_the_votes_train(browser, train, model_of):
    with labelling(unlabelled(12, models=["llama-secret", "qwen-secret"])) as (server, url):
        ana, sides = Person(browser, url, "Ana"), set()
        for key in "txs":
            ana.press(key)
        shown = ana.shown
        ana.prefer("poor")
        ana.press("u")
        ana.page.reload()
        expect(ana.page.locator("#progress")).to_have_text("2 of 12, 2 by you")
        assert (ana.shown, len(tiny.read_rows(VOTES))) == (shown, 3)
        assert "secret" not in ana.page.content()

        place = int("poor" in shown[1])
        for key in ("ef"[place], "Control+a", *"best", "Escape"):
            ana.page.keyboard.press(key)
        ana.press("ab"[place])
        ana.press("u")
        assert ana.shown[place] == "best"
        ana.prefer("best")
        while ana.key:
            sides.add(ana.shown[0].split()[0])
            ana.prefer("good")
        expect(ana.page.locator("#finished")).to_be_visible()
        server.terminate()
        assert "12 votes in votes.jsonl" in server.stdout.read()
    assert sides == {"good", "poor"}
    assert [vote["winner"] for vote in tiny.read_rows(VOTES)] == ["tie", "both_bad", None, "B", *"A" * 8]
    assert [row["chosen"][:5] for row in preftune.convert(data=VOTES)] == [" best", *[" good"] * 8]
    assert train("dpo", model_of("gpt2"), VOTES).summary["rows"]["dropped"] == {"tie": 2, "unrated": 1}


def test_two_people_share_the_work_and_see_their_agreement(browser):
    with labelling(unlabelled(10), "--overlap=0.25") as (_, url):
        ana, bo = Person(browser, url, "Ana"), Person(browser, url, "Bo")
        while ana.key or bo.key:
            for person in filter(lambda person: person.key, (ana, bo)):
                person.prefer("good")
        ana.page.reload()
        votes = tiny.read_rows(VOTES)
        assert len({vote["prompt"] for vote in votes}) == 10 < len(votes) < 18
        assert len({(vote["prompt"], vote["rater"]) for vote in votes}) == len(votes)
        expect(ana.page.locator("#agreement")).to_have_text(
            f"2 people agree 100% on {len(votes) - 10} shared"
        )


def test_killing_the_server_loses_no_confirmed_vote_and_the_page_says_what_was_not_saved(browser):
    with labelling(unlabelled(5)) as (server, url):
        ana = Person(browser, url, "Ana")
        for _ in range(3):
            ana.prefer("good")
        server.kill()
        server.wait()
        waiting = ana.key
        ana.page.keyboard.press("t")
        expect(ana.page.get_by_role("alert")).to_contain_text("may not be saved")
        assert ana.key == waiting
    with VOTES.open("a") as file:
        file.write('{"prompt": "cut sh')
    with labelling(unlabelled(5)) as (_, url):
        ana = Person(browser, url, "ana")
        assert ana.key == waiting
        ana.press("t")
    assert [(vote["winner"], vote["rater"]) for vote in tiny.read_rows(VOTES)] == [
        *[("A", "Ana")] * 3,
        ("tie", "Ana"),
    ]


def test_text_is_rendered_but_never_runs_and_single_completions_get_thumbs(browser):
    Path("rubric.txt").write_text(f"Be **kind** {{token}} {MARKUP}")
    text = f"{MARKUP}\n\n**bold**\n\n```python\nif x: '<b>'\n```"
    rows = [{"messages": tiny.turns(f"{MARKUP} {n}", f"{text}\n{n}")} for n in range(3)]
    with labelling(rows, "--rubric=rubric.txt") as (_, url):
        person = Person(browser, url, "<b>Ana</b>")
        page = person.page
        assert all(
            MARKUP in page.locator(part).inner_text() for part in ("#rubric", "#conversation", "article")
        )
        assert (page.locator("article strong").inner_text(), page.locator("pre .k").inner_text()) == (
            "bold",
            "if",
        )
        assert (page.locator("body :is(img, script, a, b)").count(), page.title()) == (0, "Label · preftune")
        person.press("y")
        person.press("n")
        for key in ("e", "Control+a", *"new", "Escape"):
            page.keyboard.press(key)
        person.press("y")
        assert {request.removeprefix(url) for request in person.requests} == {
            "/",
            "/page.js",
            "/page.css",
            "/next",
            "/vote",
        }
    rows = preftune.convert(data=VOTES, to="unpaired")
    labels = [(row["completion"][0]["content"] == "new", row["label"]) for row in rows]
    assert labels == [(False, True), (False, False), (True, True), (False, False)]


def test_votes_come_only_from_its_own_page_or_with_its_token(monkeypatch):
    with labelling(unlabelled(2)) as (_, url), httpx.Client(base_url=url, trust_env=False) as client:
        assert url.startswith("http://127.0.0.1:")
        assert client.get("/", headers={"Host": "elsewhere.example"}).status_code == 401
        token = re.search(r'name="token" content="(.*)"', client.get("/").text)[1]
        headers = {"Authorization": f"Bearer {token}"}
        key = client.post("/next", json={"rater": "Ana"}, headers=headers).json()["task"]["key"]
        vote = {"rater": "Ana", "task": key, "choice": "A"}
        attempts = [
            (vote, {}),
            (vote | {"choice": "good"}, headers),
            (vote | {"rater": " "}, headers),
            (vote | {"edits": ["x"]}, headers),
            (vote, headers),
            (vote | {"choice": "B"}, headers),
        ]
        codes = [client.post("/vote", json=body, headers=own).status_code for body, own in attempts]
        assert (codes, len(tiny.read_rows(VOTES))) == ([401, 422, 422, 422, 200, 409], 1)
        with pytest.raises(PreftuneError, match="in use"):
            preftune.label(data="rows.jsonl", output=VOTES, port=0)
    monkeypatch.setenv("PREFTUNE_API_KEY", "chosen-key")
    with labelling(unlabelled(2)) as (_, url):
        assert "chosen-key" not in url
        links = (url.partition("?")[0], url.replace("$PREFTUNE_API_KEY", "chosen-key"))
        assert [httpx.get(link, trust_env=False).status_code for link in links] == [401, 200]


def test_a_file_that_is_not_its_own_is_left_alone():
    before = Path(tiny.write_rows(VOTES, tiny.PAIRS)).read_bytes()
    with pytest.raises(PreftuneError, match="Line 1: this is not a vote"):
        preftune.label(data=unlabelled(2), output=VOTES, port=0)
    assert VOTES.read_bytes() == before


def tasks_in(data, **options):
    return read_tasks(LabelOptions(data=data, output=VOTES, **options))


def vote_on(queue, size, rater="Ana", choice=lambda task: "A"):
    for _ in range(size):
        entry = queue.current(rater).entry
        winner = choice(entry.task)
        swapped = {"A": "B", "B": "A"}.get(winner, winner) if queue.is_swapped(rater, entry.key) else winner
        queue.vote(rater, entry.key, swapped, ())


def queue_of(data, **options):
    return LabelQueue(tasks_in(data)[0], VoteFile(VOTES), LabelOptions(data=data, output=VOTES, **options))


def test_the_least_certain_come_first_and_a_random_share_is_held_out(train, model_of):
    vote_on(queue_of([row | {"certainty": n / 500} for n, row in enumerate(unlabelled(500))]), 50)
    numbers = {"train": [], "validation": []}
    for vote in tiny.read_rows(VOTES):
        numbers[vote["split"]].append(int(vote["answers"][0].split()[1]))
    assert numbers["train"] == sorted(numbers["train"])
    assert (max(numbers["train"]) < 60, max(numbers["validation"]) > 300) == (True, True)
    assert 8 <= len(numbers["validation"]) <= 12
    assert train("dpo", model_of("gpt2"), VOTES, max_steps=1).summary["eval_rows"]["used"] == len(
        numbers["validation"]
    )


def test_a_reward_model_puts_its_closest_pairs_first(train, model_of, monkeypatch):
    model = train("reward", model_of("gpt2"), max_steps=1).output_dir
    monkeypatch.setattr("preftune.web.label_server.make_app", lambda queue, *_, **__: queue)
    monkeypatch.setattr("preftune.commands.labelling.serve", lambda queue, *_: vote_on(queue, 6))
    preftune.label(data=unlabelled(6), output=VOTES, reward_model=model, eval_fraction=0, port=0)
    scores = [preftune.load(model).score(vote["prompt"], vote["answers"]) for vote in tiny.read_rows(VOTES)]
    gaps = [abs(first - second) for first, second in scores]
    assert gaps == sorted(gaps)


def test_completions_are_grouped_by_prompt_and_every_row_is_accounted_for():
    texts = {"a": ["1", "2", "3"], "b": ["same", "same "], "c": ["alone"], "d": [None]}
    rows = [
        {"prompt": p, "answers": ["x", "y"], "completion": t, "finished": True}
        for p in texts
        for t in texts[p]
    ]
    (task,), row_log = tasks_in(rows)
    assert [pair.completions for pair in task.in_pairs()] == [["1", "2"], ["2", "3"]]
    assert (row_log.used, row_log.as_dict()["dropped"]) == (1, {"empty": 1, "identical": 1, "single": 1})
    assert len(tasks_in(rows, to="unpaired")[0]) == 5
    with pytest.raises(PreftuneError, match="preftune generate"):
        tasks_in([{"prompt": "a"}])


@pytest.fixture
def two_models():
    """What `generate` wrote for each. The new one is the better on three prompts in four."""
    for name in ("new", "old"):
        rows = [
            {
                "prompt": f"Question {n}?",
                "completion": f" {name} {n} " + "*" * ((n % 4 > 0) == (name == "new")),
            }
            for n in range(200)
        ]
        tiny.write_rows(Path(f"{name}.jsonl"), rows)
    return ["new.jsonl", "old.jsonl"]


def by_stars(task):
    return "AB"["*" in task.completions[1]]


def test_votes_on_two_models_give_compare_a_verdict_by_people(two_models, cli):
    vote_on(queue := queue_of(two_models, overlap=1), 200, choice=by_stars)
    vote_on(queue, 20, "Bo", by_stars)
    metrics = preftune.compare(votes=VOTES, output="people.json")
    assert (metrics["model"], metrics["win_rate"], metrics["rater_agreement"]) == ("new.jsonl", 0.75, 1)
    assert metrics["verdict"].startswith(
        "Better than the baseline: by people's votes, the model wins 75.0% on 200"
    )
    assert "Worse than the baseline" in cli("compare", "--votes", VOTES, "--model", "old.jsonl")[1]
    assert "by Ana and Bo" in preftune.report("people.json").read_text()


def test_people_correct_a_biased_judge(two_models, judge_server):
    judge_server.quality = lambda text: (
        2 * ("old" in text and int(text.split()[1]) % 4 == 1) + text.count("*")
    )
    preftune.label(data=two_models, judge="openai:mock", output="judged.jsonl")
    vote_on(queue_of(two_models), 100, choice=by_stars)
    metrics = preftune.compare(votes=[VOTES, "judged.jsonl"])
    (low, high), (lower, higher) = metrics["corrected_interval"], metrics["people_interval"]
    assert (metrics["win_rate"], metrics["people_n"], metrics["outcome"]) == (0.5, 100, "better")
    assert 0.5 < low < 0.75 < high < low + higher - lower


def test_a_comparison_can_be_labelled_and_then_corrected(model_of, monkeypatch):
    def length(completions, **_):
        return [len(text) for text in completions]

    prompts = [f"Question {n}?" for n in range(30)]
    options = {"model": model_of("gpt2"), "baseline": model_of("llama"), "data": prompts, "max_new_tokens": 6}
    preftune.compare(**options, reward_function=length, output="compared.json")
    monkeypatch.setattr("preftune.web.label_server.make_app", lambda queue, *_, **__: queue)
    monkeypatch.setattr("preftune.commands.labelling.serve", lambda queue, *_: vote_on(queue, 12))
    preftune.label(data="compared.json", output=VOTES, port=0)
    kept = preftune.compare(votes=[VOTES, "compared.json"])
    again = preftune.compare(**options, reward_function=length, votes=VOTES)
    assert (kept["people_n"], kept["people_win_rate"]) == (12, 1)
    assert kept["corrected_interval"] == again["corrected_interval"]


def test_with_unequal_samples_the_first_file_is_the_model_and_a_judge_gets_no_chosen_rivals(judge_server):
    for name, texts in (("new", ["a**", "b**", "c"]), ("old", ["d*", "e*"])):
        rows = [
            {"prompt": f"{n}?", "completion": text, "model": "same", "split": "test"}
            for n in range(9)
            for text in texts
        ]
        tiny.write_rows(Path(f"{name}.jsonl"), rows)
    preftune.label(data=["new.jsonl", "old.jsonl"], judge="openai:mock", output=VOTES)
    votes = tiny.read_rows(VOTES)
    assert {(*vote["models"], vote["split"]) for vote in votes} == {
        ("new.jsonl same", "old.jsonl same", "test")
    }
    assert preftune.compare(votes=VOTES)["win_rate"] == pytest.approx(2 / 3)


def test_held_out_votes_stay_out_of_training_when_a_plain_file_is_continued():
    vote_on(queue_of(unlabelled(100)), 5)
    vote_on(queue_of(unlabelled(100), eval_fraction=0.5), 20)
    assert 5 < len(preftune.convert(data=VOTES, split="validation")) < 15


@pytest.mark.parametrize("original", ["\x1b[1mbolt\x1b[0m", "a bolt, \\x1b and \x07"])
def test_an_edit_keeps_the_control_characters_that_the_page_shows_as_escapes(original):
    assert unescaped(visible(original).replace("bolt", "bold"), original) == original.replace("bolt", "bold")
