"""A judge behind an OpenAI-compatible API. Only `reward.py` imports torch."""
