"""A mass peak on an exponential background, in an unbinned fit. The events are simulated."""

import numpy as np

import bayesnuis as bn
from bayesnuis.methods import Bayes, Minos
from bayesnuis.models import Gaussian, shapes, unbinned

rng = np.random.default_rng(125)
masses = np.concatenate([100 + rng.exponential(25, 2000), rng.normal(125, 1.8, 70)])

model = unbinned(
    masses[masses < 160],
    range=(100, 160),
    signal=shapes.gaussian(125, Gaussian(1.8, 0.15, name="resolution")),
    background=shapes.exponential(),
    unit="events",
)
print(bn.compare(model, [Bayes(), Minos()], level=0.6827, seed=1))
print(bn.coverage(model, [Minos()], truth=[70], level=0.6827, toys=500, seed=1))
