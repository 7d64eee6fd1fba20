"""Reads a DeePMD-kit input file, and keeps track of which of its options have been used."""

import json
import re
from collections.abc import Container, Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from runner.base.errors import InputError
from runner.base.yaml_text import read_yaml_text

ALIASES = {
    "n_neuron": "neuron",
    "n_axis_neuron": "axis_neuron",
    "polar_type": "sel_type",
    "pol_type": "sel_type",
    "dipole_type": "sel_type",
    "auto_prob_style": "auto_prob",
    "sys_weights": "sys_probs",
    "numb_batch": "numb_btch",
    "edge_use_dist": "edge_init_use_dist",
    "use_env_envelope": "use_exp_switch",
    "stop_batch": "numb_steps",
    "num_step": "numb_steps",
    "num_steps": "numb_steps",
    "numb_step": "numb_steps",
    "num_epoch": "numb_epoch",
    "num_epochs": "numb_epoch",
    "numb_epochs": "numb_epoch",
}
"""DeePMD-kit's other spellings of its options."""
NO_EFFECT: dict[str, Any] = {
    "trainable": True,
    "trainable_ln": True,
    "disp_training": True,
    "time_training": True,
    "attn_mask": False,
    "use_econf_tebd": False,
    "use_tebd_bias": False,
    "use_aparam_as_mask": False,
    "use_default_pf": False,
    "allow_missing_label": False,
    "use_compile": False,
    "enable_tf32": False,
    "use_amp": False,
    "profiling": False,
    "enable_profiler": False,
    "stripped_type_embedding": False,
    "numb_generalized_coord": 0,
    "min_pair_dist": 0,
    "start_pref_pf": 0,
    "limit_pref_pf": 0,
    "ln_eps": 1e-5,
    "scheme": "deepspin",
    "bridging_method": "None",
    "bridging_r_inner": 0.5,
    "bridging_r_outer": 0.8,
}
"""The options without a counterpart here, each with the value at which it does nothing."""
REASONS = {
    "use_tebd_bias": "the type embedding is a plain table, which learns the same without a bias.",
    "seed": "the run's one seed decides all weights.",
    "data_stat_nbatch": "statistics use all frames.",
    "data_bias_nsample": "statistics use all frames.",
    "disp_file": "the learning curve is lcurve.out in the run directory.",
    "save_ckpt": "checkpoints go to the run directory.",
    "stat_file": "the cache has another format; see stats.file.",
    "scale_by_worker": "batch size and learning rate hold for the whole run, on any number of processes.",
    "metric": "both MAE and RMSE are always reported.",
    "use_compile": "see training.compile, which model=dpa4 refuses.",
    "enable_tf32": "see training.tf32.",
    "use_amp": "model=dpa4 runs outside autocast.",
    "numb_generalized_coord": "it is taken from drdq.",
}
"""What the user is told about some of the options that are not carried over."""


class _Loader(yaml.SafeLoader):
    """Reads 1e-3 as a number, as DeePMD does."""


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)


def read_document(path: Path) -> Any:
    """Returns the content of an input file in JSON or YAML."""
    try:
        if path.suffix.lower() in (".yaml", ".yml"):
            return yaml.load(read_yaml_text(path), _Loader)
        return json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise InputError(f"{path}: cannot be read as a DeePMD input in JSON or YAML: {error}") from None


class Section:
    """A mapping whose options are taken out one by one. Comments and null values do not count.

    `name` is its dotted key. `notes` collects, for the whole input, a line for each option that is not
    carried over.
    """

    task_index = 0
    """For the model of one of several tasks, the position of the task's name in alphabetical order."""

    def __init__(self, values: Any, name: str = "", notes: list[str] | None = None) -> None:
        if not isinstance(values, Mapping):
            raise InputError(f"{name or 'the top level'} must be a mapping of options.")
        self.name = name
        self.notes = [] if notes is None else notes
        self.values = {
            ALIASES.get(key, str(key)): value
            for key, value in values.items()
            if value is not None and not str(key).startswith("_")
        }

    def key(self, option: str) -> str:
        """Returns the dotted key of an option, for messages."""
        return f"{self.name}.{option}" if self.name else option

    def take(self, option: str, default: Any = None) -> Any:
        """Removes an option and returns its value."""
        return self.values.pop(option, default)

    def take_all(self, options: Iterable[str]) -> dict[str, Any]:
        """Removes and returns those of the `options` that the section has."""
        return {option: self.take(option) for option in options if option in self.values}

    def choose(self, option: str, default: str, choices: Mapping[str, Any]) -> Any:
        """Takes an option and returns what `choices` has for its value. Any other value is refused."""
        value = self.take(option, default)
        if not isinstance(value, str) or value not in choices:
            raise InputError(f"{self.key(option)}={value} is not supported. Supported: {', '.join(choices)}.")
        return choices[value]

    def section(self, option: str) -> "Section":
        """Takes a nested section, which is empty if the input lacks it."""
        return Section(self.take(option, {}), self.key(option), self.notes)

    def note(self, option: str, reason: str) -> None:
        """Records why an option is not carried over as it is."""
        self.notes.append(f"{self.key(option)}: {reason}")

    def close(self, harmless: Container[str] | None = None) -> None:
        """Notes each option that is left and would have had an effect.

        If `harmless` is given, any such option outside it is refused.
        """
        for option, value in self.values.items():
            if value not in ([], {}) and value != NO_EFFECT.get(option):
                if harmless is not None and option not in harmless:
                    problem = "has no counterpart here, and leaving it out would change the model"
                    raise InputError(f"{self.key(option)} {problem}. If you accept that, remove it.")
                self.note(option, REASONS.get(option, "there is no such option here."))
