"""The exceptions that bayesnuis raises, all derived from `BayesnuisError`."""


class BayesnuisError(Exception):
    """Base class of every exception that bayesnuis raises deliberately."""


class ModelError(BayesnuisError, ValueError):
    """A model, an input file or an argument is invalid."""


class NotApplicable(ModelError):
    """A method, prior or engine does not apply to this model."""


class ConvergenceError(BayesnuisError):
    """A fit, an integral or a sampler did not converge to the required accuracy."""


class ExecutorError(BayesnuisError):
    """A cluster closed, restarted or lost its workers before all tasks finished."""


class ImproperPosterior(BayesnuisError):
    """The posterior has no finite integral, so the result would depend on a cutoff.

    Parameters
    ----------
    message : str
        The error message.
    cutoffs : tuple of (float, float), default ()
        Pairs (cutoff, result), if the result was computed at several cutoffs. Stored as the
        attribute ``cutoffs``.
    """

    def __init__(self, message: str, cutoffs: tuple[tuple[float, float], ...] = ()) -> None:
        super().__init__(message)
        self.cutoffs = cutoffs
