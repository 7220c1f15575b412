"""Completions that are to be labelled, and the votes on them."""
