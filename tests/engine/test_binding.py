"""An option that weights depend on is never changed unseen: under `shared`, or under `init_from`."""

import json
import typing
from types import NoneType

import pytest
import torch
import yaml
from torch import nn

import runner
from runner.cli import presets
from runner.config.check import check_config, idle_warnings
from runner.config.options import OptionError, section_class
from runner.config.overrides import merge_configs
from runner.config.recipes import arguments_of, options_class
from runner.contracts import Options, option
from runner.store.model_file import read_model
from tests.domains.pde.test_layouts import PRESETS as PAPER_PRESETS
from tests.domains.weather.harness import SMALL
from tests.support.parts import own
from tests.support.runs import QUIET, TINY_DARCY, cli, compose, train, weights

FIELDS = ["data.resolution=6", "data.num_train=3", "data.num_val=1"]
ATOMS = ["experiment=potential", "data.cells=1", "data.num_train=3", "data.num_val=1"]
ATOMS += ["model.rcut=3.2", "model.neuron=[4,8]", "model.fitting.neuron=[4,4]"]
WEATHER = ["experiment=weather", "data.num_latitudes=6", "data.num_train=3", "data.num_val=1"]
WEATHER += [f"model.{key}={value}" for key, value in SMALL.items() if key != "_target_"]
WEATHER += ["model.num_ensemble=2", "model.variable_aggregation=true"]
MODELS = {
    "transolver": ([*TINY_DARCY, *FIELDS], [["network.lift", "network.blocks"], ["network"]]),
    "fno": (["model=fno", "model.width=4", "model.modes=2", *FIELDS], [["network.layers"], ["network"]]),
    "se_a": (ATOMS, [["descriptor", "fitting.nets", "fitting.inputs"]]),
    "dpa1": ([*ATOMS, "model=dpa1_v2", "model.attn=4"], [["descriptor", "fitting.nets", "fitting.inputs"]]),
    "esfm": (WEATHER, [["encoder", "backbone", "decoder"]]),
}
OTHER_VALUES = {
    "type_map": ["Au", "Cu"],
    "sel": 44,
    "exclude_types": [["Cu", "Au"]],
    "pair_exclude_types": [["Cu", "Au"]],
    "atom_exclude_types": [0],
    "preset_out_bias": {"Cu": -1.0},
    "vacuum_energies": {"Cu": -1.0},
    "default_fparam": [0.5],
    "use_spin": [True, False],
    "structured_shape": [6, 6],
    "window_size": [2, 1, 2],
    "cases": ["a"],
}


def candidates(key, annotation, value):
    if key in OTHER_VALUES:
        return [OTHER_VALUES[key]]
    members = [m for m in typing.get_args(annotation) or [annotation] if m is not NoneType]
    choices = [each for member in members for each in typing.get_args(member) or [member]]
    if isinstance(value, list):
        return [[2 * each for each in value]]
    if bool in members:
        return [not value]
    if isinstance(value, int | float):
        return [2 * value or (1 if int in members else 0.25), value + 1]
    return [choice for choice in choices if isinstance(choice, str)] or [2, 0.5]


def changes(declared, values, model):
    """For each option that can change by itself, its key and the model keys that change it."""
    for key, (annotation, rules) in declared.declared().items():
        if section := section_class(annotation):
            inner = changes(section, values[key], lambda change, key=key: model({key: change}))
            yield from ((f"{key}.{name}", change) for name, change in inner)
        elif not rules.path:
            for value in (each for each in candidates(key, annotation, values[key]) if each != values[key]):
                try:
                    yield key, model({key: value})
                    break
                except OptionError:
                    continue


def two_tasks(config, shared, change):
    data = config.pop("data")
    tasks = {"a": {"data": data}, "b": {"data": data, "model": change}}
    return config | {"tasks": tasks, "shared": shared}


def prediction(model, name):
    if name == "esfm":
        generator = torch.Generator().manual_seed(0)
        shapes = {"2t": (2, 6, 12), "msl": (2, 6, 12), "t": (2, 2, 6, 12), "z": (2, 2, 6, 12)}
        shapes |= dict.fromkeys(model.normaliser("").form.static, (6, 12))
        fields = {key: torch.randn(shape, generator=generator).numpy() for key, shape in shapes.items()}
        return model.forecast(fields, "2001-03-01T06")
    if name in ("se_a", "dpa1"):
        return model.predict(["Cu", "Au", "Cu"], [[0, 0, 0], [2.2, 0, 0], [0, 2.4, 0.3]])
    return model(torch.linspace(3, 12, 36, dtype=torch.float64).view(1, 6, 6, 1))


def stirred(saved):
    """With random parameters, as a new block may be the identity whatever its options."""
    module, generator = saved.build().eval(), torch.Generator().manual_seed(0)
    for parameter in module.parameters():
        parameter.data += 0.2 * torch.randn(parameter.shape, generator=generator)
    return module


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "shared"), [(n, s) for n, (_, sets) in MODELS.items() for s in sets], ids=str
)
def test_any_option_changed_under_shared_is_refused_or_harmless(name, shared, tmp_path):
    keys = [*MODELS[name][0], "training.steps=0", "training.precision=fp64", "validation.sanity_batches=0"]
    given = compose(tmp_path, *keys)["model"]
    declared = options_class(given["_target_"])

    def valid(change):
        declared.parse(arguments_of(merge_configs(given, change)))
        return change

    outcomes = {}
    for key, change in changes(declared, given, valid):
        try:
            runner.run(two_tasks(compose(tmp_path / key, *keys), shared, change))
        except runner.InputError:
            outcomes[key] = "refused"
            continue
        saved = read_model(tmp_path / key)
        together, alone = stirred(saved).tasks["b"], saved.branch("b", "branch").build().eval()
        alone.load_state_dict(together.state_dict())
        torch.testing.assert_close(prediction(alone, name), prediction(together, name), msg=key)
        outcomes[key] = "harmless"
    assert set(outcomes.values()) == {"refused", "harmless"}
    untried = {key for key in declared.declared() if not any(each.startswith(key) for each in outcomes)}
    assert untried <= {"aurora_file", "aurora_hub", "sources", "tabulate", "tabulate_from", "grid_axes"}


def darcy_tasks(folder, shared, change):
    return two_tasks(compose(folder, *TINY_DARCY, "training.steps=1"), shared, change)


def test_a_conflict_names_the_task_the_option_and_the_module(tmp_path):
    with pytest.raises(
        runner.InputError, match=r"tasks\.b\.model\.act=tanh: task a has gelu.*network\.blocks"
    ):
        runner.run(darcy_tasks(tmp_path, ["network.blocks"], {"act": "tanh"}))


@pytest.mark.parametrize(
    ("shared", "change"),
    [
        (["network.lift", "network.blocks.0"], {"n_layers": 3}),
        (["network.lift"], {"n_head": 4, "mlp_ratio": 1, "plus": True}),
        (["network.head", "network.blocks.0.attn"], {"act": "tanh"}),
    ],
)
def test_options_that_bind_other_modules_may_differ(tmp_path, shared, change):
    assert runner.run(darcy_tasks(tmp_path, shared, change))["status"] == "finished"


def test_a_free_option_that_a_shared_module_overrules_is_named(tmp_path):
    runner.run(darcy_tasks(tmp_path, ["network.blocks"], {"dropout": 0.5}))
    assert "dropout runs with p=0.0 of task a, not the 0.5 of b" in (tmp_path / "run.log").read_text()


def test_a_stored_run_with_a_conflict_still_opens_and_continues(tmp_path, monkeypatch):
    config = darcy_tasks(tmp_path, ["network.blocks"], {"act": "tanh"})
    with monkeypatch.context() as as_released:
        as_released.setattr("runner.jobs.recipes.refuse_conflicts", lambda *_: None)
        as_released.setattr("runner.multitask._compare", lambda *_: None)
        runner.run(config)
    assert runner.run(config | {"resume": {"extend_to": 2}})["step"] == 2
    x = torch.rand(1, 6, 6, 1)
    assert torch.equal(runner.load(tmp_path, branch="b")(x), runner.load(tmp_path)("b", x))
    assert "model.act=tanh" in cli("export", tmp_path, "branch=b", cwd=tmp_path, status=2).stderr


class Leaky(nn.Sequential):
    def __init__(self, slope=0.1, width=4):
        trunk = nn.Sequential(nn.Linear(3, 3), nn.LeakyReLU(slope) if slope else nn.Tanh())
        super().__init__(trunk, nn.Linear(3, width), nn.Linear(width, 2))


class Declared(Leaky):
    class options_class(Options):
        slope: float = option(0.1, "Of the trunk.", binds="0.*")
        width: int = option(4, "Of the head.", binds=("1", "2"))


def users(folder, name, *keys, **arguments):
    return own(compose(folder, "training.steps=1", *keys)) | {
        "model": {"_target_": f"{__name__}.{name}", **arguments}
    }


def test_evaluate_refuses_an_argument_that_a_custom_model_was_not_trained_with(tmp_path):
    runner.run(users(tmp_path / "run", "Leaky"))
    refused = cli("evaluate", "run", "+model.slope=0.5", cwd=tmp_path, status=2)
    assert "model.slope is 0.5, not absent" in refused.stderr


def test_a_users_modules_are_compared_by_class_and_by_declaration(tmp_path):
    with pytest.raises(runner.InputError, match=r"0\.1 is a LeakyReLU in task a, but a Tanh in b"):
        runner.run(two_tasks(users(tmp_path, "Leaky"), ["0"], {"slope": 0}))
    with pytest.raises(runner.InputError, match=r"tasks\.b\.model\.slope=0\.5"):
        runner.run(two_tasks(users(tmp_path, "Declared"), ["0"], {"slope": 0.5}))
    runner.run(two_tasks(users(tmp_path / "declared", "Declared"), ["0"], {"width": 5}))

    with pytest.raises(runner.InputError, match=r"negative_slope=0\.1 of task a, not the 0\.5 of b"):
        runner.run(two_tasks(users(tmp_path / "plain", "Leaky"), ["0"], {"slope": 0.5}))
    runner.run(two_tasks(users(tmp_path / "plain", "Leaky"), ["0"], {"width": 5}))
    whole, alone = (runner.load(tmp_path / "plain", branch=name, trust=True) for name in (None, "b"))
    assert torch.equal(alone(-torch.eye(3)), whole("b", -torch.eye(3)))


def warnings_of(folder):
    return [
        line
        for line in (folder / "run.log").read_text().splitlines()
        if "init_from:" in line and "model." in line
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "key", "harmless"),
    [
        ("transolver", "model.act=tanh", "model.dropout=0.1"),
        ("fno", "model.padding=0.5", "data.seed=1"),
        ("se_a", "model.fitting.activation_function=silu", "model.type_map=[Au,Cu]"),
        ("esfm", "model.residual=false", "model.drop_path=0.1"),
    ],
)
def test_another_option_under_init_from_is_named(tmp_path, name, key, harmless):
    keys = [*MODELS[name][0], "training.steps=0"]
    train(tmp_path / "origin", *keys)
    keys.append(f"init_from={tmp_path}/origin")
    train(tmp_path / "other", *keys, key)
    (line,) = warnings_of(tmp_path / "other")
    assert f"{key.partition('=')[0]} was" in line
    train(tmp_path / "alike", *keys, harmless)
    assert warnings_of(tmp_path / "alike") == []

    train(tmp_path / "adopted", *keys, key, "init.architecture=true", "init.bias=keep")
    (line,) = warnings_of(tmp_path / "adopted")
    assert "replace the given ones" in line and key.partition("=")[0] in line
    torch.testing.assert_close(weights(tmp_path / "adopted"), weights(tmp_path / "origin"))


@pytest.mark.slow
def test_an_argument_of_a_users_model_is_named_unless_its_modules_start_anew(tmp_path):
    start = [f"init_from={tmp_path}/origin"]
    runner.run(users(tmp_path / "origin", "Declared"))
    runner.run(users(tmp_path / "other", "Declared", *start, slope=0.5))
    runner.run(users(tmp_path / "fresh", "Declared", *start, "init.fresh=['0.0']", slope=0.5))
    assert (len(warnings_of(tmp_path / "other")), warnings_of(tmp_path / "fresh")) == (1, [])
    runner.run(users(tmp_path / "plain", "Leaky"))
    runner.run(users(tmp_path / "next", "Leaky", f"init_from={tmp_path}/plain", slope=0.5))
    assert "model.slope was absent, not 0.5" in warnings_of(tmp_path / "next")[0]


@pytest.fixture(scope="module")
def tanh(tmp_path_factory):
    """The keys that fine-tune a model which was trained with another activation than the preset's."""
    origin = tmp_path_factory.mktemp("origin")
    train(origin, *TINY_DARCY, "model.act=tanh", "training.steps=0")
    return [*TINY_DARCY, *QUIET, "training.steps=2", f"init_from={origin}"]


@pytest.mark.slow
def test_a_forgotten_option_is_refused_and_a_given_one_lasts(tanh, tmp_path):
    refused = cli(*tanh, "run_dir=run", cwd=tmp_path, status=2).stderr
    assert "model.act was tanh, not gelu" in refused and not (tmp_path / "run").exists()
    cli(*tanh, "run_dir=run", "model.act=gelu", "training.stop_at_step=1", cwd=tmp_path)
    cli("resume", "run", cwd=tmp_path)
    cli("reproduce", "run", cwd=tmp_path)

    stored = yaml.safe_load((tmp_path / "run/config.yaml").read_text())
    del stored["init"]["may_change"]
    (tmp_path / "run/config.yaml").write_text(yaml.safe_dump(stored | {"format": 1}))
    cli("reproduce", "run", cwd=tmp_path)


@pytest.mark.slow
def test_a_sweep_gives_the_options_that_it_varies(tanh, tmp_path):
    cli("-m", *tanh, "model.act=gelu,tanh", "hydra.sweep.dir=sweep", cwd=tmp_path)
    assert runner.load(tmp_path / "sweep/0").network.options.act == "gelu"
    assert "model.act" in yaml.safe_load((tmp_path / "sweep/0/config.yaml").read_text())["init"]["may_change"]


@pytest.mark.slow
def test_a_file_gives_an_option_only_together_with_init_from(tanh, tmp_path):
    *keys, source = tanh
    (tmp_path / "conf/experiment").mkdir(parents=True)
    for name, more, status in (
        ("general", "", 2),
        ("listing", "init: {may_change: [model.act]}", 0),
        ("tuning", source.replace("=", ": "), 0),
    ):
        content = f"# @package _global_\nmodel: {{act: gelu}}\n{more}"
        (tmp_path / f"conf/experiment/{name}.yaml").write_text(content)
        cli("--config-dir", "conf", f"experiment={name}", *keys, source, cwd=tmp_path, status=status)


def test_a_script_gives_the_options_in_its_config(tanh, tmp_path):
    config = compose(tmp_path, *tanh)
    del config["model"]["act"]
    with pytest.raises(runner.InputError, match=r"init\.may_change=\[model\.act\]"):
        runner.run(config)
    several = two_tasks(config, [], {"act": "gelu"})
    with pytest.raises(runner.InputError, match=r"task a: model\.act was tanh"):
        runner.run(several)
    several["tasks"]["a"]["model"] = {"act": "tanh"}
    assert runner.run(several)["status"] == "finished"


@pytest.mark.slow
def test_a_free_option_follows_the_config_and_a_stored_run_keeps_its_own(tmp_path):
    train(tmp_path / "origin", *TINY_DARCY, "model.dropout=0.25", "training.steps=0")
    keys = [*TINY_DARCY, f"init_from={tmp_path}/origin", "init.architecture=true"]
    train(tmp_path / "new", *keys)
    assert runner.load(tmp_path / "new").network.options.dropout == 0
    # The first release took the origin's rate where the config had none.
    train(tmp_path / "old", *keys, "model.dropout=0.25", "training.stop_at_step=2")
    config = tmp_path / "old" / "config.yaml"
    stored = yaml.safe_load(config.read_text().replace("dropout: 0.25", "dropout: 0.0"))
    del stored["format"], stored["training"]["pipeline_parallel"]
    config.write_text(yaml.safe_dump(stored))
    cli("resume", "old", cwd=tmp_path)
    assert runner.load(tmp_path / "old").network.options.dropout == 0.25
    assert json.loads(cli("evaluate", "old", cwd=tmp_path).stdout.splitlines()[-1])


@pytest.mark.parametrize(
    "keys",
    [
        ["training.weight_decay_curve=cosine"],
        ["diagnostics.norm_depth=1"],
        ["model.ref=5"],
        ["schedule=cosine", "schedule.warmup_start_factor=0.5"],
        ["schedule=exp", "schedule.smooth=true", "schedule.decay_steps=3"],
        ["schedule.cycle_momentum=false", "schedule.base_momentum=0.5"],
        ["optimizer=ada_muon", "optimizer.lr_adjust_coeff=0.5"],
        [*ATOMS, "loss.huber_delta=0.5"],
        [*ATOMS, "model.spin.virtual_scale=0.5"],
        [*ATOMS, "model.data_stat_protect=0.5"],
        [*ATOMS, "model=dpa1", "model.attn_layer=0", "model.normalize=False"],
        [*WEATHER, "model.time_encoding=hours", "model.day_harmonics=2"],
        [*WEATHER, "loss.kernel_crps_weight=0", "loss.almost_fair_crps_alpha=0.5"],
        [*WEATHER, "data.masking.prob_mask_spatial=0.25"],
    ],
    ids=lambda keys: keys[-1],
)
def test_an_option_without_effect_is_named(tmp_path, keys):
    train(tmp_path, *([] if "experiment" in keys[0] else TINY_DARCY), *keys, "training.steps=0")
    (line,) = [line for line in (tmp_path / "run.log").read_text().splitlines() if "no effect" in line]
    assert f" {keys[-1]} has no effect" in line


@pytest.mark.parametrize("experiment", presets.groups()["experiment"])
def test_no_preset_sets_an_option_without_effect(experiment, tmp_path):
    has_files = ("water", "atoms", "language", "fields", *PAPER_PRESETS)
    required = ["data.train=a"] * (experiment in has_files)
    required += ["model.name=a", "data.tokenizer=a"] * (experiment == "language")
    config = compose(tmp_path, f"experiment={experiment}", *required)
    settings = check_config(config)
    assert [*idle_warnings(settings), *idle_warnings(settings.as_dict())] == []
