"""Replies in, rewards out: from models, functions and judges. They get text, never the policy's tensors."""
