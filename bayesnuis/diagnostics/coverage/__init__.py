"""Coverage studies: how often a method's interval contains the true value.

`study.coverage` is the entry point. A study passes through these modules:

1. `ensembles` defines the true points and draws their data, through `generator` if the toys come
   from another model.
2. `plan` chooses between exact sums and toys, and splits the work into chunks.
3. `chunks` computes one chunk, calling the method through `toy_evaluation`.
4. `budget` adds toys at the points that the tests in `verdicts` leave undecided.
5. `summary` reduces the chunks to the records in `result`.

A *truth* is a true value of the POI, and a *point* is a truth with true nuisance values. An *exact
sum* uses no toys: it enumerates the discrete data sets and weights each by its probability. Its
coverage jumps at each end of each data set's interval, and so is a *saw-tooth* in the truth.

`checkpoints` verifies that stored chunks belong to the study. `ladder`, `calibration` and
`rank_calibration` are related diagnostics.
"""
