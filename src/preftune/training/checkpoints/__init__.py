"""Checkpoints: what one holds, how it is kept safe, and how a run goes on from one."""
