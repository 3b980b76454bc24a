"""The distributions of observations. Each is a subclass of `standard.Family`."""
