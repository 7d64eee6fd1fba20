"""Defines the optional methods of a task for fine-tuning and for multi-task training."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from runner.config.binding import with_unbound_options
from runner.config.options import OptionError
from runner.contracts.values import Recipe

if TYPE_CHECKING:
    from runner.contracts.task import Task


@dataclass(frozen=True)
class Member:
    """Describes one task of a multi-task run to the others. See `Task.join`."""

    task: "Task"
    """The task itself."""
    model: Recipe
    """The task's model config, as `prepare` will get it."""
    probability: float
    """The probability that a step trains this task."""


class FineTuning:
    """Holds the optional methods of `Task` that deal with pretrained models and with other tasks."""

    has_output_bias = False
    """Whether the model has an output bias that `fit_bias` can set and change."""

    def read_foreign(self, content: Any) -> tuple[Recipe, dict[str, Tensor]] | None:
        """Converts a checkpoint of another training program, for `init_from`.

        `content` is what `torch.load` has returned, which under `init.trust` may be any object. The result is
        the model's recipe and its weights by name, or None if the task does not know the format.
        """
        return None

    def continue_from(self, model: Recipe, origin: Recipe, keep_architecture: bool) -> Recipe:
        """Returns the model config for `prepare`, in a run that starts from a pretrained model.

        Sizes that the data would normally decide must follow `origin` wherever its weights depend on them.

        Args:
            model: The model config of this run.
            origin: The recipe of the pretrained model, as its own `prepare` returned it.
            keep_architecture: The value of `init.architecture`. If true, the options that the weights depend
                on are to be taken from `origin`.
        """
        return with_unbound_options(origin, model) if keep_architecture else model

    def pin_sizes(self, model: Recipe, saved: Recipe) -> Recipe:
        """Returns the model config for `prepare`, when a trained model with the recipe `saved` is evaluated.

        Sizes that depend on the held-out data must stay as they are in `saved`, since that data may be new.
        """
        return model

    def join(self, name: str, members: Mapping[str, Member], shared: Sequence[str]) -> None:
        """Tells the task about all tasks of a multi-task run, before `prepare` is called on any of them.

        Args:
            name: This task's name.
            members: All tasks by name, including this one.
            shared: The paths of the shared modules. Every task must give them the same sizes and buffers.
        """

    def load_pretrained(self, model: nn.Module) -> None:
        """Loads the pretrained weights that the model's own options name, such as a published checkpoint.

        It is called after `initialise`, and only at a run's first start. Copy the weights with `load_lazily`.
        """

    def adapt_weights(
        self, weights: dict[str, Tensor], origin: Recipe, model: nn.Module
    ) -> dict[str, Tensor]:
        """Returns the `weights` of a pretrained model with the recipe `origin`, converted to fit `model`.

        Use it to reorder or extend tables whose rows have names, such as one row for each atom type. A row
        that the pretrained model lacks keeps its value in `model`.
        """
        return weights

    def changed_options(self, origin: Recipe, loaded: Collection[str]) -> Mapping[str, tuple[Any, Any]]:
        """Returns the old and new value of each model option whose change `adapt_weights` cannot make up for.

        `init_from` refuses a change to any option that a `loaded` tensor depends on, unless that option is
        declared as `adapted`. Use this method to name further changes that it must refuse. The keys of the
        result are the options' dotted names within `model`.
        """
        return {}

    def start_bias(self, model: nn.Module, mode: str, fresh: Collection[str] | None) -> None:
        """Applies `init.bias`, whose value is `mode`, at a run's first start. By default it calls `fit_bias`.

        `fresh` has the names of the tensors that were not loaded from `init_from`, and is None without that
        key. Override this method if a model can bring trained weights of its own.
        """
        if mode == "keep" and fresh is None:
            raise OptionError("init.bias", mode, "a new model has no bias to keep. Give init_from.")
        if mode in ("set", "change") or (mode == "auto" and fresh is not None):
            self.fit_bias(model, mode, fresh or ())

    def fit_bias(self, model: nn.Module, mode: str, fresh: Collection[str] = ()) -> None:
        """Fits the model's output bias to the training data, for `init.bias` and `training.final_bias`.

        Args:
            model: The whole, unsharded model. The fit runs on its device.
            mode: "set" fits the bias to the labels, and "change" shifts it to fit the model's errors. "auto"
                is given after `init_from`, and leaves the choice to the task.
            fresh: The names of the tensors that were not loaded from `init_from`.
        """
