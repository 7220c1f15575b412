"""The oracle for online methods: one unpadded completion at a time, in loops over plain numbers."""

import math
from statistics import fmean, pstdev, stdev

import torch

from tests.support import tiny

PROMPTS = [row["prompt"] for row in tiny.PAIRS]
ROWS = [{"prompt": prompt} for prompt in PROMPTS]


def vowels(completions, **_):
    return [sum(map(text.count, "aeiou")) for text in completions]


def lead_of(model, tokenizer):
    """What an encoder-decoder's decoder reads before a completion."""
    opening = tokenizer(text_target="")["input_ids"][:-1]
    return [model.config.decoder_start_token_id, *opening]


def completion_terms(model, tokenizer, prompt, ids, temperature=1.0):
    """Each token's log-probability, and the state that the output layer read to predict it."""
    source, states = tokenizer(prompt)["input_ids"], []
    before = lead_of(model, tokenizer) if model.config.is_encoder_decoder else source
    inputs = {"input_ids": torch.tensor([before + ids[:-1]], device=model.device)}
    if model.config.is_encoder_decoder:
        inputs = {
            "input_ids": inputs["input_ids"].new_tensor([source]),
            "decoder_input_ids": inputs["input_ids"],
        }
    with model.get_output_embeddings().register_forward_pre_hook(lambda _, given: states.extend(given)):
        logits = model(**inputs, use_cache=False).logits[0, len(before) - 1 :]
    log_probs = (logits.double() / temperature).log_softmax(-1)[range(len(ids)), ids]
    return log_probs, states[0][0, len(before) - 1 :]


def clipped(new, old, advantage, low=0.2, high=0.2):
    ratio = torch.exp(new - old)
    return -min(ratio * advantage, ratio.clamp(1 - low, 1 + high) * advantage)


def ppo_loss(new, old, reference, rewards, kl_coef=0.1, gamma=1.0, lam=0.95, clip=0.2, vf_coef=0.1):
    """`new` and `old` have the log-probabilities and values of each completion, `reference` the former."""
    tokens = []
    for (log_probs, values), (old_log_probs, old_values), start, reward in zip(
        new, old, reference, rewards, strict=True
    ):
        gains = [-kl_coef * float(p - q) for p, q in zip(old_log_probs, start, strict=True)]
        gains[-1] += reward
        expected = [*old_values.tolist(), 0.0]
        surprises = [gain + gamma * expected[t + 1] - expected[t] for t, gain in enumerate(gains)]
        for t in range(len(gains)):
            advantage = sum((gamma * lam) ** k * surprise for k, surprise in enumerate(surprises[t:]))
            tokens.append((log_probs[t], old_log_probs[t], values[t], expected[t], advantage))
    mean, deviation = (statistic([token[-1] for token in tokens]) for statistic in (fmean, pstdev))
    total = 0
    for log_prob, old_log_prob, value, old_value, advantage in tokens:
        target, near = advantage + old_value, old_value + (value - old_value).clamp(-clip, clip)
        total += clipped(log_prob, old_log_prob, (advantage - mean) / deviation, clip, clip)
        total += vf_coef * max((value - target) ** 2, (near - target) ** 2) / 2
    return total / len(tokens)


def grpo_loss(new, old, reference, rewards, size, trained, beta=0.04, epsilon_high=0.2, **variant):
    """Groups are runs of `size` completions. Only those marked in `trained` count in the loss."""
    rloo, scale = variant.get("rloo"), variant.get("scale_rewards", "group")
    if rloo:
        rewards = [r - beta * float((p - q).sum()) for r, p, q in zip(rewards, old, reference, strict=True)]
    kind, weights, rows = variant.get("loss_type", "dapo"), variant.get("weights"), []
    for index in filter(trained.__getitem__, range(len(rewards))):
        group = rewards[index - index % size :][:size]
        advantage = rewards[index] - fmean(group)
        if rloo:
            advantage = rewards[index] - (math.fsum(group) - rewards[index]) / (size - 1)
        elif scale != "none":
            advantage /= stdev(group if scale == "group" else rewards) + 1e-4
        rows.append(terms := [])
        for place, (p, before, q) in enumerate(zip(new[index], old[index], reference[index], strict=True)):
            gap = p - before
            if variant.get("importance_sampling_level") == "sequence":
                gap = (new[index].sum() - old[index].sum()) / len(new[index])
            if kind == "cispo":
                policy = -min(math.exp(gap.item()), epsilon_high) * advantage * p
            else:
                policy = clipped(gap, 0, advantage, high=epsilon_high)
            kl = 0 if rloo else torch.exp(q - p) - (q - p) - 1
            terms.append(policy * (weights[index][place] if weights else 1) + beta * kl)
    if kind == "grpo":
        return sum(sum(terms) / len(terms) for terms in rows) / len(rows)
    tokens = len(rows) * variant["max_new_tokens"] if kind == "dr_grpo" else sum(map(len, rows))
    return sum(map(sum, rows)) / tokens
