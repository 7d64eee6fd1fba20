"""Upgrades what earlier releases stored. No other module knows what an older file looks like.

Every stored file names its format. A reader passes the file's content through `upgraded`, in memory, and then
works with today's format alone. Nothing is rewritten on disk.

To change what a stored entry means, or the default of an option that decides results, append a step to
`STEPS`, and add samples of the new format to `tests/store/`.

A digest (a data fingerprint or a cache key) cannot be upgraded without the data. Digests stay valid by one
rule instead: an option that is unset stays out of a digest.
"""

import copy
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

from runner.base.errors import InputError

Kind = Literal["config", "manifest", "provenance", "model", "summary", "sweep", "index"]
Content = dict[str, Any]
Step = Mapping[Kind, Callable[[Content], Content]]
"""For each kind of file that a new format changes, a pure function from the old content to the new."""

_ATOMISTIC = "runner.domains.atomistic."
_MACE = f"{_ATOMISTIC}Mace"
_DEEPMD = tuple(f"{_ATOMISTIC}{name}" for name in ("SeA", "Dpa1", "Dpa3"))
_SWITCH = {"sw_rmin": 0.8, "sw_rmax": 1.0}
_WEATHER = {
    "areas": "cosine",
    "inward_gradient": False,
    "climatology_weighs_months": False,
    "fair_crps": True,
}
_WEATHER_FILES = _WEATHER | {
    **dict.fromkeys(("cf_valid_range", "conventions"), False),
    **dict.fromkeys(("climatology_harmonics", "lead_months"), 0),
    "directions": [],
    "seasonless_acc": True,
}
_ATOMS_FILES = {"conventions": False, "charge_and_spin": False, "skip_unconverged": False}
_TEXTS = {"repeat_special_tokens": True, "read_messages": False}
_CAUSAL_LM = "runner.domains.language.CausalLM"
_ESFM = "runner.domains.weather.ESFM"
_TEXT_ORDER = {"numeric_order": False}
_ANY_STEP = {"time_tolerance": None}
_FIELD_FILES = {
    **dict.fromkeys(("normalise_coordinates", "refuse_ambiguous", "decode_netcdf"), False),
    **dict.fromkeys(("area_weights", "split_in_time", "own_times"), False),
    "suffixes": [".mat", ".npz", ".pt", ".pth", ".h5", ".hdf5", ".vtu", ".vtk", ".npy"],
    "location": "points",
    "as_mesh": True,
    "fill_values": [],
}
VALUES_OF_FORMAT_1: dict[str, Content] = {
    "runner.data.Datasets": {"watch_files": False, "seed_generators": False},
    "runner.optim.AdaMuon": {"route_by_layer": False},
    "runner.optim.HybridMuon": {"route_by_layer": False},
    "runner.optim.LKF": {"rule": "deepmd"},
    "runner.data.Shards": {"check_every_shard": False} | _TEXT_ORDER,
    "runner.domains.language.Texts": _TEXTS | {"max_length": 512, "packing": True},
    "runner.domains.pde.RelativeL2": {"equal_channels": False},
    "runner.domains.pde.Fields": _FIELD_FILES | _TEXT_ORDER,
    "runner.domains.pde.Trajectories": _FIELD_FILES | _TEXT_ORDER | _ANY_STEP | {"varying_scalars": False},
    "runner.domains.pde.Burgers": _ANY_STEP,
    "runner.domains.atomistic.Atoms": _ATOMS_FILES | _TEXT_ORDER,
    _CAUSAL_LM: {"balance_loss": False},
    _ESFM: {"ensemble": "fixed", "aurora_options": False},
    "runner.domains.weather.ForecastLoss": {
        "mae_weight": 1.0,
        "kernel_crps_weight": 0.0,
        "almost_fair_crps_alpha": 1.0,
    },
    "runner.domains.weather.SimulatedAtmosphere": _WEATHER,
    "runner.domains.weather.GridData": _WEATHER_FILES | _TEXT_ORDER,
    "runner.domains.weather.StationData": _WEATHER_FILES | _TEXT_ORDER,
}
"""By `_target_`: how a run behaved if its config of format 1 lacks one of these options."""

_TERMS_WITH_ALPHA = ("kernel_crps_weight", "spectral_crps_weight", "energy_score_weight")
_CONDITIONAL: dict[str, tuple[Callable[[Content], Any], Any]] = {
    "ensemble": (lambda part: part.get("num_ensemble", 1) > 1 and not part.get("use_legacy_tails"), "noise"),
    "aurora_options": (lambda part: part.get("aurora_file") or part.get("aurora_hub"), True),
    "inward_gradient": (lambda part: part.get("bounds"), True),
    "almost_fair_crps_alpha": (lambda part: any(map(part.get, _TERMS_WITH_ALPHA)), None),
}
"""For some of those options: a test of whether the option has an effect in a part, and format 2's default.

Where the old value has no effect, the default takes its place. Otherwise a fork or a reproduction would warn
of a key that the user never gave.
"""


def _parts(value: Any) -> Iterator[Content]:
    """Yields every mapping with a `_target_`, at any depth."""
    if isinstance(value, dict):
        if "_target_" in value:
            yield value
        for item in value.values():
            yield from _parts(item)
    elif isinstance(value, list):
        for item in value:
            yield from _parts(item)


def _is_of_first_release(config: Mapping[str, Any]) -> bool:
    """Tells whether the first release saved this config: it spells out every key, but knows no pipelines."""
    training = config.get("training")
    is_complete = config.keys() >= {"init", "tasks", "shared", "diagnostics", "stats", "resume"}
    if not is_complete or not isinstance(training, Mapping):
        return False
    return "empty_cache_every_steps" in training and "pipeline_parallel" not in training


def _add_values_of_format_1(part: Content, overrides: list[Content]) -> None:
    """Completes a part in place. `overrides` are the tasks' changes to the model, which may need a value."""
    for key, value in VALUES_OF_FORMAT_1.get(str(part["_target_"]), {}).items():
        if part.setdefault(key, copy.copy(value)) == value and key in _CONDITIONAL:
            has_effect, default = _CONDITIONAL[key]
            if not any(has_effect(part | each) for each in [{}, *overrides]):
                part[key] = default


def _config_to_2(config: Content) -> Content:
    config = copy.deepcopy(config)
    overrides = [task.get("model") or {} for task in config.get("tasks", {}).values()]
    for part in _parts(config):
        _add_values_of_format_1(part, overrides)
        if str(part["_target_"]).startswith("runner.domains.weather.") and "max_memory_gb" in part:
            # In format 1, this machine key also decided whether the climatology has harmonics.
            part.setdefault("climatology_harmonics_gb", part["max_memory_gb"])
        if part["_target_"] == f"{_ATOMISTIC}Atoms":
            # Format 1 left LAMMPS's files to ASE. Only the run's own files are still read in that way.
            splits = [part.get(split) or [] for split in ("train", "val", "test")]
            paths = [path for each in splits for path in ([each] if isinstance(each, str) else each)]
            part.setdefault("read_by_ase", paths)
    config.setdefault("training", {}).setdefault("coupling", "none")
    # The check reads samples and calls the model, which would advance generators that these hold.
    config.setdefault("checkpoint", {}).setdefault("verify_model", False)
    best = config.get("best", {})
    if best.get("keep") == 0 and best.get("patience") is None:
        best["keep"] = None  # The new default means the same here.
    if best.get("mode") == "min" and not best.get("score"):
        best["mode"] = None  # That was the default, and a task's main metric is still minimised.
    if config.get("init", {}).get("architecture"):
        _keep_meaning_of_architecture(config)
    _keep_cycled_momentum(config)
    _keep_first_bias(config)
    _keep_potentials_of_config(config)
    return config


def _keep_first_bias(config: Content) -> None:
    """In format 1, the first bias of a custom potential or a bare state dict was the fit to the labels."""
    targets = []
    for task in config.get("tasks", {}).values() or [{}]:
        if not str((task.get("loss") or config.get("loss") or {}).get("_target_")).startswith(_ATOMISTIC):
            return
        targets.append(str(((config.get("model") or {}) | task.get("model", {})).get("_target_")))
    if source := config.get("init_from"):
        is_kept = config.get("init", {}).get("bias") == "keep" and source.endswith((".pt", ".pth"))
        has_changed = is_kept and not set(targets) & set(_DEEPMD)
    else:
        has_changed = not set(targets) <= {*_DEEPMD, _MACE}
    if has_changed:
        config.setdefault("init", {})["bias"] = "set"


def _keep_potential(model: Content, drops_neighbours: bool) -> None:
    """Changes a model's complete options in place, if they are those of a built-in potential.

    Format 1 had no wall and no training range, and its ZBL repulsion was always blended in. Where
    `keep_all_neighbours` was null, se_a and DPA-1 dropped neighbours, unless the run had `init_from`.
    """
    if (target := model.get("_target_")) not in (*_DEEPMD, _MACE):
        return
    section = {"zbl": False} | model.get("short_range", {})
    if section["zbl"]:
        section = _SWITCH | section
    else:
        section |= {key: None for key, default in _SWITCH.items() if section.get(key) == default}
    model["short_range"] = section
    model.setdefault("training_range", False)
    if drops_neighbours and target in _DEEPMD[:2] and model.get("keep_all_neighbours") is None:
        model["keep_all_neighbours"] = False


def _keep_potentials_of_config(config: Content) -> None:
    """Applies `_keep_potential` to the top-level model, and to each task's changes to that model."""
    base, drops_neighbours = config.get("model") or {}, not config.get("init_from")
    for task in config.get("tasks", {}).values():
        own = task.get("model", {})
        if own.get("_target_", base.get("_target_")) != base.get("_target_"):
            _keep_potential(own, drops_neighbours)
        elif changed := own.keys() & {"short_range", "keep_all_neighbours"}:
            merged = base | own | {"short_range": base.get("short_range", {}) | own.get("short_range", {})}
            _keep_potential(merged, drops_neighbours)
            own |= {key: merged[key] for key in changed}
    _keep_potential(base, drops_neighbours)


def _header_to_2(header: Content) -> Content:
    """Upgrades the recipes in what a model file or a checkpoint says of its model."""
    header = copy.deepcopy(header)
    for part in _parts(header):
        _keep_potential(part, drops_neighbours=True)
        if part["_target_"] == _CAUSAL_LM:
            part.update(VALUES_OF_FORMAT_1[_CAUSAL_LM] | part)
        if part["_target_"] == _ESFM:
            part.setdefault("ensemble", "fixed")
        if part["_target_"] in (_ESFM, "runner.domains.weather.Forecaster"):
            for source in part.get("sources", {}).values():
                source["reading"] = source.get("reading", {}) | {"conventions": False}
        if part["_target_"] == "runner.domains.pde.Normalised" and part["network"].get("grid_axes") == 0:
            part.setdefault("location", "points")  # Format 1 read no cell data.
    return _with_own_mace_options(header)


def _keep_cycled_momentum(config: Content) -> None:
    """In format 1, the one-cycle schedule overwrote β₁ even if the optimizer's config gave it."""
    optimizer = config.get("optimizer") or {}
    if str(optimizer.get("_target_")).startswith("runner."):
        is_given = optimizer.get("adam_beta1", 0.9) != 0.9
    else:
        names = (str(key) for part in _parts(optimizer) for key in part)
        is_given = any(re.fullmatch(r"(adam_)?(betas|b(eta)?_?1)|momentum", name) for name in names)
    groups = config.get("training", {}).get("parameter_groups", [])
    for schedule in [config.get("schedule"), *(group.get("schedule") for group in groups)]:
        if is_given and schedule and schedule.get("cycle_momentum") is True:
            schedule["cycle_momentum"] = "always"


def _keep_meaning_of_architecture(config: Content) -> None:
    """Changes a config with `init.architecture=true` in place, so that it gives the model that it gave."""
    base = config.get("model", {})
    models = [base, *(task.get("model", {}) for task in config.get("tasks", {}).values())]
    targets = [(base | model).get("_target_") for model in models]
    # With tasks, the top-level model is only what theirs are merged over.
    if set(targets[1:] or targets) == {_MACE}:
        config["init"]["architecture"] = False  # Format 1 ignored it for MACE.
    if _is_of_first_release(config):
        # A dropout rate of 0 then gave way to the pretrained model's, which is what null means today.
        for model, target in zip(models, targets, strict=True):
            if target == "runner.domains.pde.Transolver" and model.get("dropout") == 0:
                model["dropout"] = None


def _with_own_mace_options(header: Content) -> Content:
    """Gives each MACE's pretrained model the options that were trained with, as format 1 did."""
    recipe, origins = header["recipe"], dict(header["origins"])
    for name, origin in header["origins"].items():
        network = (recipe["tasks"][name] if name else recipe).get("network")
        if isinstance(network, dict) and network.get("_target_") == _MACE:
            origins[name] = origin | {"network": network}
    return header | {"origins": origins}


def _manifest_to_2(manifest: Content) -> Content:
    content = manifest["content"] | {"model": _header_to_2(manifest["content"]["model"])}
    # A checkpoint without a copy of the provenance knows only how many amendments have had their effect.
    done = {"step": 0, "reset_optimizer": False, "restart_data": False, "extend_to": None}
    provenance = {"amendments": [done] * content["state"]["num_amendments"]}
    return {"frozen": {}, **manifest, "content": {"provenance": provenance, **content}}


def _model_to_2(header: Content) -> Content:
    """Upgrades a model file's header. A checksum of None means that the file was written without one."""
    return {"sha256": None, "has_final_bias": False, **_header_to_2(header)}


def _provenance_to_2(record: Content) -> Content:
    return {key: value for key, value in record.items() if key != "presets"}


STEPS: list[Step] = [
    {
        "config": _config_to_2,
        "manifest": _manifest_to_2,
        "model": _model_to_2,
        "provenance": _provenance_to_2,
    },
]
"""The first step leads from format 1 to format 2, the second from 2 to 3, and so on."""

FORMAT = len(STEPS) + 1
"""The format that this release writes."""


def refuse_unknown_format(version: object, source: object) -> None:
    """Raises an `InputError` that names `source`, unless this release can read the format `version`."""
    if type(version) is not int or version < 1:
        raise InputError(f"{source} has format {version!r}, which no release has written. Restore the file.")
    if version > FORMAT:
        raise InputError(
            f"{source} has format {version}, but this version of runner reads formats up to {FORMAT}. "
            "Upgrade runner."
        )


def format_of(content: Mapping[str, Any]) -> Any:
    """Returns the format that a stored file names. A config of format 1 names none."""
    return content.get("format", 1)


def upgraded(kind: Kind, content: Mapping[str, Any], source: object) -> Content:
    """Returns the content of a stored file in today's format, without its key `format`.

    `source` names the file in errors.
    """
    version = format_of(content)
    result = {key: value for key, value in content.items() if key != "format"}
    refuse_unknown_format(version, source)
    for step in STEPS[version - 1 :]:
        if kind in step:
            result = step[kind](result)
    return result


def upgraded_if_saved(config: Mapping[str, Any]) -> Content:
    """Upgrades a config that a user hands over, if it is the content of a run's `config.yaml`."""
    is_saved = "format" in config or _is_of_first_release(config)
    return upgraded("config", config, "The config") if is_saved else dict(config)
