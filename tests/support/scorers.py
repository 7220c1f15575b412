"""Models whose preferences are known, made by setting the weights of tiny ones."""

import torch

from tests.support import oracle


def always_a(folder):
    """A judge that gives A the same lead, whatever it is asked."""
    model, tokenizer = oracle.load(folder)
    model.transformer.ln_f.weight.data.zero_()
    a, b = (model.lm_head.weight[tokenizer(label)["input_ids"][-1]].detach() for label in (" A", " B"))
    model.transformer.ln_f.bias.data = 3 * (a - b) / (a - b).square().sum()
    return model


def counting_tokens(folder):
    """A GPT-2 reward model that sees nothing but the position of the last token."""
    model, _ = oracle.load(folder, "SequenceClassification")
    body = model.transformer
    for name, weight in model.named_parameters():
        weight.data.fill_(1.0 if name == "transformer.ln_f.weight" else 0.0)
    body.wpe.weight.data[:, 0] = torch.arange(len(body.wpe.weight)) / 100
    body.wpe.weight.data[:, 1:3] = torch.tensor([1.0, -1.0])
    model.score.weight.data[0, 0] = 1
    return model


def characters(completions):
    return [len(text.strip()) for text in completions]
