"""Declares the config keys that say what a run starts from: `init`, `resume` and `fork`."""

from typing import Literal

from runner.config.options import OptionError, Options, option

Weights = Literal["last", "best", "ema", "best_ema"]


class Init(Options):
    """Holds the keys under `init`, which say how the pretrained model in `init_from` is loaded."""

    weights: Weights = option(
        "last", "Chooses which weights to start from, if `init_from` is a run directory."
    )
    branch: str | None = option(
        None, "Chooses which task's model to start from, if the pretrained model has several tasks."
    )
    architecture: bool = option(
        False,
        "Takes the architecture from the pretrained model: all options that its weights depend on replace "
        "those under `model`.",
    )
    trust: bool = option(
        False,
        "Lets `init_from` be a pickle, such as a model file of MACE. Loading a pickle can run any code.",
        machine=True,
    )
    strict: bool = option(
        True,
        "Refuses tensors that are missing, unused or of the wrong shape. With false, lists them and "
        "continues.",
    )
    fresh: list[str] = option(
        [], "Leaves the tensors that match these name patterns newly initialised, such as those of a head."
    )
    may_change: list[str] | None = option(
        None,
        "Lists the model options, such as `model.act`, that may differ from the pretrained model's "
        "although its weights depend on them. Model options that you give on the command line are added "
        "automatically.",
        machine=True,
    )
    bias: Literal["auto", "keep", "set", "change"] = option(
        "auto",
        "Fits the output bias to the new data: `set` fits the labels, and `change` the model's errors. "
        "`keep` fits nothing. `auto` is `change` for a pretrained head or a custom potential, and `set` for "
        "a new head. Unlike the other keys here, it also applies without `init_from`.",
    )


class Resume(Options):
    """Holds the keys under `resume`: deliberate changes to a run that has already started."""

    reset_optimizer: bool = option(False, "Discards the optimizer's state at the step where the run resumes.")
    restart_data: bool = option(
        False, "Restarts the order of the data from its beginning, at the step where the run resumes."
    )
    extend_to: int | None = option(
        None,
        "Extends the run to this total number of steps, and stretches the schedule to that length.",
        minimum=1,
    )


class Fork(Options):
    """Holds the keys under `fork`, in which the command `fork` records where a run has branched off."""

    parent: str | None = option(None, "Names the run that this one was forked from.", machine=True)
    step: int | None = option(
        None, "Gives the step of the parent's checkpoint. It is null in a run that is no fork.", minimum=0
    )
    cooldown: int | None = option(
        None, "Lowers the learning rate linearly to zero over this many steps.", minimum=1
    )
    reset_optimizer: bool = option(False, "Says that the fork began without the parent's optimizer state.")
    restart_data: bool = option(False, "Says that the fork began the order of the data anew.")
    new_length: bool = option(
        False, "Says that the fork was given its own length, which replaces any extension of the parent."
    )
    first_seed: int | None = option(
        None, "Gives the seed that the model was built with, if a fork has changed `seed`.", minimum=0
    )
    before: list[str] = option([], "Lists the parent's values of the keys that the fork has changed.")

    def check(self) -> None:
        for key, value in self.as_dict().items():
            if self.step is None and value:
                raise OptionError(
                    key,
                    value,
                    "only the command `fork` sets this key. Leave it out, and use: python -m runner fork RUN",
                )
