"""Posteriors from the No-U-Turn Sampler (NUTS).

`sampled_model` sets up a run, `sampling` tunes and extends it, and `chains` calls nutpie. The
density is in `target`, with changes of variables in `whitening`, `folding` and `funnels`, and
compiled code in `kernels` and `callbacks`. `conditionals`, `tails` and `reweighting` convert the
draws to a posterior. The terms are defined in `bayesnuis.bayes`.
"""
