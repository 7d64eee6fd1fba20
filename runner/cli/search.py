"""Makes a search follow the direction of the runs' objective.

Optuna fixes its direction before the first trial, but a task may tell the direction only once it is built.
A search that minimises is therefore told the negative of an objective that is to be maximised.
"""

from pathlib import Path
from typing import Any

import yaml

from runner.base.errors import InputError, report
from runner.store.files import write_atomically
from runner.store.stored_run import StoredRun, runs_in

_DIRECTIONS = {"min": "minimize", "max": "maximize"}


def _direction(hydra_config: Any) -> str | None:
    """Returns the direction of a sweeper that has one."""
    direction = hydra_config.sweeper.get("direction")
    return getattr(direction, "name", direction)


def _is_negated(summary: dict[str, Any], hydra_config: Any) -> bool:
    return summary.get("objective_mode") == "max" and _direction(hydra_config) == "minimize"


def refuse_other_direction(mode: str | None, hydra_config: Any) -> None:
    """Ends the search if the user has given it a direction in which it would look for the worst trial."""
    direction = _direction(hydra_config)
    is_typed = any("hydra.sweeper.direction=" in each for each in hydra_config.overrides.hydra)
    is_given = direction == "maximize" or (direction == "minimize" and is_typed)
    if is_given and mode in _DIRECTIONS and direction != _DIRECTIONS[mode]:
        problem = f"hydra.sweeper.direction={direction}: the runs' objective is to {_DIRECTIONS[mode]}."
        cure = (
            "Leave the direction out, since a search follows the objective. To reverse the objective, set "
            "best.mode."
        )
        raise SystemExit(report(InputError(f"{problem} {cure}")))


def for_sweeper(objective: float | None, trial: StoredRun, hydra_config: Any) -> float | None:
    """Returns the value that the sweeper is told for a trial: that of its best model, if it keeps one."""
    summary = trial.summary
    if objective is not None and _direction(hydra_config) and (ranking := summary.get("best")):
        objective = ranking[0]["score"]
    refuse_other_direction(summary.get("objective_mode"), hydra_config)
    return -objective if objective is not None and _is_negated(summary, hydra_config) else objective


def correct_results(hydra_config: Any) -> None:
    """Writes the true value of the best trial into `optimization_results.yaml`, if that was negated."""
    folder = Path(hydra_config.sweep.dir)
    path = folder / "optimization_results.yaml"
    if path.exists() and any(_is_negated(trial.summary, hydra_config) for trial in runs_in(folder)):
        results = yaml.safe_load(path.read_bytes())
        results["best_value"] = -results["best_value"]
        write_atomically(path, yaml.safe_dump(results, sort_keys=False).encode())
        print(f"The objective was maximised, by minimising its negative. Best value: {results['best_value']}")
