"""The posterior density as an integrand in unbounded variables."""
