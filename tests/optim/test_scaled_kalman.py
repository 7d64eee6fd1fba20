"""The Kalman filter's `scaled` rule, and who gets which rule."""

import pytest
import torch

import runner
from runner.config.check import check_config
from runner.store.upgrade import upgraded
from tests.support.parts import Points, own
from tests.support.runs import compose, train, weights


def test_it_follows_its_formulas(tmp_path):
    def config(name, steps):
        keys = [
            "optimizer=lkf",
            "optimizer.kf_blocksize=21",
            "training.batch_size=11",
            "training.precision=fp64",
        ]
        return own(compose(tmp_path / name, *keys, f"training.steps={steps}"))

    runner.run(config("start", 0))
    runner.run(config("end", 6))
    model, points = runner.load(tmp_path / "start", trust=True), Points(11)
    blocks = [[model[0].weight], [model[0].bias, model[4].weight], [model[4].bias]]
    covariances = [0.01 * torch.eye(sum(p.numel() for p in block), dtype=torch.float64) for block in blocks]
    momenta, forgetting, usual, trust, before = [0.0] * 3, 0.98, None, 0.3, None
    for step, is_second in ((step, is_second) for step in range(6) for is_second in (False, True)):
        size = (model(points.x) - points.y).abs().mean()
        slopes = [
            torch.cat([g.flatten() for g in torch.autograd.grad(-size, b, retain_graph=True)]) for b in blocks
        ]
        size = size.item()
        usual = 0.9 * (usual or size) + 0.1 * size
        if is_second and size > 1.05 * before:
            trust, momenta = trust / 2, [0.0] * 3
        elif is_second:
            trust = min(1.1 * trust, 1)
        before, slopes = size, [22**0.5 * slope / usual for slope in slopes]
        gains = [covariance @ slope for covariance, slope in zip(covariances, slopes, strict=True)]
        weight = trust * 22**0.5 / 2 * size / usual / (forgetting + sum(map(torch.dot, slopes, gains)))
        for n, (block, slope, gain) in enumerate(zip(blocks, slopes, gains, strict=True)):
            covariances[n] = (covariances[n] - gain.outer(gain) / (forgetting + slope @ gain)) / forgetting
            momenta[n] = 0.9 * momenta[n] + 0.1 * weight * gain
            change = (0.9 * momenta[n] + 0.1 * weight * gain) * min(1, 2 * (1 - step / 6))
            for parameter, part in zip(block, change.split([p.numel() for p in block]), strict=True):
                parameter.data += part.view_as(parameter)
        forgetting = 0.995 * forgetting + 0.005
    torch.testing.assert_close(weights(tmp_path / "end"), dict(model.state_dict()), atol=1e-10, rtol=0)


def test_deepmds_keys_and_stored_runs_get_deepmds_rule(tmp_path):
    def chosen(config):
        return tuple(check_config(config).optimizer[key] for key in ("rule", "kalman_nue"))

    config = compose(tmp_path, "optimizer=lkf")
    assert chosen(config) == ("scaled", 0.995)
    assert chosen(compose(tmp_path, "optimizer=lkf", "optimizer.group_size=3")) == ("deepmd", 0.9987)
    without_rule = config | {"optimizer": {"_target_": "runner.optim.LKF"}}
    assert chosen(without_rule) == ("scaled", 0.995)
    assert chosen(upgraded("config", without_rule | {"format": 1}, "config.yaml")) == ("deepmd", 0.9987)
    with pytest.raises(runner.InputError, match=r"num_groups=2: needs optimizer\.rule=deepmd"):
        chosen(compose(tmp_path, "optimizer=lkf", "optimizer.rule=scaled", "optimizer.num_groups=2"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [["model=se_a"], ["model.activation_function=silu"], ["model=dpa1_v2", "model.attn_layer=0"]],
    ids=str,
)
def test_it_is_ahead_of_adam(tmp_path, keys):
    keys = ["experiment=potential", "data.num_train=64", "data.num_val=8", "training.steps=60", *keys]
    kalman, adam = (
        train(tmp_path / name, *keys, f"optimizer={name}")["objective"] for name in ("lkf", "adam")
    )
    assert kalman < adam
