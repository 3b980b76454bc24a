"""The example scripts run and give the results that they describe."""

import runpy

from paths import EXAMPLES_DIRECTORY

import bayesnuis as bn
from bayesnuis.methods import Minos


def test_stacked_dwarf_limit_is_below_the_best_single_limit():
    scope = runpy.run_path(str(EXAMPLES_DIRECTORY / "dwarf_galaxies.py"))
    limit = bn.interval(scope["stack"], Minos(kind="upper"), level=0.95)
    assert len(scope["stack"].nuisances) == 30
    assert 0 < limit.upper < scope["best_single_limit"]


def test_mass_peak_finds_the_simulated_signal():
    scope = runpy.run_path(str(EXAMPLES_DIRECTORY / "mass_peak.py"))
    interval = bn.interval(scope["model"], Minos(), level=0.95)
    assert 0 < interval.lower < 70 < interval.upper
