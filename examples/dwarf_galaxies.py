"""A limit on dark-matter annihilation from 15 dwarf galaxies, each with a log-normal J-factor.

The galaxies and their counts are simulated, with no signal.
"""

import numpy as np

import bayesnuis as bn
from bayesnuis.methods import Bayes, Minos
from bayesnuis.models import LogNormal, Sideband, combine, counting

# Photons for a cross section of 1 cm³/s and a J-factor of 1 GeV²/cm⁵.
PHOTON_YIELD = 5e7

rng = np.random.default_rng(15)
dwarfs = {}
for index in range(15):
    j_factor = LogNormal(
        10 ** rng.uniform(17.6, 19.4), kappa=10 ** rng.uniform(0.15, 0.4), name="J"
    )
    diffuse_background = rng.uniform(20, 60)
    dwarfs[f"dwarf{index}"] = counting(
        rng.poisson(diffuse_background),
        signal=PHOTON_YIELD,
        efficiency=j_factor,
        background=Sideband(rng.poisson(10 * diffuse_background), tau=10),
        unit="cm³/s",
    )

stack = combine(dwarfs, separate=["J", "background"])
best_single_limit = min(
    bn.interval(m, Minos(kind="upper"), level=0.95).upper for m in dwarfs.values()
)
print(f"Best MINOS limit of one galaxy: {best_single_limit:.3g} cm³/s")
print(
    bn.compare(stack, [Bayes(kind="upper"), Minos(kind="upper")], level=0.95, kind="upper", seed=1)
)
