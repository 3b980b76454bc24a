"""Prior sensitivity studies, against separately computed posteriors and closed forms."""

import json

import numpy as np
import pytest
from paths import EXAMPLES_DIRECTORY
from reference import LIKELIHOODS_DIRECTORY, needs_likelihoods
from scipy import special, stats

import bayesnuis as bn
from bayesnuis.bayes.mcmc.reweighting import ReweightedPosterior
from bayesnuis.bayes.solver import PosteriorSolver
from bayesnuis.models import Gamma, Gaussian, LogNormal, Sideband, Uniform, counting, gaussian_mean
from bayesnuis.priors import Power

UPPER = {"level": 0.95, "kind": "upper"}


def build_typical_model(background=None):
    return counting(
        5, background=background or Gaussian(3, 1), efficiency=LogNormal(0.85, kappa=1.1)
    )


def compute_limit(model, prior="flat", **options):
    return bn.posterior(model, prior, **options).interval(0.95, kind="upper")


def index_rows_by_name(study):
    return {row.name: row for row in study.rows}


def test_default_table_lists_poi_and_nuisance_priors():
    study = bn.sensitivity(build_typical_model(), **UPPER)
    frame = study.to_frame()
    assert list(frame) == ["prior", "nuisance_prior", "kind", "lower", "upper", "error", "status"]
    assert list(frame.prior[:5]) == ["flat", "1/mu", "1/sqrt(mu)", "jeffreys", "reference"]
    assert list(frame.nuisance_prior[4:]) == ["default", "flat", "1/sqrt(theta)", "1/theta"]
    assert list(frame.status) == ["ok", "improper", *["ok"] * 5, "improper"]
    assert "diverges at mu = 0" in study.rows[1].note
    assert study.driver == "prior on the POI"
    assert "gives 8.20. Improper: 1/mu, flat; 1/theta." in study.verdict
    assert not study.volume.parted
    assert json.loads(json.dumps(study.to_dict(), allow_nan=False))["rows"][1]["upper"] is None


@pytest.mark.parametrize("engine", ["quadrature", "nuts"])
def test_reweighted_rows_match_separate_posteriors(engine):
    rows = index_rows_by_name(
        bn.sensitivity(build_typical_model(Sideband(6, 2)), engine=engine, seed=1, **UPPER)
    )
    expected_limits = {
        prior: compute_limit(build_typical_model(Sideband(6, 2)), prior)
        for prior in ("flat", "1/sqrt(mu)", "reference")
    }
    for base in ("flat", "1/sqrt(theta)", "1/theta"):
        model = build_typical_model(Sideband(6, 2)).with_base_priors(
            {"background": base, "efficiency": base}
        )
        expected_limits[f"flat; {base}"] = compute_limit(model)
    for name, expected in expected_limits.items():
        row = rows[name]
        assert row.upper == pytest.approx(expected.upper, abs=4 * row.error + expected.error)
        shift = expected.upper - expected_limits["flat"].upper
        assert row.shift == pytest.approx(shift, abs=4 * row.shift_error + 2 * expected.error)
    if engine == "nuts":
        assert rows["reference"].shift_error < rows["reference"].error / 2


@needs_likelihoods
@pytest.mark.parametrize(
    ("name", "patch"),
    [
        ("atlas_displaced_leptons", None),
        ("atlas_sbottom_regionA", "atlas_sbottom_regionA.patch.sbottom_1300_205_60.json"),
    ],
)
def test_reweighted_rows_match_separate_posteriors_on_a_workspace(name, patch):
    directory = LIKELIHOODS_DIRECTORY / "histfactory"
    model = bn.load(directory / f"{name}.json", patch=patch and directory / patch)
    rows = index_rows_by_name(
        bn.sensitivity(model, ["flat", "1/sqrt(mu)"], nuisance_priors=["1/theta"], seed=2, **UPPER)
    )
    positive = [p.name for p in model.likelihood.parameters[1:] if p.lower >= 0]
    expected_limits = {
        # SciPy's powerlaw is the same prior, but is sampled directly, without reweighting.
        "1/sqrt(mu)": compute_limit(model, stats.powerlaw(0.5, scale=1e4), seed=3),
        "flat; 1/theta": compute_limit(
            model.with_base_priors(dict.fromkeys(positive, "1/theta")), seed=4
        ),
    }
    for row_name, expected in expected_limits.items():
        assert rows[row_name].upper == pytest.approx(
            expected.upper, abs=4 * np.hypot(expected.error, rows[row_name].error)
        )


def test_prior_is_resampled_when_reweighting_is_inefficient():
    model, narrow_prior = counting(50, background=Gaussian(40, 15)), stats.norm(62, 0.5)
    solver = PosteriorSolver(model, "nuts", seed=5)
    flat = solver.solve_by_sampling(solver.resolve_prior("flat"))
    assert ReweightedPosterior(flat.sample, solver.resolve_prior(narrow_prior)).efficiency < 0.1
    row = bn.sensitivity(
        model, ["flat", narrow_prior], engine="nuts", rtol=0.02, seed=5, **UPPER
    ).rows[1]
    assert row.upper == pytest.approx(
        compute_limit(model, narrow_prior).upper, abs=4 * row.error + 1e-3
    )


def test_constraint_shapes_keep_the_width():
    rows = index_rows_by_name(
        bn.sensitivity(counting(5, background=Gaussian(3, 0.6)), ["flat"], shapes=True, **UPPER)
    )
    half_width = 0.6 * 3**0.5
    for shape, background in {
        "gaussian": Gaussian(3, 0.6),
        "log-normal": LogNormal(3, kappa=np.exp(0.2)),
        "gamma": Gamma(3, 0.6),
        "uniform": Uniform(3 - half_width, 3 + half_width),
    }.items():
        expected = compute_limit(counting(5, background=background)).upper
        assert rows[f"flat; {shape} constraints"].upper == pytest.approx(expected, rel=1e-5)


def test_exponent_and_cutoff_scans_match_gamma_quantiles():
    study = bn.sensitivity(counting(3), ["flat"], exponents=[-0.5, 1], cutoffs=[5], **UPPER)
    expected = [
        *special.gammaincinv([4, 3.5, 5], 0.95),
        special.gammaincinv(4, 0.95 * special.gammainc(4, 5)),
    ]
    assert [row.upper for row in study.rows] == pytest.approx(expected)
    for view in ("intervals", "posteriors", "priors", "exponents", "cutoffs"):
        assert bn.plot(study, view=view).get_xlabel()


def test_power_scaling_matches_conjugate_normal_posterior():
    model = gaussian_mean(2, 1, bounds=(None, None))
    rows = bn.sensitivity(model, [stats.norm(0, 1)], power_scaling=[0.5], **UPPER).rows
    for row, (prior, likelihood) in zip(rows, [(1, 1), (0.5, 1), (1, 0.5)], strict=True):
        precision = prior + likelihood
        assert row.upper == pytest.approx(
            stats.norm.ppf(0.95, 2 * likelihood / precision, precision**-0.5)
        )


def test_many_flat_sidebands_are_flagged():
    sidebands = [Sideband(1, 1, prior="flat") for _ in range(20)]
    study = bn.sensitivity(counting([2] * 20, signal=0.05, background=sidebands), **UPPER)
    assert study.driver == "base priors"
    assert study.volume.parted
    assert study.volume.marginal_end < study.volume.profile_end
    assert all(name.startswith("background") and shift < 0 for name, shift in study.volume.causes)
    assert bn.plot(study, view="volume").get_legend()


def test_inapplicable_prior_does_not_affect_other_rows():
    study = bn.sensitivity(gaussian_mean(1, 1, bounds=(None, None)), level=0.9)
    assert [row.status for row in study.rows] == ["ok", *["not applicable"] * 2, "ok", "ok"]
    assert "no choice matters" in study.verdict


def test_unknown_prior_raises_model_error():
    with pytest.raises(bn.ModelError, match="known: flat"):
        bn.sensitivity(counting(3), ["flat", "uniformish", Power(0)], level=0.9)


def test_default_cutoffs_lie_above_a_precise_measurement():
    study = bn.sensitivity(gaussian_mean(124.6, 0.2), "flat", level=0.6827, cutoffs=True)
    assert [row.setting for row in study.rows[1:4]] == [125.23, 126.6, 145]
    assert [row.upper for row in study.rows] == pytest.approx([124.8] * 7, abs=1e-3)


def test_prior_name_accepts_the_model_poi_name():
    model = bn.load(EXAMPLES_DIRECTORY / "datacard.txt")
    options = {"level": 0.9, "kind": "upper"}
    expected = bn.posterior(model, "1/sqrt(mu)", seed=1).interval(**options).upper
    method = bn.methods.Bayes("1/sqrt(r)", kind="upper")
    assert bn.interval(model, method, level=0.9, seed=1).upper == expected
    assert bn.sensitivity(model, ["1/sqrt(r)"], **options, seed=1).rows[0].upper == expected
    with pytest.raises(bn.ModelError, match="unknown prior"):
        bn.interval(model, bn.methods.Bayes("1/sqrt(x)"), level=0.9)
    with pytest.raises(bn.ModelError, match="unknown prior"):
        bn.sensitivity(model, ["flat", "1/sqrt(x)"], **options)
