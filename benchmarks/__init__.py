"""Timings of bayesnuis and of peer libraries. Run ``python -m benchmarks`` from the checkout."""
