import shlex
import shutil
import subprocess

import pytest

from preftune.config.recipes import shipped_recipes

WORKFLOWS = ("reward-hh", "ppo-sentiment", "judge-summaries", "kto-chat", "orpo-detox")


def test_every_workflow_is_listed_in_both_sizes(cli):
    code, out, _ = cli("recipes")
    listed = [line.split()[3] for line in out.splitlines() if line.startswith("preftune ")]
    expected = [*WORKFLOWS, *(f"{name}-small" for name in WORKFLOWS)]
    expected += [f"grpo-{task}-small" for task in ("arithmetic", "calculator", "sentiment")]
    expected += ["reward-summaries-small", "rloo-sentiment-small"]
    assert (code, listed) == (0, sorted(expected))


def test_a_recipe_is_printed_as_it_is(cli):
    assert cli("recipes", "orpo-detox")[:2] == (
        0,
        shipped_recipes()["orpo-detox"].read_text(encoding="utf-8"),
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["recipes", "kto"], "there is no recipe kto"),
        (["recipes", "kto-chat", "orpo-detox"], "takes one argument"),
        (["completion"], "Give bash or zsh"),
        (["completion", "csh"], "no completion for csh"),
        (["recipe"], "Did you mean recipes?"),
    ],
)
def test_mistakes(cli, arguments, message):
    code, out, err = cli(*arguments)
    assert (code, out) == (2, "")
    assert message in err


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("preftune re", ["reward", "report", "recipes"]),
        ("preftune dpo --loss", ["--loss_function", "--loss_type", "--loss_weights"]),
        ("preftune ppo --loss", []),
        ("preftune dpo --loss_type si", ["sigmoid", "simpo", "sigmoid_norm"]),
        ("preftune kto --config kto", ["kto-chat", "kto-chat-small", "kto mine.yaml"]),
        ("preftune recipes grpo-s", ["grpo-sentiment-small"]),
        ("preftune dpo --data k", []),  # left to the shell's own completion of files
    ],
)
def test_completion_in_bash(cli, tmp_path, typed, offered):
    (tmp_path / "kto mine.yaml").touch()
    words = typed.split()
    ask = f"COMP_WORDS=({shlex.join(words)}); COMP_CWORD={len(words) - 1}; _preftune; "
    ask += 'printf "%s\\n" "${COMPREPLY[@]}"'
    script = f"{cli('completion', 'bash')[1]}\n{ask}"
    done = subprocess.run(["bash", "-c", script], capture_output=True, text=True, check=True)
    assert [line for line in done.stdout.splitlines() if line] == offered
