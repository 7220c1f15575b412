"""The numbers by another route: plain transformers, one unpadded sequence at a time, no preftune code."""

import json
from contextlib import contextmanager
from pathlib import Path

import peft
import torch
import transformers
from torch.optim.optimizer import register_optimizer_step_pre_hook

QUESTION = "POST: {prompt}\n\nRESPONSE A: {a}\n\nRESPONSE B: {b}\n\nWhich response is better? RESPONSE"


def load(folder, kind="CausalLM"):
    """As a user would, with nothing of preftune's."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    if Path(folder, "adapter_config.json").exists():
        if kind == "SequenceClassification":
            options["num_labels"] = 1
        model = getattr(peft, f"AutoPeftModelFor{kind}").from_pretrained(folder, **options)
        model.config.pad_token_id = tokenizer.pad_token_id
        return model.eval(), tokenizer
    return getattr(transformers, f"AutoModelFor{kind}").from_pretrained(folder, **options).eval(), tokenizer


def log_prob_of_ids(model, ids, start):
    logits = model(input_ids=torch.tensor([ids], device=model.device)).logits[0].float()
    return logits.log_softmax(-1)[range(start - 1, len(ids) - 1), ids[start:]].sum()


def log_prob(model, tokenizer, prompt, completion):
    """The completion's summed log-probability and its number of tokens, the end token among them."""
    if model.config.is_encoder_decoder:
        inputs = tokenizer(prompt, text_target=completion, return_tensors="pt").to(model.device)
        length = inputs["labels"].numel()
        return -model(input_ids=inputs["input_ids"], labels=inputs["labels"]).loss * length, length
    start = len(tokenizer(prompt)["input_ids"])
    ids = [*tokenizer(prompt + completion)["input_ids"], tokenizer.eos_token_id]
    return log_prob_of_ids(model, ids, start), len(ids) - start


def chat_log_prob(model, tokenizer, messages):
    """Of the last turn under a ChatML template, up to and including <|im_end|>."""
    start = len(tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)["input_ids"])
    text = tokenizer.apply_chat_template(messages, tokenize=False).removesuffix("\n")
    return log_prob_of_ids(model, tokenizer(text, add_special_tokens=False)["input_ids"], start)


def reward(model, tokenizer, text):
    return model(input_ids=tokenizer(text, return_tensors="pt")["input_ids"].to(model.device)).logits[0, 0]


def log_sigmoid(x):
    return torch.log(1 / (1 + torch.exp(-x.double())))


def sft_loss(model, tokenizer, rows):
    scored = [log_prob(model, tokenizer, row["prompt"], row["chosen"]) for row in rows]
    return -sum(total for total, _ in scored) / sum(length for _, length in scored)


def reward_loss(model, tokenizer, rows, centring=0.0):
    total = 0
    for row in rows:
        good, bad = (reward(model, tokenizer, row["prompt"] + row[side]) for side in ("chosen", "rejected"))
        total += -log_sigmoid(good - bad - row.get("margin", 0)) + centring * (good + bad) ** 2
    return total / len(rows)


def pair_log_probs(model, tokenizer, rows):
    return [
        [log_prob(model, tokenizer, row["prompt"], row[side]) for side in ("chosen", "rejected")]
        for row in rows
    ]


def dpo_loss(policy, reference, loss_type="sigmoid", loss_weights=None, **settings):
    """From two results of `pair_log_probs`."""
    names = [loss_type] if isinstance(loss_type, str) else loss_type
    weighted = zip(loss_weights or [1] * len(names), names, strict=True)
    return sum(weight * one_dpo_loss(policy, reference, name, **settings) for weight, name in weighted)


def one_dpo_loss(
    policy, reference, loss_type, beta=0.1, label_smoothing=0.0, simpo_gamma=0.5, sft_weight=0.0
):
    total, wrong = 0, label_smoothing
    for ((good, n_good), (bad, n_bad)), ((ref_good, _), (ref_bad, _)) in zip(policy, reference, strict=True):
        r_good, r_bad = beta * (good - ref_good), beta * (bad - ref_bad)
        h = r_good - r_bad
        if loss_type == "simpo":
            h = beta * good / n_good - beta * bad / n_bad - simpo_gamma
        elif loss_type == "sigmoid_norm":
            h = r_good / n_good - r_bad / n_bad
        if loss_type == "ipo":
            total += ((good - ref_good) / n_good - (bad - ref_bad) / n_bad - 1 / (2 * beta)) ** 2
        elif loss_type == "hinge":
            total += (1 - h).clamp(min=0)
        elif loss_type == "robust":
            total += ((1 - wrong) * -log_sigmoid(h) - wrong * -log_sigmoid(-h)) / (1 - 2 * wrong)
        elif loss_type == "apo_zero":
            total += 1 - log_sigmoid(r_good).exp() + log_sigmoid(r_bad).exp()
        elif loss_type == "apo_down":
            total += 1 + log_sigmoid(r_good).exp() - log_sigmoid(h).exp()
        elif loss_type == "sft":
            total += -good / n_good
        else:
            total += -(1 - wrong) * log_sigmoid(h) - wrong * log_sigmoid(-h)
        total += sft_weight * -good / n_good
    return total / len(policy)


def orpo_loss(policy, beta=0.1):
    total = 0
    for (good, n_good), (bad, n_bad) in policy:
        p, q = torch.exp(good.double() / n_good), torch.exp(bad.double() / n_bad)
        total += -torch.log(p) - beta * log_sigmoid(torch.log(p / (1 - p)) - torch.log(q / (1 - q)))
    return total / len(policy)


def kto_log_probs(model, tokenizer, rows):
    """For two prompts, so that there is no doubt whose completions are the mismatched ones."""
    prompts = {row["prompt"] for row in rows}
    own = [log_prob(model, tokenizer, row["prompt"], row["completion"])[0] for row in rows]
    swapped = [log_prob(model, tokenizer, *(prompts - {row["prompt"]}), row["completion"])[0] for row in rows]
    return torch.stack(own).double(), torch.stack(swapped).double()


def kto_loss(policy, reference, rows, beta=0.1, desirable_weight=1, undesirable_weight=1):
    """From two results of `kto_log_probs`."""
    z = max(0, (policy[1] - reference[1]).mean().item())
    total = 0
    for row, ratio in zip(rows, policy[0] - reference[0], strict=True):
        if row["label"]:
            total += desirable_weight * (1 - torch.sigmoid(beta * (ratio - z)))
        else:
            total += undesirable_weight * (1 - torch.sigmoid(beta * (z - ratio)))
    return total / len(rows)


def verdict(model, tokenizer, prompt, a, b, template=QUESTION, labels=("A", "B")):
    """The log-probabilities of the two labels, given that the completion is one of them."""
    question = template.format(prompt=prompt, a=a, b=b)
    if model.config.is_encoder_decoder:
        targets = [tokenizer(text_target=label)["input_ids"][:-1] for label in labels]
        ids = tokenizer(question, return_tensors="pt")["input_ids"].to(model.device)
        logits = model(input_ids=ids, labels=ids.new_tensor(targets[:1])).logits[0, -1]
    else:
        targets = [tokenizer(f"{question} {label}")["input_ids"] for label in labels]
        logits = model(input_ids=torch.tensor([targets[0][:-1]], device=model.device)).logits[0, -1]
    return logits[[target[-1] for target in targets]].log_softmax(0)


def both_verdicts(model, tokenizer, row, **question):
    """The log-probability of the chosen completion's label, with that completion first and with it second."""
    first = verdict(model, tokenizer, row["prompt"], row["chosen"], row["rejected"], **question)
    second = verdict(model, tokenizer, row["prompt"], row["rejected"], row["chosen"], **question)
    return torch.stack([first[0], second[1]])


@contextmanager
def watched_updates():
    """For each optimizer step, every trained parameter's value and gradient just before it."""
    updates = []

    def watch(optimizer, *_):
        parameters = [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        updates.append({p: (p.detach().clone(), p.grad.to_dense().clone()) for p in parameters})

    with register_optimizer_step_pre_hook(watch):
        yield updates


@torch.no_grad()
def rewind(update):
    for parameter, (value, _) in update.items():
        parameter.copy_(value)


def gradient_error(model, loss, update):
    """The distance between the update's gradient and that of `loss`, as a share of its norm; and the norm."""
    parameters = [p for p in model.parameters() if p.requires_grad]
    expected = torch.autograd.grad(loss, parameters, allow_unused=True, materialize_grads=True)
    actual = [update[p][1] if p in update else torch.zeros_like(p) for p in parameters]
    expected, actual = (torch.cat([g.flatten() for g in gradients]) for gradients in (expected, actual))
    return float((actual - expected).norm() / expected.norm()), float(expected.norm())


def metrics(run):
    return [json.loads(line) for line in (run.output_dir / "metrics.jsonl").read_text().splitlines()]
