"""Draw the README's figure: python docs/make_figure.py"""

from pathlib import Path

import bayesnuis as bn
from bayesnuis.models import Gaussian, LogNormal, counting
from bayesnuis.reporting import plots

model = counting(5, background=Gaussian(3.0, 1.0), efficiency=LogNormal(0.85, kappa=1.1))
study = bn.sensitivity(model, level=0.95, kind="upper", seed=1)
figure = plots.create_figure(study, view="posteriors")
figure.set_size_inches(5.6, 2.8)
figure.savefig(Path(__file__).with_name("posteriors.png"), dpi=100, metadata={"Software": None})
