"""Reads an input file, and keeps track of which of its options have been used."""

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
    **dict.fromkeys(("stop_batch", "num_step", "num_steps", "numb_step"), "numb_steps"),
    **dict.fromkeys(("num_epoch", "num_epochs", "numb_epochs"), "numb_epoch"),
}
NO_EFFECT: dict[str, Any] = {
    **dict.fromkeys(("trainable", "trainable_ln", "disp_training", "time_training"), True),
    **dict.fromkeys(("attn_mask", "use_econf_tebd", "use_tebd_bias", "use_aparam_as_mask"), False),
    **dict.fromkeys(("use_default_pf", "allow_missing_label", "profiling", "enable_profiler"), False),
    "stripped_type_embedding": False,
    **dict.fromkeys(("numb_generalized_coord", "min_pair_dist", "start_pref_pf", "limit_pref_pf"), 0),
    "ln_eps": 1e-5,
    "scheme": "deepspin",
    "bridging_method": "None",
    "bridging_r_inner": 0.5,
    "bridging_r_outer": 0.8,
}
"""Options without a counterpart, and the value at which they do nothing."""
REASONS = {
    "use_tebd_bias": "the type embedding is a plain table, which can learn the same.",
    "seed": "the run's one seed decides all weights.",
    "data_stat_nbatch": "statistics use all frames.",
    "data_bias_nsample": "statistics use all frames.",
    "disp_file": "the learning curve is lcurve.out in the run directory.",
    "save_ckpt": "checkpoints go to the run directory.",
    "stat_file": "the cache has another format; see stats.file.",
    "scale_by_worker": "batch size and rate hold for the whole run, on any number of processes.",
    "metric": "both MAE and RMSE are always reported.",
    "numb_generalized_coord": "it is taken from drdq.",
}


class _Loader(yaml.SafeLoader):
    """Reads 1e-3 as a number, as DeePMD does."""


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)


def read_document(path: Path) -> Any:
    try:
        if path.suffix.lower() in (".yaml", ".yml"):
            return yaml.load(read_yaml_text(path), _Loader)
        return json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise InputError(f"{path}: cannot be read as a DeePMD input in JSON or YAML: {error}") from None


class Section:
    """A mapping whose options are taken out one by one. Comments and null values do not count."""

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
        return f"{self.name}.{option}" if self.name else option

    def take(self, option: str, default: Any = None) -> Any:
        return self.values.pop(option, default)

    def take_all(self, options: Iterable[str]) -> dict[str, Any]:
        return {option: self.take(option) for option in options if option in self.values}

    def choose(self, option: str, default: str, choices: Mapping[str, Any]) -> Any:
        value = self.take(option, default)
        if not isinstance(value, str) or value not in choices:
            raise InputError(f"{self.key(option)}={value} is not supported. Supported: {', '.join(choices)}.")
        return choices[value]

    def section(self, option: str) -> "Section":
        return Section(self.take(option, {}), self.key(option), self.notes)

    def note(self, option: str, reason: str) -> None:
        self.notes.append(f"{self.key(option)}: {reason}")

    def close(self, harmless: Container[str] | None = None) -> None:
        """Notes each option that is left and would have had an effect. Refuses those not `harmless`."""
        for option, value in self.values.items():
            if value not in ([], {}) and value != NO_EFFECT.get(option):
                if harmless is not None and option not in harmless:
                    problem = "has no counterpart here, and the model would be another without it"
                    raise InputError(f"{self.key(option)} {problem}. If that is wanted, remove it.")
                self.note(option, REASONS.get(option, "there is no such option here."))
