"""Lists and runs the commands, such as `python -m runner resume RUN`. Training needs no command name."""

import importlib
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from runner.base.errors import InputError
from runner.cli import help_text, overrides
from runner.experiment.launcher import Launcher


@dataclass(frozen=True, kw_only=True)
class Command:
    """Describes a command. The function of the same name carries it out, and returns the exit status.

    The function takes the path or paths, the parsed `key=value` arguments and the `Launcher`. If the command
    has no paths, it takes the unparsed arguments and the `Launcher`.
    """

    module: str
    """The module of `runner.cli` that has the function. It is imported on use, so that start-up is quick."""
    paths: Literal["RUN", "RUN...", "INPUT", "NAME", ""]
    """The paths that the command takes, as its usage line shows them."""
    options: str | None
    """The name of the command's `Options` class in that module."""
    summary: str
    """One line for the list of commands in `python -m runner --help`."""
    details: str
    """The paragraph that follows the summary in the command's own `--help`."""
    examples: tuple[str, ...]
    """The arguments of typical calls."""
    verbatim: tuple[str, ...] = ()
    """The keys whose values reach the function as they were typed, and not through Hydra's grammar."""

    def usage(self, name: str) -> str:
        """Returns the usage line of this command, which is called `name`."""
        parts = ["python -m runner", name, self.paths, self.options and "[key=value ...]"]
        return " ".join(filter(None, parts))


COMMANDS = {
    "new": Command(
        module="new",
        paths="NAME",
        options=None,
        summary="Creates a small project of your own in the folder NAME.",
        details="The project has a plain PyTorch model, a dataset, a metric, an experiment and a sweep. It "
        "runs as it is, so you can replace one part at a time. No existing file is overwritten.",
        examples=("my_project",),
    ),
    "inspect": Command(
        module="inspect",
        paths="",
        options="InspectOptions",
        summary="Shows the data of an experiment, without training.",
        details="Give it the keys that you would train with. It prints the sizes, units, ranges and outliers "
        "of each split, and draws histograms.",
        examples=("experiment=burgers", "data=fields data.train=train.npz samples=100"),
    ),
    "check": Command(
        module="check",
        paths="",
        options="CheckOptions",
        summary="Tests that an experiment trains, resumes and loads correctly.",
        details="Give it the keys that you would train with, before you start a long job. It trains for a "
        "few steps in several ways, and tests that micro-batches, several processes, resuming, loading the "
        "model file and the choice of device do not change the result. The exit status is 1 if a test fails.",
        examples=("training.processes=2 training.zero_stage=3", "experiment=burgers 'skip=[ranks]'"),
    ),
    "tune": Command(
        module="tune",
        paths="",
        options="TuneOptions",
        summary="Finds the fastest parallel layout that fits in memory.",
        details="Give it the keys that you would train with. It times a few steps with the most promising "
        "combinations of ZeRO stage, micro-batch size, activation checkpointing and model parallelism, on "
        "this machine. Keys that you give stay fixed. The last line of the output has the keys of the "
        "fastest trial: add them to your training command. It does not tune hyperparameters; a sweep does.",
        examples=("training.processes=2 memory_gb=8",),
    ),
    "resume": Command(
        module="resume",
        paths="RUN",
        options="CodeChoice",
        summary="Continues a stopped run, or all unfinished jobs of a sweep.",
        details="RUN is a run directory or the folder of a sweep. Training continues from the newest "
        "checkpoint, with the saved config. You may change keys that do not affect the result, such as "
        "training.processes. resume.extend_to=STEPS makes a run longer. To change other keys, use fork.",
        examples=("runs/a", "runs/a resume.extend_to=3000"),
    ),
    "fork": Command(
        module="fork",
        paths="RUN",
        options="ForkOptions",
        summary="Starts a new run from a checkpoint of another, with changed keys.",
        details="The new run takes the weights, the optimizer state and the position in the data from RUN, "
        "which stays as it is. Give the config keys that you want to change. run_dir names the new run's "
        "folder, by default a new one under outputs/.",
        examples=("runs/a step=1000 schedule.start_lr=3e-4 run_dir=runs/lower", "runs/a cooldown=200"),
    ),
    "reproduce": Command(
        module="reproduce",
        paths="RUN",
        options="CodeChoice",
        summary="Trains a run again from its saved config, and compares the results.",
        details="It compares all weights and final metrics bit for bit, and lists the package versions, data "
        "and parallel layouts that differ. The exit status is 1 if the results differ. run_dir names the new "
        "run's folder, by default a new one under outputs/.",
        examples=("runs/a run_dir=runs/again",),
    ),
    "evaluate": Command(
        module="inference",
        paths="RUN",
        options="EvaluateOptions",
        summary="Computes the validation or test metrics of a trained model.",
        details="RUN is a run directory or a model file. The last line of the output has the metrics as "
        "JSON. To evaluate on other files, give data.val=PATH, or data.path=PATH for weather.",
        examples=("runs/a", "runs/a weights=best split=test"),
    ),
    "predict": Command(
        module="inference",
        paths="RUN...",
        options="PredictOptions",
        summary="Writes a trained model's predictions to files.",
        details="RUN is a run directory or a model file. The inputs are the run's validation data. For other "
        "files, give data.val=PATH, or data.path=PATH for weather. The file format depends on the domain. "
        "Several interatomic potentials form a committee, whose disagreement is reported too.",
        examples=("runs/a", "runs/a data.val=new.npz output=predictions"),
    ),
    "generate": Command(
        module="generate",
        paths="RUN",
        options="GenerateOptions",
        summary="Prints a language model's answer to a prompt.",
        details="RUN is a run directory or a model file. Decoding is greedy. The prompt is taken as you type "
        "it, so it needs only the shell's quotes. The answer goes to standard output, and all other messages "
        "go to standard error.",
        examples=("runs/a 'prompt=What is a neural operator?'", "runs/a 'prompt=What is this?' image=a.png"),
        verbatim=("prompt", "system", "image"),
    ),
    "export": Command(
        module="inference",
        paths="RUN...",
        options="ExportOptions",
        summary="Writes a trained model in a form that works without its run.",
        details="RUN is a run directory or a model file. The last line of the output is the path of the "
        "result. Several interatomic potentials can be exported together, as a committee for LAMMPS.",
        examples=("runs/a output=model.safetensors", "runs/a weights=best format=onnx"),
    ),
    "compare": Command(
        module="compare",
        paths="RUN...",
        options="CompareOptions",
        summary="Ranks runs by their validation metric, and plots their learning curves.",
        details="Each RUN is a run directory, or a folder with runs at any depth. Runs that differ only in "
        "their seed are averaged into one line. The first columns show the config keys that differ.",
        examples=("outputs", "runs/sweep top=5 where=optimizer:AdamW", "runs format=csv plot=false"),
    ),
    "clean": Command(
        module="clean",
        paths="RUN...",
        options="CleanOptions",
        summary="Frees disk space: removes old checkpoints and caches of finished runs.",
        details="Each RUN is a run directory, or a folder with runs at any depth. The command only lists the "
        "files until you add yes=true. It never removes a model file, or anything of an unfinished run.",
        examples=("outputs", "outputs yes=true"),
    ),
    "convert": Command(
        module="convert",
        paths="INPUT",
        options="ConvertOptions",
        summary="Converts a DeePMD-kit input file into an experiment file.",
        details="INPUT is the JSON or YAML file that you would give to dp train. The command lists the "
        "settings that it cannot convert, and prints the command that trains the new experiment.",
        examples=("input.json",),
    ),
}


def run_command(name: str, arguments: list[str], launcher: Launcher) -> int:
    """Runs a command, or prints its help, and returns the exit status."""
    command = COMMANDS[name]
    module = importlib.import_module(f"runner.cli.{command.module}")
    program = f"python -m runner {name}"
    usage = command.usage(name)
    if {"-h", "--help"} & set(arguments):
        options = getattr(module, command.options) if command.options else None
        examples = [f"{program} {example}" for example in command.examples]
        print(help_text.command_help(usage, [command.summary, command.details], options, examples))
        return 0
    function = getattr(module, name)
    if not command.paths:
        return function(arguments, launcher)
    texts, arguments = overrides.split_verbatim(command.verbatim, arguments)
    takes_several = command.paths.endswith("...")
    given = [each for index, each in enumerate(arguments) if _is_path(each, index == 0, takes_several)]
    if not given or (len(given) > 1 and not takes_several):
        problem = f"takes one path, but got {', '.join(given)}" if given else "needs a path"
        raise InputError(f"{name} {problem}. Usage: {usage}\nSee `{program} --help`.")
    paths = [Path(each).expanduser().resolve() for each in given]
    keys = overrides.parse([argument for argument in arguments if argument not in given])
    return function(paths if takes_several else paths[0], keys | texts, launcher)


def _is_path(argument: str, is_first: bool, takes_several: bool) -> bool:
    """Tells a path from an override. A folder's name may hold an equals sign, or begin with a tilde."""
    deletes_a_key = not is_first and argument.startswith("~") and "/" not in argument
    if "=" not in argument and not deletes_a_key:
        return True
    return Path(argument).exists() and (is_first or takes_several)
