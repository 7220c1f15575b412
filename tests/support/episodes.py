"""A tool and an environment, where other processes and resumed runs can import them."""


def add(a: int, b: int) -> int:
    """Add.

    Args:
        a: One.
        b: Two.
    """
    return a + b


class Guessing:
    """It wants a text of two characters or more."""

    def reset(self, seed):
        return f"Game {seed % 100}."

    def step(self, text):
        return (None, 1, True) if len(text) > 1 else ("Longer.", -0.1, False)
