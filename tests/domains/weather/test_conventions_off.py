"""With `data.conventions=false`, as in a run of format 1, files are read as the first release read them."""

import numpy as np
import pytest

from runner.contracts import fingerprint
from tests.domains.weather import test_conventions as cases
from tests.domains.weather.test_accumulations import FROM_GRIB, RAIN, SINCE_START, SUM, TOTAL
from tests.domains.weather.test_conventions import CAM, HOURS, MEAN, MONTHS, VALUES
from tests.domains.weather.written import fields, read, with_bounds, write_rain

TAS = {"surf_vars": ["tas"]}
RADIANS = {name: (name, np.arange(4) / 10, {"units": "radians"}) for name in ("lat", "lon")}
SINGLE_PRECISION = np.float32(62091 + np.array([0, 1, 6, 7]) / 24)
CASES = {
    "grib": (lambda at: write_rain(at / "a.grib", RAIN, [0], SINCE_START), {"surf_vars": ["tp"]}),
    "hourly": (lambda _: fields(range(24), tas=(RAIN[:24], FROM_GRIB)), TAS),
    "icon": (lambda _: fields(HOURS, tot_prec=TOTAL[HOURS]), {"surf_vars": ["tot_prec"]}),
    "cf sum": (lambda _: with_bounds(fields(HOURS, tas=(VALUES, SUM)), HOURS, HOURS + 6), TAS),
    "months": (
        lambda _: with_bounds(fields(MONTHS[1:], tas=(VALUES, MEAN)), MONTHS[:-1], MONTHS[1:]),
        TAS | {"lead_months": 1},
    ),
    "float32": (lambda _: cases.with_times(SINGLE_PRECISION, "days since 1850-01-01"), TAS),
    "time_units": (
        lambda _: cases.plain(),
        TAS | {"time_axis": "time", "time_units": "hours since 1999-01-01"},
    ),
    "radians": (lambda _: cases.plain().assign_coords(RADIANS), TAS),
    "rotated": (lambda _: cases.rotated(), TAS),
    "two grids": (lambda _: cases.two_grids(), TAS),
    "meridian": (lambda _: cases.round_the_globe(np.float32(0.1 + np.arange(5) * 90)), TAS),
    "cam": (lambda _: cases.on_levels("lev", [3.643466, 992.556], **CAM), {"atmos_vars": ["t"]}),
    "anemoi": (lambda at: cases.anemoi(at / "a.zarr"), {"surf_vars": ["2t"], "atmos_vars": ["t"]}),
    "folder": (cases.scattered, {"surf_vars": ["t2m"]}),
}
FIRST_RELEASE = {
    "grib": "63d3b493c94a",
    "hourly": "e82f79b1d717",
    "icon": "1740efa1d00d",
    "cf sum": "9bc1628b427b",
    "months": "ec23ecc982d8",
    "float32": "f505671e2c9f",
    "time_units": "7615d1d4ade3",
    "radians": "80302a22e371",
    "rotated": "0ac4c193b625",
    "two grids": "057d61c8c8c4",
    "meridian": "f39746cb2f6b",
    "cam": "3381f665c816",
    "anemoi": "cc8107e01a4b",
    "folder": "7615d1d4ade3",
}
"""The results of `digest` with the first release."""


def digest(case, folder, **keys):
    make, options = CASES[case]
    source = make(folder)
    data = read(source, folder=folder if hasattr(source, "coords") else None, history=1, **options, **keys)
    level_units = getattr(data.series, "level_units", "hPa")
    return fingerprint([data.train.fingerprint(), data.series.units, level_units])[:12]


@pytest.mark.parametrize("case", CASES)
def test_the_first_release_is_repeated(tmp_path, case):
    (other := tmp_path / ".other").mkdir()
    assert digest(case, tmp_path, conventions=False) == FIRST_RELEASE[case] != digest(case, other)
