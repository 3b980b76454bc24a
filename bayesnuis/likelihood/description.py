"""The text that describes a model in results and reports."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ModelDescription:
    """The human-readable description of a model.

    Attributes
    ----------
    title : str, default "model"
        The type of the model, or the name of its file.
    formulas : tuple of str
        The distribution of each observation, such as ``"x ~ Normal(mu, sigma)"``.
    inputs : tuple of (str, str)
        The (name, formatted value) rows of the table of inputs.
    code : str or None
        A Python expression that rebuilds the model from the names in ``bayesnuis.models`` and
        ``bn``, or ``None`` if there is no such expression.
    notes : tuple of str
        Notes that every result for the model repeats.
    unit : str
        The unit of the POI.
    roles : tuple of (str, str)
        The (name, role) rows for the priors and Potentials of a PyMC model.
    """

    title: str = "model"
    formulas: tuple[str, ...] = ()
    inputs: tuple[tuple[str, str], ...] = ()
    code: str | None = None
    notes: tuple[str, ...] = ()
    unit: str = ""
    roles: tuple[tuple[str, str], ...] = ()
