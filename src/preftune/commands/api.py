"""The public functions and trainers. After a change here, run: python -m preftune.cli.reference"""

from preftune.commands.calls import python_call
from preftune.commands.step_api import StepAPI
from preftune.methods.grpo import GRPO
from preftune.methods.ppo import PPO

_RUN = "a `Run`, with the folder, the summary and the trained model"
_ROWS = "the rows, as a list of dicts"
_METRICS = "the dict that the command prints as JSON"
_PATH = "the path of the page"

check = python_call("check", _METRICS, 'data="pairs.jsonl"')
convert = python_call("convert", _ROWS, 'data="feedback.xlsx", to="pairs"')
label = python_call("label", _METRICS, 'data="completions.jsonl", output="votes.jsonl", judge="runs/judge"')
sft = python_call("sft", _RUN, 'model="distilbert/distilgpt2", data="pairs.jsonl"')
reward = python_call("reward", _RUN, 'model="distilbert/distilbert-base-uncased", data="pairs.jsonl"')
judge = python_call("judge", _RUN, 'model="google/flan-t5-small", data="pairs.jsonl"')
dpo = python_call("dpo", _RUN, 'model="distilbert/distilgpt2", data="pairs.jsonl", beta=0.2, use_peft=True')
orpo = python_call("orpo", _RUN, 'model="distilbert/distilgpt2", data="pairs.jsonl"')
kto = python_call("kto", _RUN, 'model="distilbert/distilgpt2", data="thumbs.jsonl"')
ppo = python_call(
    "ppo", _RUN, 'model="distilbert/distilgpt2", data="prompts.jsonl", reward_model="runs/reward"'
)
grpo = python_call(
    "grpo", _RUN, 'model="distilbert/distilgpt2", data="prompts.jsonl", reward_model="runs/reward"'
)
online_dpo = python_call(
    "online_dpo", _RUN, 'model="distilbert/distilgpt2", data="prompts.jsonl", reward_model="runs/reward"'
)
train = python_call(
    "train", _RUN, 'method="methods.py:Hinge", model="distilbert/distilgpt2", data="pairs.jsonl"'
)
sweep = python_call(
    "sweep", _METRICS, '"dpo", model="distilbert/distilgpt2", data="pairs.jsonl", over={"beta": [0.1, 0.3]}'
)
generate = python_call("generate", _ROWS, 'model="runs/dpo", data=["The kettle is", "Name a colour:"]')
score = python_call("score", _ROWS, 'model="runs/reward", data="pairs.jsonl"')
eval = python_call("eval", _METRICS, 'model="runs/dpo", data="test.jsonl"')
pairs = python_call("pairs", _ROWS, 'model="runs/dpo", data="prompts.jsonl", reward_model="runs/reward"')
compare = python_call("compare", _METRICS, 'model="runs/dpo", judge="runs/judge"')
report = python_call("report", _PATH, 'runs=["runs/sft", "runs/dpo"]')
chat = python_call("chat", "the dict of each policy's turns", '"runs/dpo", prompt="Name a colour."')
serve = python_call("serve", "nothing, once it is stopped", '"runs/reward", port=8000')
export = python_call("export", _METRICS, 'model="runs/dpo", output_dir="merged"')
demo = python_call("demo", _RUN, 'output_dir="runs/demo"')


class PPOTrainer(StepAPI):
    """`preftune.ppo` in a loop of your own: generate, score the completions as you like, step, save.

    Example:
        with preftune.PPOTrainer("distilbert/distilgpt2", max_new_tokens=16) as trainer:
            for prompts in batches:
                completions = trainer.generate(prompts)
                trainer.step(prompts, completions, [my_score(text) for text in completions])
            run = trainer.save()
    """

    method = PPO


class GRPOTrainer(StepAPI):
    """`preftune.grpo` in a loop of your own. The completions of one prompt are a group.

    Example:
        with preftune.GRPOTrainer("distilbert/distilgpt2", num_generations=4) as trainer:
            for prompts in batches:
                completions = trainer.generate(prompts)
                trainer.step(prompts, completions, [my_score(text) for text in completions])
            run = trainer.save()
    """

    method = GRPO
