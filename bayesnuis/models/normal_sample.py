"""The model of a sample from a normal distribution with unknown mean and standard deviation."""

from bayesnuis import validation
from bayesnuis.errors import ModelError
from bayesnuis.graph import expression as ex
from bayesnuis.likelihood.components import Parameter, build_observation
from bayesnuis.likelihood.densities import Power
from bayesnuis.likelihood.description import ModelDescription
from bayesnuis.likelihood.families.standard import NORMAL
from bayesnuis.likelihood.likelihood import Likelihood
from bayesnuis.likelihood.parameter_types import GeneratedParameter
from bayesnuis.models.model import Model
from bayesnuis.models.scalar_models import NumberOrSequence, OptionalBounds, format_model_options


def normal_sample(
    values: NumberOrSequence, *, bounds: OptionalBounds = None, unit: str = ""
) -> Model:
    """Build the model of independent values from Normal(mu, sigma), with both parameters unknown.

    The mean mu is the parameter of interest. The standard deviation sigma is a nuisance parameter.
    Its base prior is 1/sigma: posteriors include that density, and likelihood fits do not.

    Parameters
    ----------
    values : sequence of float
        The sample. At least two values must differ.
    bounds : (float or None, float or None), optional
        The range of mu. The default is mu ≥ 0, as in every built-in model; ``(None, None)``
        removes the bound.
    unit : str, default ""
        The unit of mu, for plots and reports.

    Returns
    -------
    Model
        The model, with the parameters ``mu`` and ``sigma``. Its data are named ``x``.

    Raises
    ------
    ModelError
        If an argument is invalid, or all ``values`` are equal.

    Examples
    --------
    >>> model = normal_sample([9.8, 10.4, 10.1], unit="GeV")
    >>> model.poi, model.nuisances
    ('mu', ('sigma',))
    """
    sample = validation.validate_array(values, "values")
    lower, upper = validation.validate_bounds(bounds)
    if sample.min() == sample.max():
        raise ModelError(f"a width needs two different values, but all are {sample[0]:g}")
    mean = float(sample.mean())
    standard_deviation = float(sample.std(ddof=1))
    parameters = [
        Parameter("mu", lower, upper, start=mean),
        # The user did not name sigma, so `combine` must not share it between models.
        GeneratedParameter(
            "sigma", lower=0.0, start=standard_deviation, prior=Power(exponent=-1.0)
        ),
    ]
    observation = build_observation(
        "x", sample, NORMAL, ex.parameters("mu"), ex.parameters("sigma")
    )
    # The text for reports. `code` is the call that rebuilds the model in a notebook.
    description = ModelDescription(
        title="normal sample",
        formulas=("x ~ Normal(mu, sigma)",),
        inputs=(
            ("size", str(len(sample))),
            ("mean", f"{mean:g}"),
            ("standard deviation", f"{standard_deviation:g}"),
        ),
        code=f"normal_sample({sample.tolist()!r}{format_model_options(bounds, unit)})",
        unit=unit,
    )
    return Model.from_likelihood(Likelihood(parameters, [observation]), description)
