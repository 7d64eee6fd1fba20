"""Checks a composed config, as plain data, before any work starts."""

import inspect
import re
import shlex
from collections.abc import Iterator, Mapping
from operator import attrgetter
from pathlib import Path
from typing import Any

from runner.base.errors import InputError, suggest
from runner.base.secrets import REFERENCE, without_secrets, written_secrets
from runner.config.options import OptionError, Options, children
from runner.config.recipes import arguments_of, flatten, is_recipe, locate, options_class
from runner.config.schedulers import is_torch_scheduler, split_start_lr
from runner.config.settings import Settings

MISSING_HEADER = "An experiment file must begin with the line `# @package _global_`."


def check_config(config: Mapping[str, Any]) -> Settings:
    """Checks a whole config, and returns its settings with all defaults filled in and all paths absolute.

    Raises an `InputError` that names the key of the first mistake.
    """
    if "experiment" in config:
        raise InputError(MISSING_HEADER)
    settings = Settings.parse(_complete(Settings, config))
    for name in ("model", "optimizer", "schedule"):
        _require_recipe(name, getattr(settings, name))
    for name, task in settings.each_task().items():
        prefix = f"tasks.{name}." if name else ""
        _require_recipe(f"{prefix}data", task.data)
        if task.loss is not None:
            _require_recipe(f"{prefix}loss", task.loss)
        _check_kinds(_complete_within(f"{prefix}model", task.model, is_part=True), task.loss, task.data)
    optimizer = settings.optimizer
    if declared := options_class(optimizer["_target_"]):
        declared.parse(arguments_of(optimizer)).check_with(settings)
    elif "lr" in optimizer:
        raise OptionError(
            "optimizer.lr",
            optimizer["lr"],
            "the schedule sets the learning rate. Give schedule.start_lr instead.",
        )
    return settings


def _require_recipe(key: str, part: Any) -> None:
    if not is_recipe(part):
        raise OptionError(
            key,
            part,
            "needs a _target_ that names its class. Give one, or choose a built-in option; --help lists "
            "them.",
        )


def _complete(declared: type[Options], values: Mapping[str, Any]) -> dict[str, Any]:
    """Checks `values` against an options class, and returns them with all defaults filled in."""
    return _complete_options(declared.parse(values))


def _complete_options(options: Options) -> dict[str, Any]:
    """Returns `options` as plain data, with absolute paths and with the defaults of nested parts."""
    completed = {}
    for key, (_, rules) in options.declared().items():
        value = getattr(options, key)
        if rules.path:
            value = _absolute(key, value, rules.machine)
        completed[key] = _complete_within(key, value, rules.part)
    return completed


def _complete_within(key: object, value: Any, is_part: bool) -> Any:
    """Completes the value of `key`, and adds `key` to the dotted name in any error that it causes.

    A mapping with a `_target_` is checked as a recipe only if its option `is_part`.
    """
    try:
        if isinstance(value, Options):
            return _complete_options(value)
        if is_part and is_recipe(value):
            return complete_part(value)
        if isinstance(value, Mapping):
            return {name: _complete_within(name, item, is_part) for name, item in value.items()}
        if isinstance(value, list):
            return [_complete_within(index, item, is_part) for index, item in enumerate(value)]
    except OptionError as error:
        raise error.within(str(key)) from None
    if isinstance(value, str) and value == "???":
        raise OptionError(str(key), value, "a value is required.")
    return value


def complete_part(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """Checks the arguments of a recipe, and returns it with the defaults that its options class declares."""
    target, arguments = str(recipe["_target_"]), arguments_of(recipe)
    if declared := options_class(target):
        return {**recipe, **_complete(declared, arguments)}
    if is_torch_scheduler(recipe):
        recipe, start_lr = split_start_lr(recipe)
        _check_signature(target, arguments_of(recipe))
        return {**recipe, "start_lr": start_lr}
    _check_signature(target, arguments)
    return {key: _complete_within(key, value, is_part=True) for key, value in recipe.items()}


def _check_signature(target: str, arguments: Mapping[str, Any]) -> None:
    """Refuses arguments that are not in the signature of `target`, which has no options class."""
    try:
        parameters = inspect.signature(locate(target)).parameters
    except TypeError:
        raise OptionError("_target_", target, "is not a class or a function.") from None
    except ValueError:  # Compiled code need not have a signature.
        return
    if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters.values()):
        for key, value in arguments.items():
            if key not in parameters:
                raise OptionError(key, value, f"{target} has no such argument. {suggest(key, parameters)}")


def _absolute(key: str, value: Any, is_data: bool) -> Any:
    """Makes a path, or each path in a list or mapping, absolute. URLs stay as they are."""
    if isinstance(value, list):
        return [_absolute(key, item, is_data) for item in value]
    if isinstance(value, dict):
        return {name: _absolute(key, item, is_data) for name, item in value.items()}
    if value == "":
        raise OptionError(key, "''", "the path is empty.")
    if not isinstance(value, str) or "://" in value or REFERENCE.match(value):
        return value
    path = Path(value).expanduser()
    target = path.resolve()
    # A data file's suffix tells its format, so keep a link whose target (in a cache, say) lacks that suffix.
    if is_data and path.suffix and path.suffix != target.suffix:
        return str(path.parent.resolve() / path.name)
    return str(target)


def _kinds(recipe: Any) -> tuple[str, ...]:
    """Returns the kinds of data that a part declares, or () if it declares none."""
    declared = options_class(recipe["_target_"]) if is_recipe(recipe) else None
    return declared.kinds if declared else ()


def _check_kinds(model: Mapping[str, Any], loss: Any, data: Mapping[str, Any]) -> None:
    """Refuses a model or loss that is meant for another kind of data, and a missing loss."""
    mixed = data.get("sources")
    sources = mixed.values() if isinstance(mixed, Mapping) else [data]
    for source in sources:
        is_built_in = is_recipe(source) and source["_target_"].startswith("runner.")
        if loss is None and is_built_in and (options_class(source["_target_"]) or Options).needs_loss:
            raise OptionError("loss", None, "this data needs one. Choose a loss with loss=NAME.")
        for kind in _kinds(source):
            for name, part in (("model", model), ("loss", loss)):
                if _kinds(part) and kind not in _kinds(part):
                    raise InputError(
                        f"{name}={part['_target_']} is for {' or '.join(_kinds(part))} data, but "
                        f"data={source['_target_']} gives {kind} data. Choose another {name}, or start "
                        "from the experiment of that field (experiment=NAME; --help lists them)."
                    )


def experiment_values(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the values of a checked config that affect the result, by dotted key. Machine keys do not."""
    keys = {
        key: without_secrets(value, key)  # Another password gives access to the same experiment.
        for key, value, rules in flatten(config, Settings)
        if not (rules and rules.machine)
    }
    # These machine keys affect the result once validation stops the run early, or chooses its best models.
    if keys.get("best.patience") is not None:
        keys["validation.every_steps"] = config["validation"]["every_steps"]
    if keys.get("best.patience") is not None or keys.get("best.keep"):
        keys |= {f"validation.{key}": config["validation"][key] for key in ("max_samples", "limit")}
    return keys


def refuse_secrets_in_models(config: Mapping[str, Any]) -> None:
    """Refuses a password or token that is written out in a model's options, since model files hold those."""
    for key in written_secrets(config):
        if re.match(r"(tasks\.[^.]+\.)?model\.", key):
            raise InputError(
                f"{key} holds a password or token, which every model file would store. Put the secret into "
                "an environment variable, and write ${oc.env:NAME} in its place."
            )


def idle_warnings(value: Any, key: str = "") -> Iterator[str]:
    """Yields a warning for each option that is set but has no effect.

    `value` is an `Options` object, or plain data with recipes in it. `key` is a prefix for their keys.
    """
    declared = options_class(value["_target_"]) if is_recipe(value) else None
    options = declared.parse(arguments_of(value)) if declared else value
    if isinstance(options, Options):
        defaults = {name: default for name, default, _ in flatten({}, type(options))}
        for name, need in options.idle_with_sections().items():
            given = attrgetter(name)(options)
            if given not in (None, defaults.get(name)):
                yield f"{key}{name}={given} has no effect: it needs {need}."
    for place, item in children(value):
        yield from idle_warnings(item, f"{key}{place}.")


def resume_command(run_dir: object) -> str:
    """Returns the shell command that continues a run."""
    return shlex.join(["python", "-m", "runner", "resume", str(run_dir)])


def differences_of_experiments(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[str]:
    """Returns a line for each experiment key in which a run's checked config and a later one differ."""
    old, new = experiment_values(first), experiment_values(second)
    return [
        f"  {key}: {old.get(key, 'absent')} in the run, now {new.get(key, 'absent')}"
        for key in old | new
        if old.get(key) != new.get(key)
    ]


def refuse_changes(saved: Mapping[str, Any], settings: Settings) -> None:
    """Raises an `InputError` if `settings` and the `saved` config of a run differ in any experiment key."""
    config = settings.as_dict()
    if saved == config:
        return
    if changes := differences_of_experiments(check_config(saved).as_dict(), config):
        raise InputError(
            "\n".join([f"{settings.run_dir} holds another experiment. These keys differ:", *changes])
            + f"\nTo continue that run with the values that it began with: {resume_command(settings.run_dir)}"
            + "\nTo train it longer, add resume.extend_to=STEPS. For a new experiment, use another run_dir."
        )
