"""What a task may add to starting from saved weights, and to training beside other tasks."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from runner.config.binding import with_free_options
from runner.contracts.values import Recipe

if TYPE_CHECKING:
    from runner.contracts.task import Task


@dataclass(frozen=True)
class Member:
    """One of several tasks."""

    task: "Task"
    model: Recipe
    """Its config, as `prepare` will get it."""
    probability: float


class FineTuning:
    """The order of the calls, each made only where it applies, with those of `Task` in brackets:

    `read_foreign`, `continue_from`, `pin_sizes`, `join`, (`prepare`), (`initialise`), `load_pretrained`,
    `adapt_weights`, `fit_bias`. A run that continues from a checkpoint skips the first and the last three.
    """

    has_output_bias = False
    """Whether `fit_bias` can set and change one."""

    def read_foreign(self, content: Any) -> tuple[Recipe, dict[str, Tensor]] | None:
        """The recipe and weights in what `torch.load` gave for another trainer's checkpoint, if it is one."""
        return None

    def continue_from(self, model: Recipe, origin: Recipe, keep_architecture: bool) -> Recipe:
        """The model config to `prepare`, given the recipe, from `prepare`, of the model it will start from.

        Sizes that the data would decide must follow `origin` wherever its weights depend on them.
        """
        return with_free_options(origin, model) if keep_architecture else model

    def pin_sizes(self, model: Recipe, saved: Recipe) -> Recipe:
        """The model config for scoring a saved model: sizes that held-out data decides stay as saved."""
        return model

    def join(self, name: str, members: Mapping[str, Member], shared: Sequence[str]) -> None:
        """Among several tasks, comes before any `prepare`, with all of them, this one included.

        The modules at the paths `shared` must get the same sizes and buffers from every task.
        """

    def load_pretrained(self, model: nn.Module) -> None:
        """Loads weights that the model's own options name: after `initialise`, at a first start only."""

    def adapt_weights(
        self, weights: dict[str, Tensor], origin: Recipe, model: nn.Module
    ) -> dict[str, Tensor]:
        """Re-indexes the tables of `origin`'s weights by name. New entries keep their values in `model`."""
        return weights

    def fit_bias(self, model: nn.Module, mode: str, fresh: Collection[str] = ()) -> None:
        """Fits the output bias of a whole, unsharded model to the training data, on the model's device.

        `set` fits the labels, and `change` what the model misses of them. `auto` follows `init_from`, where
        `fresh` names the tensors that were not loaded.
        """
