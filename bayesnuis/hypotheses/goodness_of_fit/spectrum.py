"""Bin the main data and the fitted model, for the plot of a goodness-of-fit test.

A *sample* is a set of continuous values or events (see `discrepancies`), and is histogrammed. Each
other value, such as a count, is one bin.
"""

import numpy as np

from bayesnuis.hypotheses.goodness_of_fit.data_parts import DataPartition
from bayesnuis.hypotheses.goodness_of_fit.discrepancies import ContinuousSample, compute_moments
from bayesnuis.hypotheses.goodness_of_fit.result import Spectrum
from bayesnuis.models.model import Model
from bayesnuis.numerics.arrays import Floats

_MIN_BIN_COUNT = 8
_MAX_BIN_COUNT = 100


def build_spectrum(model: Model, point: Floats) -> Spectrum:
    """Build the spectrum at ``point``: a histogram of each sample, and then all other main data."""
    likelihood = model.likelihood
    partition = DataPartition(model, include_measurements=False)
    spectra = [_build_sample_histogram(sample, point) for sample in partition.samples]
    labels = likelihood.column_labels
    pairs = zip(likelihood.observations, likelihood.compute_family_arguments(point), strict=True)
    for observation, arguments in pairs:
        columns = likelihood.column_slices[observation.name]
        if partition.deviance_mask[columns].any():
            means, variances = compute_moments(observation, [values[0] for values in arguments])
            spectra.append(
                Spectrum(model.data[columns], means, np.sqrt(variances), tuple(labels[columns]))
            )
    if len(spectra) == 1:
        return spectra[0]
    return Spectrum(
        np.concatenate([spectrum.observed for spectrum in spectra]),
        np.concatenate([spectrum.fitted for spectrum in spectra]),
        np.concatenate([spectrum.sigma for spectrum in spectra]),
        tuple(label for spectrum in spectra for label in spectrum.labels),
    )


def _build_sample_histogram(sample: ContinuousSample, point: Floats) -> Spectrum:
    """Bin a sample of n values in about 2 n^0.4 bins, with Poisson errors."""
    sample_size = len(sample.observed_values)
    bin_count = min(max(round(2 * sample_size**0.4), _MIN_BIN_COUNT), _MAX_BIN_COUNT)
    edges, expected_counts = sample.compute_expected_histogram(point, bin_count)
    counts = np.histogram(sample.observed_values, edges)[0].astype(float)
    labels = tuple(f"{sample.name} from {edge:.4g}" for edge in edges[:-1])
    return Spectrum(counts, expected_counts, np.sqrt(np.maximum(expected_counts, 0)), labels, edges)
