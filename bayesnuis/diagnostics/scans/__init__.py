"""One result as a function of a parameter or of the signal model."""
