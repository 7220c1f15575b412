"""The real server, on the loopback address."""

import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import httpx
import pytest
import uvicorn

import preftune
from preftune import PreftuneError
from preftune.cli.main import main
from preftune.config.serving import ServeOptions
from preftune.web.reward_server import make_app
from tests.support import processes, tiny

TEXTS = [" hot.", " a very old and rather cold thing.", " then more"]
ASKED = {"prompt": "The kettle is", "completions": TEXTS}


@contextmanager
def serving(scorer, key="", **options):
    app = make_app(scorer, ServeOptions(model="loaded", **options), key)
    server = uvicorn.Server(uvicorn.Config(app, log_level="error"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url, thread = (
            f"http://127.0.0.1:{listener.getsockname()[1]}",
            threading.Thread(target=server.run, args=[[listener]]),
        )
        thread.start()
        try:
            with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture
def scorer(model_of):
    return preftune.load(model_of("llama", outputs=1))


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_waiting_requests_are_batched_and_a_bad_or_abandoned_one_harms_no_other(scorer, monkeypatch):
    expected = [scorer.score(f"Item {n}:", TEXTS) for n in range(5)]
    batches, go_on, together = [], threading.Event(), scorer.score_together

    def held_up(requests):
        batches.append(len(requests))
        go_on.wait()
        return together(requests)

    monkeypatch.setattr(scorer, "score_together", held_up)
    with serving(scorer, max_queue=6) as client, ThreadPoolExecutor(8) as pool:

        def post(prompt, waiting):
            reply = pool.submit(client.post, "/score", json=ASKED | {"prompt": prompt})
            until(lambda: batches and client.get("/health").json()["waiting"] == waiting)
            return reply

        try:
            replies = [post(f"Item {n}:", n) for n in range(5)]
            bad = post([{"role": "nobody", "content": "Hi"}], 5)
            with socket.create_connection((client.base_url.host, client.base_url.port)) as abandoned:
                body = json.dumps(ASKED).encode()
                abandoned.sendall(
                    b"POST /score HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
                )
                until(lambda: client.get("/health").json()["waiting"] == 6)
            assert client.post("/score", json=ASKED).status_code == 429
        finally:
            go_on.set()
        for reply, scores in zip(replies, expected, strict=True):
            assert reply.result().json() == {"scores": pytest.approx(scores, abs=1e-5), "truncated": False}
        assert (bad.result().status_code, "nobody" in bad.result().text) == (422, True)
    assert (sum(batches), max(batches) > 1) == (5, True)


def test_mistakes_get_a_clear_status_and_it_goes_on_serving(scorer):
    with serving(scorer, "secret", max_request_bytes=2000, max_completions=3) as client:
        for header in ({}, {"Authorization": "Bearer wrong"}):
            assert client.post("/score", json=ASKED, headers=header).status_code == 401
        client.headers["Authorization"] = "Bearer secret"
        for content, status, words in (
            (b"{", 422, "Invalid JSON"),
            (b"\xff", 422, "Invalid JSON"),
            (b"[" * 1500, 422, "Invalid JSON"),
            (json.dumps({"prompt": "Hi"}), 422, "completions: Field required"),
            (json.dumps(ASKED | {"completions": "one"}), 422, "completions: "),
            (json.dumps({"prompt": tiny.turns("Hi"), "completions": [[]]}), 422, "has no message"),
            (json.dumps({"prompt": {"x" * 300: "Hi"}, "completions": ["a"]}), 422, "name is over"),
            (json.dumps(ASKED | {"temperature": 1}), 422, "temperature: "),
            (json.dumps(ASKED | {"completions": TEXTS * 2}), 413, "at most 3"),
            (iter([b" " * 1500] * 2), 413, "over 2,000 bytes"),
        ):
            reply = client.post("/score", content=content)
            assert (reply.status_code, words in reply.json()["detail"]) == (status, True), reply.text
        assert client.post("/score", json=ASKED | {"prompt": "The kettle " * 150}).json()["truncated"]
        ranked = client.post("/v1/rerank", json={"query": "Hi", "documents": TEXTS, "top_n": 2}).json()[
            "results"
        ]
    best = sorted(zip(scorer.score("Hi", TEXTS), TEXTS, strict=True), reverse=True)[:2]
    assert [(own["relevance_score"], own["document"]["text"]) for own in ranked] == best


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_its_url_is_a_reward_like_the_folder(train, model_of, monkeypatch, tmp_path, family):
    folder = train("reward", model_of(family), max_steps=1).output_dir
    policy = tiny.save_model(tmp_path / "chat", "llama", tiny.chat_tokenizer())
    asked = {
        "model": policy,
        "data": tiny.POLITE[:4],
        "num_samples": 3,
        "keep_all": True,
        "max_new_tokens": 4,
        "prompt_template": "Be brief: {prompt}",
    }
    with serving(preftune.load(folder), "secret", max_completions=2) as client:
        url = str(client.base_url)
        with pytest.raises(PreftuneError, match="status 401"):
            preftune.generate(**asked, reward_model=url)
        monkeypatch.setenv("PREFTUNE_API_KEY", "secret")
        remote, local = (
            [row["reward"] for row in preftune.generate(**asked, reward_model=own)] for own in (url, folder)
        )
        run = train("grpo", policy, tiny.POLITE[:2], reward_model=url, max_new_tokens=2, max_steps=1)
    assert remote == pytest.approx(local, abs=1e-5)
    assert "secret" not in (run.output_dir / "config.yaml").read_text()
    compared = preftune.compare(
        model=run.output_dir, data=tiny.POLITE[:2], reward_model=folder, max_new_tokens=2
    )
    assert len(compared["trained_against"]) == 1
    with pytest.raises(PreftuneError, match="no preftune server answers"):
        preftune.generate(**asked, reward_model=url)


def test_a_served_judge_rewards_and_evaluates_as_the_local_one(train, model_of):
    folder = train("judge", model_of("t5"), max_steps=1).output_dir
    settings = {
        "eval_data": tiny.HELD_OUT[:2],
        "max_new_tokens": 2,
        "max_steps": 1,
        "num_generations": 3,
        "learning_rate": 0.1,
    }
    with serving(preftune.load(folder)) as client:
        remote, local = (
            train("grpo", model_of("llama"), tiny.POLITE[:2], **settings, **reward).summary["eval"]["after"][
                "reward"
            ]
            for reward in ({"reward_model": str(client.base_url)}, {"judge": folder})
        )
    assert remote == pytest.approx(local, abs=1e-4)


def serve(arguments):
    raise SystemExit(main(arguments))


@pytest.mark.xdist_group("processes")
def test_the_command_serves_until_it_is_told_to_stop(cli, model_of):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        assert "cannot listen on 127.0.0.1" in cli("serve", model_of("bert", outputs=1), "--port", port)[2]
    assert "is a policy" in cli("serve", model_of("llama"), "--port", 0)[2]
    server = processes.start(serve, ["serve", "--model", model_of("bert", outputs=1), "--port", port])

    def answers():
        with suppress(httpx.TransportError):
            return httpx.post(f"http://127.0.0.1:{port}/score", json=ASKED, trust_env=False).is_success

    try:
        until(answers)
    finally:
        server.terminate()
        server.join()
    assert server.exitcode == 0
