"""The options of a `Potential`. They are not config keys: the config describes the network alone."""

from typing import Any

from runner.config.options import option
from runner.domains.atomistic.config.models import ModelOptions


class CustomOptions(ModelOptions):
    """The type map, cut-off and vacuum energies of a `Potential`, with the recipe of its network."""

    family_class = "runner.domains.atomistic.families.own.family.CustomFamily"

    network: dict[str, Any] = option({}, "The network's recipe. It is known only while a run is set up.")
