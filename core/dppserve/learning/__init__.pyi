from .fitting import fit_kernel as fit_kernel
from .fitting import fitting_cost as fitting_cost
from .observations import Observation as Observation
