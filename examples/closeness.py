"""A reward for rewrites that stay close to a person's: --reward_function examples/closeness.py:chrf"""

from sacrebleu.metrics import CHRF


def chrf(completions: list[str], neutral_sentence: list[str], **_: object) -> list[float]:
    """From 0 to 1."""
    pairs = zip(completions, neutral_sentence, strict=True)
    return [CHRF().sentence_score(text, [reference]).score / 100 for text, reference in pairs]
