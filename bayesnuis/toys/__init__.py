"""Pseudo-experiments (toys): proposals, weighted ensembles, test statistics and p-values.

Importance sampling
    `proposals` chooses the points at which toys are drawn, `mixture` draws and weights them, and
    `strata` reduces their variance. For a few counts, `likely_outcomes` replaces toys by a sum.
Tests of a POI value, for intervals and limits
    `statistics` fits the toys, `ensemble` stores them with their weights, and `hypothesis_tests`
    turns an ensemble into a p-value. `crossing` inverts that test, and `batch_p_values` applies it
    to many data sets.
Tests with one fixed statistic, for significances and goodness of fit
    `tail_estimation` accumulates batches of toys into the `PValue` of `p_values`.
Support
    `failed_fits` has the policy for toys whose fits failed, which both kinds of test follow.
    `regimes`, `subsidiary`, `fractional_counts` and `surrogate_data` analyze a model and its data.

Terms used throughout:

* A *point* is a vector of all parameters. A *row* is one data set, with a *column* for each value.
* A *true point* is one under which a probability is computed. A *proposal point* is one at which
  toys are drawn; importance weights correct for the difference.
* The *tail* is the set of rows whose statistic is at least as extreme as the observed one.
* An *exact* ensemble enumerates all likely outcomes, and so has no sampling error.
* A *pilot* is a small first sample of toys, from which the main sample is planned.
"""
