"""A small family of potentials in a folder of its own, as a contributor would add one."""

from runner.config.options import option
from runner.domains.atomistic.config.models import ModelOptions


class SpringsOptions(ModelOptions):
    family_class = "tests.domains.atomistic.springs.family.SpringsFamily"

    width: int = option(4, "Radial channels.", minimum=1)
    rest_length: float | None = option(None, "In Å; null takes the shortest distance in the data.", above=0)
