"""The roles of a PyMC model's priors: measurement, penalty, prior or random effect.

The posterior does not depend on the roles; they determine what enters fits and what is redrawn in
toys. `prior_terms` defines the records that hold the roles, and `measurements` converts priors to
auxiliary observations. `latent_effects` finds the random effects, whose distributions are in
`effect_distributions`. After the joint fit, `revision` updates the roles, with `weak_priors`.

- ``"measurement"``: an equivalent auxiliary observation, which enters fits and is redrawn in toys.
- ``"penalty"``: a log-density that enters fits, and stays fixed in toys.
- ``"prior"``: a log-density that enters only the posterior.
- ``"latent"``: a random effect, which is integrated out of the likelihood and redrawn in toys.
- ``"likelihood"``: a Potential that is part of the likelihood of the data.
"""
