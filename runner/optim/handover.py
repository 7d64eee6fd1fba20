"""Passes a custom optimizer's state on to one that was built with other arguments, as a fork needs.

A checkpoint holds all that such an optimizer has, including what its constructor made of the arguments.
Restoring it would bring the old arguments back. So three optimizers are compared, as in a three-way merge:
the old one as it was built, the old one as it was saved, and the new one as it was built. What training has
changed comes from the checkpoint, and what the arguments have changed from the new optimizer.
"""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from runner.base.errors import InputError
from runner.optim.saved_state import HeldOptimizer
from runner.optim.state_tree.merging import TreeConflict, merge_changes
from runner.optim.state_tree.reader import StateReader


def needs_reset(reason: str) -> InputError:
    """Returns the error for a fork that cannot use its parent's optimizer state."""
    return InputError(
        f"The fork cannot continue with its parent's optimizer state: {reason}. "
        "Add resume.reset_optimizer=true to begin with an empty state."
    )


def hand_over(
    old: HeldOptimizer,
    saved: Mapping[str, Tensor],
    new: HeldOptimizer,
    schedule: Callable[[torch.optim.Optimizer], None] = lambda optimizer: None,
) -> None:
    """Gives `new` the state that an optimizer like `old` has `saved`. Both are newly built, on one model.

    `schedule` sets the entries of the parameter groups that the old run's schedules have set in each step.
    """
    built, built_anew = old.written(), new.written()
    first_tensors = {key: tensor.clone() for key, (_, tensor) in built.tensors.items()}
    first_groups = [dict(group) for group in old.optimizer.param_groups]
    schedule(old.optimizer)
    scheduled = [
        {key: value for key, value in first.items() if key == "lr" or group[key] is not value}
        for first, group in zip(first_groups, old.optimizer.param_groups, strict=True)
    ]
    old.restore(saved)
    for group, entries in zip(old.optimizer.param_groups, scheduled, strict=True):
        group.update(entries)
    trained = old.written()
    tensors = {key: tensor for key, (_, tensor) in (built_anew.tensors | trained.tensors).items()}
    try:
        tree = merge_changes(built.tree, trained.tree, built_anew.tree)
        for key, first in first_tensors.items():
            if key in built_anew.tensors and not torch.equal(first, anew := built_anew.tensors[key][1]):
                if not torch.equal(first, tensors[key]):
                    raise TreeConflict(key)
                tensors[key] = anew
    except TreeConflict as conflict:
        name = str(conflict).lstrip(".")
        raise needs_reset(f"the changed keys decide how {name} begins, which training has changed") from None
    StateReader(new.parameters, lambda key, owner: tensors[key].clone()).restore(tree, new.optimizer)
