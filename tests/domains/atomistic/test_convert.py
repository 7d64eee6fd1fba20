import json

import pytest
import yaml

from runner.base.errors import InputError
from runner.domains.atomistic import convert_deepmd

INPUT = {
    "_comment": "Not an option.",
    "model": {
        "type_map": ["O", "H"],
        "data_stat_nbatch": 20,
        "descriptor": {"type": "se_e2_a", "sel": [46, 92], "n_axis_neuron": 2, "trainable": False},
        "fitting_net": {"neuron": [8], "seed": 1, "atom_ener": [None, -13.6], "use_aparam_as_mask": False},
    },
    "learning_rate": {"type": "exp", "start_lr": 0.002, "stop_lr": 1e-07, "decay_steps": 50},
    "loss": {"type": "ener", "start_pref_v": 0, "limit_pref_v": 1, "misspelt": 3},
    "training": {
        "training_data": {"systems": "data/train", "batch_size": 2},
        "validation_data": {"systems": ["data/val"], "numb_btch": 3},
        "stop_batch": 400,
        "seed": 10,
        "disp_freq": 20,
        "opt_type": "LKF",
        "kf_blocksize": 64,
    },
}


def converted(tmp_path, **changes):
    (tmp_path / "input.json").write_text(json.dumps(INPUT | changes))
    return convert_deepmd(tmp_path / "input.json")


def test_options_are_carried_over(tmp_path):
    config, _ = converted(tmp_path)
    groups = {"data": "atoms", "model": "se_a", "loss": "ener", "optimizer": "lkf", "schedule": "exp"}
    assert config["defaults"] == [{f"override /{group}": name} for group, name in groups.items()]
    assert config["model"] == {
        "type_map": ["O", "H"],
        "sel": [46, 92],
        "axis_neuron": 2,
        "short_range": {"zbl": False},
        "preset_out_bias": {"H": -13.6},
        "fitting": {"type": "ener", "neuron": [8], "numb_fparam": 0, "numb_aparam": 0},
    }
    assert config["data"] == {"train": [str(tmp_path / "data/train")], "val": [str(tmp_path / "data/val")]}
    assert config["training"] == {
        "precision": "fp64",
        "freeze": ["descriptor.*"],
        "batch_size": 2,
        "steps": 400,
    }
    assert config["schedule"] == {"start_lr": 0.002, "stop_lr": 1e-7, "decay_steps": 50}
    assert (config["optimizer"], config["seed"]) == ({"kf_blocksize": 64, "rule": "deepmd"}, 10)


def test_everything_else_is_listed(tmp_path):
    assert {note.partition(":")[0] for note in converted(tmp_path)[1]} == {
        "model.data_stat_nbatch",
        "model.fitting_net.seed",
        "model.fitting_net.atom_ener",
        "loss.start_pref_v",
        "loss.misspelt",
    }


def test_atom_ener_beside_a_preset_bias_is_listed_as_dropped(tmp_path):
    config, notes = converted(tmp_path, model=INPUT["model"] | {"preset_out_bias": {"energy": [-1.0, None]}})
    assert config["model"]["preset_out_bias"] == {"O": -1.0}
    assert any(note.startswith("model.fitting_net.atom_ener: dropped") for note in notes)


def test_averaging_the_final_bias_and_the_size_of_validation_carry_over(tmp_path):
    more = {"enable_ema": True, "ema_decay": 0.99, "change_bias_after_training": True}
    more["validation_data"] = {"systems": ["val"], "batch_size": 2, "numb_btch": 3}
    config, _ = converted(tmp_path, training=INPUT["training"] | more)
    assert (config["training"]["ema_decay"], config["training"]["final_bias"]) == (0.99, "change")
    assert config["validation"]["max_samples"] == 6


def test_yaml_gives_the_same(tmp_path):
    text = yaml.safe_dump(INPUT).replace("1.0e-07", "1e-7")
    (tmp_path / "input.yaml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    (config, notes), expected = convert_deepmd(tmp_path / "input.yaml"), converted(tmp_path)
    assert (config, sorted(notes)) == (expected[0], sorted(expected[1]))


def test_selected_types_become_exclusions(tmp_path):
    model = INPUT["model"] | {"fitting_net": {"type": "dipole", "sel_type": [0]}}
    config, _ = converted(tmp_path, model=model, loss={"type": "tensor", "pref": 0, "pref_atomic": 1})
    assert config["model"]["atom_exclude_types"] == [1]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": {"descriptor": {"type": "dpa2"}}}, r"model\.descriptor\.type=dpa2 is not supported"),
        ({"model": {"descriptor": {"type": "se_a", "rcut": "far"}}}, r"model\.rcut=far"),
        (
            {"model": INPUT["model"] | {"modifier": {"type": "dipole_charge"}}},
            r"model\.modifier has no counterpart",
        ),
        (
            {"model": {"descriptor": {"type": "se_atten", "attn_mask": True}}},
            r"model\.descriptor\.attn_mask has no",
        ),
        ({"loss": []}, "loss must be a mapping"),
        ({"training": {"numb_steps": 1}}, r"training\.training_data\.systems"),
    ],
)
def test_what_cannot_be_converted_is_named(tmp_path, changes, message):
    with pytest.raises(InputError, match=rf"input\.json: {message}"):
        converted(tmp_path, **changes)
