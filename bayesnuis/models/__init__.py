"""Built-in models, and the measurements that constrain their nuisance parameters.

Each model function returns a `Model`: `counting`, `on_off`, `gaussian_mean`, `normal_sample` and
`poisson_ratio` for simple experiments, `binned` and `simplified` for histograms, `unbinned` for
lists of events, and `combine` for the product of several models. A `Measurement`, such as
`Gaussian` or `Sideband`, replaces a known input of a model by a nuisance parameter.

A model has one *parameter of interest* (POI), which the built-in models call ``mu``.
"""

from bayesnuis.models import shapes
from bayesnuis.models.combined.combination import combine
from bayesnuis.models.events.extended import unbinned
from bayesnuis.models.histogram.builders import Channel, Sample, binned
from bayesnuis.models.histogram.simplified_likelihood import simplified
from bayesnuis.models.measurements import (
    Binomial,
    Gamma,
    Gaussian,
    LogNormal,
    Measurement,
    Sideband,
    Uniform,
)
from bayesnuis.models.model import Model
from bayesnuis.models.normal_sample import normal_sample
from bayesnuis.models.scalar_models import counting, gaussian_mean, on_off, poisson_ratio
from bayesnuis.models.shapes import Free, Shape

__all__ = [
    "Binomial",
    "Channel",
    "Free",
    "Gamma",
    "Gaussian",
    "LogNormal",
    "Measurement",
    "Model",
    "Sample",
    "Shape",
    "Sideband",
    "Uniform",
    "binned",
    "combine",
    "counting",
    "gaussian_mean",
    "normal_sample",
    "on_off",
    "poisson_ratio",
    "shapes",
    "simplified",
    "unbinned",
]
