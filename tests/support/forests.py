"""Random sets of sequences that begin alike in every way, and their loss by both routes."""

import random

import numpy as np
import torch
from accelerate import Accelerator

from preftune.data.trees import Tokens, Tree
from preftune.distributed import Distributed
from preftune.methods.dpo import DPO
from preftune.models.devices import Compute
from preftune.models.fast.stack import FastStackScorer
from preftune.models.scoring.micro_batches import run_in_micro_batches
from preftune.models.scoring.scorer import score_trees
from preftune.training.engines.base import Engine
from tests.support import oracle


def random_forest(seed):
    """Pairs. Each sequence goes on from a part of an earlier one, or repeats it, or ends within it."""
    draw = random.Random(seed)
    sequences = [draw.choices(range(3, 9), k=draw.randint(2, 40))]

    def after(start, least):
        return start + draw.choices(range(3, 9), k=max(least, draw.choice([0, 0, 1, 4, 12])))

    trees = []
    for _ in range(draw.randint(1, 9)):
        earlier = draw.choice(sequences)
        kept = draw.choice([0, len(earlier), len(sequences[0]), draw.randint(0, len(earlier))])
        prompt = after(earlier[:kept], least=not kept)[:100]
        first = after(earlier[len(prompt) :][: draw.choice([0, 3])], least=1)
        completions = first, after(first[: draw.randint(0, len(first))], least=1)
        sequences += [prompt + completion for completion in completions]
        trees.append(Tree(np.int32(prompt), tuple(Tokens.of(own, scored=True) for own in completions)))
    return trees


def pair_loss(totals):
    return -oracle.log_sigmoid(0.1 * (totals[..., 0] - totals[..., 1])) - 0.01 * totals[..., 0]


def check_forest(model, seed, distributed, *, varlen=False):
    trees, budget = random_forest(seed), random.Random(-seed).choice([1, 20, 45, 80, 1000])
    alone = torch.stack(
        [
            oracle.log_prob_of_ids(model, path.ids.tolist(), len(tree.prefix))
            for tree in trees
            for path in tree.paths()
        ]
    ).view(-1, 2)
    expected = torch.autograd.grad(pair_loss(alone).sum(), list(model.parameters()))

    scorer = FastStackScorer(
        model, "policy", Compute(torch.device("cpu"), torch.float32, budget, distributed), "decoder"
    )
    scorer.varlen = varlen
    engine = Engine(scorer, DPO(model="m", data="d", learning_rate=0.0), Accelerator(cpu=True))

    def backward(micro_batch):
        def loss(scores):
            return (
                pair_loss(scores.totals.view(-1, 2)).sum()
                * distributed.world_size
                * bool(micro_batch.indices)
            )

        engine.backward(micro_batch.trees, loss, sync_gradients=micro_batch.is_last)

    engine.zero_grad()
    with scorer.patched():
        torch.testing.assert_close(score_trees(scorer, trees), alone, rtol=1e-5, atol=1e-5)
        run_in_micro_batches(trees, scorer, backward, training=True)
    actual, expected = (
        torch.cat([own.flatten() for own in gradients])
        for gradients in ([weight.grad.to_dense() for weight in model.parameters()], expected)
    )
    assert (actual - expected).norm() < 1e-4 * expected.norm(), f"seed {seed}"


def check_on_two_ranks(folder, seeds):
    for seed in seeds:  # DDP leaves its hooks on a model
        check_forest(oracle.load(folder)[0], seed, Distributed.from_env())
