import argparse
import logging

import pytest
import torch
import yaml

from runner.base.errors import InputError
from runner.domains.weather import ESFM
from runner.domains.weather.form import Form, Variables
from runner.domains.weather.grid import Grid
from runner.domains.weather.model.aurora import FUSED_VARIABLES, load_aurora
from tests.domains.weather.harness import SMALL, Setup, grid_data
from tests.support.folders import ROOT
from tests.support.peers import with_peers

SURF, ATMOS = FUSED_VARIABLES["surf"], FUSED_VARIABLES["atmos"]


def with_usual_variables(options, history=2):
    variables = Variables(SURF[:4], ATMOS, (500.0,))
    form = Form(variables, variables, SURF[4:], Grid([10, 0], [0, 10]), 6, history)
    slots = {"num_seasons": 1, "first_hour": 0, "every_hours": 24}
    source = {"form": form.to_json(), "slots": slots, "labels": {}, "fields_with_gaps": []}
    options = {key: value for key, value in options.items() if key not in ("_target_", "defaults")}
    plain = {"variable_aggregation": False, "stabilise_level_agg": False, "time_encoding": "hours"}
    return ESFM(**options | plain, sources={"": source})


@pytest.mark.parametrize(
    ("preset", "size"), [("tiny", 405_232), ("small", 112_797_584), ("large", 1_256_300_176)]
)
def test_summed_presets_have_the_size_of_aurora(preset, size):
    with torch.device("meta"):
        model = with_usual_variables(yaml.safe_load((ROOT / f"conf/model/esfm_{preset}.yaml").read_text()))
    assert sum(parameter.numel() for parameter in model.parameters()) == size


def test_older_files_with_fused_variables():
    expected = dict(with_usual_variables(SMALL).named_parameters())
    old = dict(expected)
    for group, names, outputs in (("surf", SURF, SURF[:4]), ("atmos", ATMOS, ATMOS)):
        prefix = f"encoder.{group}_token_embeds.weight"
        old[prefix] = torch.cat([old.pop(f"{prefix}s.{name}") for name in names], 1)
        for kind in ("weight", "bias"):
            heads = [old.pop(f"decoder.{group}_heads.{name}.{kind}") for name in outputs]
            old[f"decoder.{group}_head.{kind}"] = torch.stack(heads, 1).flatten(0, 1)
    model = with_usual_variables(SMALL)
    assert load_aurora(model, {f"net.{name}": tensor for name, tensor in old.items()}) == ([], [])
    torch.testing.assert_close(dict(model.named_parameters()), expected)


def test_a_longer_history_starts_with_the_same_forecast(whole):
    short, long = (Setup(grid_data(whole, history=history), variable_aggregation=False) for history in (2, 3))
    load_aurora(long.model, dict(short.model.named_parameters()))
    torch.testing.assert_close(long.model(long.batch([0]).inputs), short.model(short.batch([1]).inputs))


def test_a_stronger_window_mask_changes_no_forecast(whole):
    setups = [Setup(grid_data(whole), window_mask_logit=logit) for logit in (-100, -1000, -1)]
    usual, stronger, leaky = (setup.model(setup.batch([0]).inputs).members for setup in setups)
    assert torch.equal(stronger, usual) and not torch.allclose(leaky, usual)


def test_a_file_is_loaded_in_part_with_a_report(tmp_path, whole, caplog):
    saved = {name: parameter.detach() for name, parameter in with_usual_variables(SMALL).named_parameters()}
    torch.save(saved, tmp_path / "aurora.ckpt")
    log = logging.getLogger("runner.domains.weather.model.aurora")
    with caplog.at_level(logging.INFO, log.name):
        setup = Setup(grid_data(whole), aurora_file=str(tmp_path / "aurora.ckpt"), aurora_options=False)
    assert "aurora_file" not in setup.recipe
    assert torch.equal(
        setup.model.encoder.surf_token_embeds.bias["msl"].float(), saved["encoder.surf_token_embeds.bias"]
    )
    _, missing, unused, _ = caplog.messages
    assert "encoder.nan_token" in missing and "decoder.surf_heads.10u.weight" in unused


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"arguments": argparse.Namespace()}, "not unpickled"),
        ([1], "not a state dict"),
        ({"a": torch.ones(1)}, "No tensor"),
        ({"decoder.surf_heads.swh_density.bias": torch.ones(1)}, "the weights of AuroraWave"),
    ],
)
def test_other_files_are_refused(tmp_path, whole, content, message):
    torch.save(content, tmp_path / "other.pt")
    with pytest.raises(InputError, match=message):
        Setup(grid_data(whole), aurora_file=str(tmp_path / "other.pt"))


def test_auroras_weights_run_on_auroras_statistics_or_say_otherwise(tmp_path, whole, caplog):
    torch.save(dict(with_usual_variables(SMALL).named_parameters()), weights := tmp_path / "aurora.ckpt")
    renamed = {"variable_name_mapping": {"msl": "other"}}
    fields = Setup(grid_data(whole, **renamed), aurora_file=str(weights)).model.normaliser("")
    assert [fields["2t"].location.item(), fields["2t"].scale.item()] == pytest.approx([278.514, 21.22036])
    assert "normalisation of other is not Aurora's: it comes from the training data" in caplog.text
    (path := tmp_path / "own.json").write_text('{"locations": {"2t": 280}, "scales": {"2t": 2}}')
    data = grid_data(whole, surf_vars=["2t"], atmos_vars=[], static_vars=[], normalisation_file=str(path))
    assert Setup(data, aurora_file=str(weights)).model.normaliser("")["2t"].scale == 2
    assert "normalisation of 2t is not Aurora's: it comes from data.normalisation_file" in caplog.text


def test_auroras_weights_bring_their_options_and_refuse_another_size(tmp_path, whole):
    torch.save(dict(with_usual_variables(SMALL).named_parameters()), weights := tmp_path / "aurora.ckpt")
    right = {"variable_aggregation": False, "stabilise_level_agg": False, "float32_patch_areas": True}
    wrong = {"residual": True, "anomalies": True, "time_encoding": "harmonics", "add_qk_norm_to_swin3d": True}
    data = grid_data(whole)
    expected = Setup(data, **right, aurora_file=str(weights), aurora_options=False).scores()
    assert Setup(data, **wrong, aurora_file=str(weights)).scores() == expected
    with pytest.raises(InputError, match="those of another architecture"):
        Setup(data, encoder_depths=[2, 2], aurora_file=str(weights))


def test_the_values_of_auroras_file_are_read_once(tmp_path, whole, monkeypatch):
    torch.save(dict(with_usual_variables(SMALL).named_parameters()), weights := tmp_path / "aurora.ckpt")
    load, loaded = torch.load, []
    monkeypatch.setattr(torch, "load", lambda *a, **k: loaded.append(load(*a, **k)) or loaded[-1])
    Setup(grid_data(whole), aurora_file=str(weights))
    assert [each["encoder.pos_embed.bias"].is_meta for each in loaded] == [True, False]


def test_lora_weights_are_added():
    model, layer = with_usual_variables(SMALL), "backbone.encoder_layers.0.blocks.0.attn"
    saved = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
    down, up = torch.randn(2, 8), torch.randn(24, 2)
    adapters = {f"{layer}.lora_qkv.loras.0.lora_A": down, f"{layer}.lora_qkv.loras.0.lora_B": up}
    assert load_aurora(model, saved | adapters) == ([], [])
    torch.testing.assert_close(
        model.get_parameter(f"{layer}.qkv.weight"), saved[f"{layer}.qkv.weight"] + up @ down
    )


@pytest.mark.slow
def test_the_forecast_is_auroras_on_a_globe_without_the_south_pole(tmp_path):
    gaps = with_peers("tests.domains.weather.aurora_side", tmp_path)
    assert gaps["steps"] < 1e-3 < gaps["one LoRA"]
    assert gaps["globe"] < 1e-4 < min(gaps["both poles"], gaps["region"])
