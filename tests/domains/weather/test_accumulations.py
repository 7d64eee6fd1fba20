"""However a file accumulates, a sample holds the sum over its lead step."""

import json

import numpy as np
import pytest
import xarray as xr

from runner.base import stamps
from runner.base.errors import InputError
from tests.domains.weather.written import (
    HOUR,
    LATEST,
    PLACES,
    START,
    amounts,
    fields,
    forecast_of,
    hours_of,
    read,
    states_of,
    with_bounds,
    write_anemoi,
    write_grib,
    write_rain,
    write_wrf,
)

RAIN = amounts(96)
"""The amount of each hour. Number 0 ends an hour after START."""
TOTAL = np.concatenate([0 * RAIN[:1], RAIN.cumsum(0)])
FROM_GRIB = {"GRIB_stepType": "accum", "units": "m"}
SUM = {"cell_methods": "time: sum", "units": "mm"}
SINCE_START = [(0, 6), (0, 12), (0, 18), (0, 24)]


def assert_sums(data, hours, lead=6, ahead=0):
    assert hours_of(data) == list(hours)
    ends = (np.array(hours) + ahead).astype(int)
    np.testing.assert_allclose(states_of(data)[:, 0], TOTAL[ends] - TOTAL[ends - lead], atol=1e-4)


def era5_land(hours):
    return fields(hours, tp=(TOTAL[hours] - TOTAL[(hours - 1) // 24 * 24], FROM_GRIB))


@pytest.mark.parametrize(
    ("ranges", "edition", "hours"),
    [
        (SINCE_START, 1, range(6, 49, 6)),
        ([(0, 0), *SINCE_START], 2, range(6, 49, 6)),
        ([(0, 6), (6, 12), (12, 18), (18, 24)], 1, range(6, 49, 6)),
        ([(start, start + span) for start in range(0, 24, 6) for span in (3, 6)], 2, range(6, 49, 3)),
        ([(0, 6), (0, 12), (6, 12), (12, 18), (0, 18), (18, 24)], 2, range(6, 49, 6)),
        ([(0, 6), (0, 12), (0, 24)], 1, [6, 12, 30, 36]),
    ],
    ids=["ifs", "with step 0", "each step", "buckets", "two ranges of one step", "a step is lost"],
)
def test_grib_step_ranges(tmp_path, ranges, edition, hours):
    path = write_rain(tmp_path / "rain.grib", RAIN, [0, 24], ranges, edition)
    assert_sums(read(path, "tp", history=1), hours)


def test_a_longer_step_reaches_over_starts_and_files(tmp_path):
    for start in (0, 24):
        for span in SINCE_START:
            write_rain(tmp_path / f"{start}_{span[1]}.grib", RAIN, [start], [span])
    assert_sums(read(tmp_path, "tp", lead_hours=12), range(12, 49, 6), lead=12)
    with pytest.raises(InputError, match=r"step ranges of .* say otherwise"):
        read(tmp_path, "tp", accumulations={"tp": "last_6h"})


def test_one_lead_of_overlapping_forecasts_is_differenced_within_its_forecast(tmp_path):
    path = write_rain(tmp_path / "rain.grib", RAIN, [0, 6, 12, 18], SINCE_START[:2])
    with pytest.raises(InputError, match="comes twice"):
        read(path, "tp")
    assert_sums(read(path, "tp", select={"step": 12}), [12, 18, 24, 30])


def test_means_since_the_start_become_the_means_of_a_step(tmp_path):
    keys = {"paramId": 3059, "stepType": "avg"}
    messages = [(TOTAL[end] / end, 0, keys | {"stepRange": f"0-{end}"}) for end in (6, 12, 18)]
    data = read(write_grib(tmp_path / "rate.grib", messages, 1), "prate")
    np.testing.assert_allclose(states_of(data)[:, 0], RAIN[:18].reshape(3, 6, 4, 4).mean(1), atol=1e-5)


def test_grib_that_cfgrib_converted(tmp_path):
    def converted(ranges):
        path = write_rain(tmp_path / "rain.grib", RAIN, [0, 24, 48], ranges)
        return xr.load_dataset(path, engine="cfgrib", indexpath="")

    assert_sums(read(converted(SINCE_START), "tp", folder=tmp_path), range(6, 73, 6))
    each_step = converted([(end - 6, end) for end in (6, 12, 18, 24)])
    with pytest.raises(InputError, match=r"'tp' in .*data\.nc is accumulated.*\+data\.accumulations\.tp="):
        read(each_step, "tp", folder=tmp_path)
    assert_sums(read(tmp_path / "data.nc", "tp", accumulations={"tp": "last_6h"}), range(6, 73, 6))


def test_hourly_era5_is_added_up(tmp_path):
    hourly = fields(np.arange(1, 31), tp=(RAIN[:30], FROM_GRIB))
    assert_sums(read(hourly, "tp", folder=tmp_path), range(6, 31))
    old = fields(np.arange(1, 31), tp=RAIN[:30]).assign_attrs(history="grib_to_netcdf-2.25.1")
    assert_sums(read(old.drop_isel(time=11), "tp", folder=tmp_path), [*range(6, 12), *range(18, 31)])


def test_hourly_era5_at_every_sixth_hour_lacks_most_of_the_rain(tmp_path):
    sparse = fields(np.arange(6, 97, 6), tp=(RAIN[5::6], FROM_GRIB))
    with pytest.raises(InputError, match="does not say over which period"):
        read(sparse, "tp", folder=tmp_path)
    with pytest.raises(InputError, match=r"covers the 1 h up to 2020-01-05T00:00.*the sum over the 6 h"):
        read(tmp_path / "data.nc", "tp", accumulations={"tp": "last_1h"})
    as_stored = read(tmp_path / "data.nc", "tp", accumulations={"tp": "as_stored"})
    np.testing.assert_array_equal(states_of(as_stored)[:, 0], RAIN[5::6])
    assert as_stored.description().reader_options == {"accumulations": {"tp": "as_stored"}}


@pytest.mark.parametrize("every", [1, 6])
def test_era5_land_starts_again_after_midnight(tmp_path, every):
    assert_sums(read(era5_land(np.arange(every, 73, every)), "tp", folder=tmp_path), range(6, 73, every))


@pytest.mark.parametrize("length", [None, 0, 1], ids=["instant", "empty range", "last hour"])
def test_era5_land_in_grib_has_false_step_ranges(tmp_path, length):
    def keys(end):
        marked = {} if length is None else {"stepType": "accum", "stepRange": f"{end - length}-{end}"}
        return {"paramId": 228} | (marked or {"stepRange": str(end)})

    messages = [(TOTAL[end] - TOTAL[0], 0, keys(end)) for end in range(1, 25)]
    data = read(write_grib(tmp_path / "land.grib", messages, 1), "tp")
    assert_sums(data, range(6, 25))
    assert data.description().reader_options == {"accumulations": {"tp": "reset_24h"}}


def test_hourly_step_ranges_are_added_up(tmp_path):
    path = write_rain(tmp_path / "rain.grib", RAIN, [0], [(hour, hour + 1) for hour in range(24)])
    assert_sums(read(path, "tp"), range(6, 25))


def test_step_0_may_be_marked_as_an_instant(tmp_path):
    first = write_grib(tmp_path / "rain.grib", [(TOTAL[0], 0, {"paramId": 228})], 1).read_bytes()
    path = write_rain(tmp_path / "rain.grib", RAIN, [0], SINCE_START)
    path.write_bytes(first + path.read_bytes())
    assert_sums(read(path, "tp"), range(6, 25, 6))


def test_a_running_total_without_any_mark_is_refused(tmp_path):
    dataset = era5_land(hours := np.arange(6, 73, 6))
    dataset.tp.attrs = {"units": "m"}
    with pytest.raises(InputError, match=r"grows like a running total.*accumulations\.tp="):
        read(dataset, "tp", folder=tmp_path)
    assert_sums(read(tmp_path / "data.nc", "tp", accumulations={"tp": "reset_24h"}), hours)
    dataset.tp.values = TOTAL[hours] - TOTAL[hours - 6]
    assert_sums(read(dataset, "tp", folder=tmp_path), hours)


def test_bounds_on_the_lead(tmp_path):
    step = "step", [6, 12, 18, 24], {"units": "hours", "bounds": "step_bounds"}
    values = [TOTAL[start + np.array(step[1])] - TOTAL[start] for start in (0, 24)]
    dataset = xr.Dataset(
        {"pr": (("time", "step", *PLACES), values, {"cell_methods": "step: sum"})},
        {"time": START + np.array([0, 24]) * HOUR, "step": step} | PLACES,
    )
    dataset["step_bounds"] = ("step", "nv"), np.array(SINCE_START)
    assert_sums(read(dataset, "pr", folder=tmp_path), range(6, 49, 6))


def test_the_rule_of_a_model_gives_way_to_other_files(tmp_path):
    ends, rule = np.arange(6, 73, 6), {"accumulations": {"tp": "last_6h"}}
    running = with_bounds(fields(ends, tp=(TOTAL[ends], SUM)), 0 * ends, ends)
    assert_sums(read(running, "tp", folder=tmp_path, **rule, **LATEST), ends)
    with pytest.raises(InputError, match=r"time bounds of .* say otherwise"):
        read(tmp_path / "data.nc", "tp", **rule)
    with pytest.raises(InputError, match="grows like a running total"):
        read(era5_land(ends), "tp", folder=tmp_path, **rule, **LATEST)


def test_the_files_of_a_boundary_take_the_rules_of_the_driven_variables(tmp_path):
    hours = np.arange(0, 25, 6)
    dataset = fields(hours, a=TOTAL[hours], b=TOTAL[hours])
    dataset[["a"]].to_netcdf(tmp_path / "driver.nc")
    keys = {"accumulations": dict.fromkeys("ab", "since_start"), "input_only": ["b"], "boundary_cells": 1}
    data = read(dataset, "a", "b", folder=tmp_path, boundary_path=str(tmp_path / "driver.nc"), **keys)
    assert_sums(data.boundary, hours[1:])


def test_a_signed_flux_does_not_show_how_it_is_summed(tmp_path):
    flux = era5_land(np.arange(1, 49)).rename(tp="sshf")
    flux.sshf.values *= -1
    with pytest.raises(InputError, match="does not say over which period"):
        read(flux, "sshf", folder=tmp_path)
    data = read(tmp_path / "data.nc", "sshf", accumulations={"sshf": "reset_24h"})
    np.testing.assert_allclose(states_of(data)[21, 0], TOTAL[21] - TOTAL[27])


@pytest.mark.parametrize("stamp", [0, 1, 3], ids=["start", "within", "end"])
def test_cf_sums_end_at_their_bounds(tmp_path, stamp):
    ends = np.arange(3, 25, 3)
    dataset = fields(ends - 3 + stamp, pr=(TOTAL[ends] - TOTAL[ends - 3], SUM))
    assert_sums(read(with_bounds(dataset, ends - 3, ends), "pr", folder=tmp_path), range(6, 25, 3))


def test_cf_running_totals(tmp_path):
    ends = np.arange(6, 73, 6)
    dataset = fields(ends, pr=(TOTAL[ends], SUM))
    with pytest.raises(InputError, match="does not say over which period"):
        read(dataset, "pr", folder=tmp_path)
    assert_sums(read(with_bounds(dataset, 0 * ends, ends), "pr", folder=tmp_path), ends)


@pytest.mark.parametrize(("stamp", "length"), [(0, 24), (12, 24), (11, 23), (0, None)])
def test_daily_sums_keep_their_stamps(tmp_path, stamp, length):
    starts = np.arange(0, 96, 24)
    dataset = fields(starts + stamp, pr=(TOTAL[starts + 24] - TOTAL[starts], SUM))
    dataset = with_bounds(dataset, starts, starts + length) if length else dataset
    assert_sums(read(dataset, "pr", folder=tmp_path, lead_hours=24), starts + stamp, 24, 24 - stamp)


@pytest.mark.parametrize("early", [0, 24])
def test_sums_stay_with_the_means_of_their_day(tmp_path, early):
    ends = np.arange(24, 97, 24)
    dataset = fields(
        ends - early, pr=(TOTAL[ends] - TOTAL[ends - 24], SUM), ts=(RAIN[:4], {"cell_methods": "time: mean"})
    )
    data = read(with_bounds(dataset, ends - 24, ends), "pr", "ts", folder=tmp_path, lead_hours=24)
    assert_sums(data, ends - 12, 24, 12)


def test_monthly_sums(tmp_path):
    edges = (np.arange("2020-01", "2020-08", dtype="M8[M]") - START) // HOUR
    dataset = with_bounds(fields(edges[1:], pr=(RAIN[:6], SUM)), edges[:-1], edges[1:])
    data = read(dataset, "pr", folder=tmp_path, lead_months=2)
    assert hours_of(data) == (edges[1:-1] + 15 * 24).tolist()
    np.testing.assert_array_equal(states_of(data)[:, 0], RAIN[:5] + RAIN[1:6])


def test_wrf_sums_from_the_start_of_the_simulation_into_buckets(tmp_path):
    def write(name, hours, *names):
        count, rest = np.divmod(TOTAL[hours], 10)
        variables = {"RAINNC": rest, "I_RAINNC": count}
        chosen = {key: ("south_north west_east", variables[key]) for key in names}
        return write_wrf(tmp_path / name, hours, chosen, BUCKET_MM=10.0)

    write("wrfout_d01_a", [0, 6, 12], "RAINNC", "I_RAINNC")
    write("wrfout_d01_b", [18, 24], "RAINNC", "I_RAINNC")
    assert_sums(read(tmp_path, "RAINNC"), [6, 12, 18, 24])
    with pytest.raises(InputError, match="their count I_RAINNC is not in the file"):
        states_of(read(write("cut", [0, 6, 12, 18], "RAINNC"), "RAINNC"))


def test_icon_sums_from_the_start_of_its_run(tmp_path):
    hours = np.arange(6, 31, 6)
    assert_sums(read(fields(hours, tot_prec=TOTAL[hours]), "tot_prec", folder=tmp_path), hours[1:])
    with pytest.raises(InputError, match=r"falls after 2020-01-02T00:00.*data\.accumulations\.tot_prec"):
        states_of(read(era5_land(hours).rename(tp="tot_prec"), "tot_prec", folder=tmp_path))


def test_icon_averages_from_the_start_of_its_run(tmp_path):
    hours = np.arange(6, 31, 6)
    dataset = fields(hours, ASOB_S=(TOTAL[hours] / hours[:, None, None], {"cell_methods": "time: mean"}))
    with pytest.raises(InputError, match="from the start of its run"):
        read(dataset, "ASOB_S", folder=tmp_path)
    data = read(with_bounds(dataset, 0 * hours, hours), "ASOB_S", folder=tmp_path)
    assert hours_of(data) == hours.tolist()
    np.testing.assert_allclose(states_of(data)[:, 0], RAIN[:30].reshape(5, 6, 4, 4).mean(1))


@pytest.mark.parametrize("period", [[6, 12], ["0h", "6h"]])
def test_anemoi_states_the_period(tmp_path, period):
    values = RAIN[:36].reshape(6, 1, 6, 4, 4).sum(2)
    path = write_anemoi(tmp_path / "a.zarr", values, {"tp": {"process": "accumulation", "period": period}})
    assert_sums(read(path, "tp", lead_hours=12), range(6, 31, 6), 12, 6)


def test_the_latest_states_must_give_the_sums_that_are_inputs(tmp_path):
    hours = np.array([12, 18, 24])
    dataset = fields(hours, t2m=RAIN[:3], tot_prec=TOTAL[hours])
    assert_sums(read(dataset, "tot_prec", folder=tmp_path, **LATEST), [18, 24])
    with pytest.raises(InputError, match="do not give the sum over the 6 h up to 2020-01-01T18:00"):
        read(dataset.isel(time=[1, 2]), "t2m", "tot_prec", folder=tmp_path, **LATEST)
    data = read(tmp_path / "data.nc", "t2m", "tot_prec", output_only=["tot_prec"], **LATEST)
    assert hours_of(data) == [18, 24] and data.form.inputs.fields == ["2t"]


def test_a_forecast_states_its_intervals_and_reads_back(tmp_path):
    hours = np.arange(0, 25, 6)
    data = read(fields(hours, t2m=RAIN[:5], tot_prec=TOTAL[hours]), "t2m", "tot_prec", folder=tmp_path)
    forecast = forecast_of(data, tmp_path / "forecast.nc", steps=3)
    assert forecast.tot_prec.cell_methods == "lead_time: sum" and "cell_methods" not in forecast.t2m.attrs
    bounds = forecast[forecast.valid_time.bounds].values[0]
    assert ((bounds - START) / HOUR).tolist() == [[24, 30], [30, 36], [36, 42]]
    assert forecast[forecast.lead_time.bounds].values.tolist() == [[0, 6], [6, 12], [12, 18]]
    again = read(tmp_path / "forecast.nc", "tot_prec")
    np.testing.assert_allclose(states_of(again)[:, 0], [TOTAL[24] - TOTAL[18]] * 3)


def test_a_cached_index_follows_the_options(tmp_path, monkeypatch):
    monkeypatch.setattr(stamps, "has_settled", lambda _: True)
    path = write_rain(tmp_path / "rain.grib", RAIN, [0, 6, 12, 18], SINCE_START[:2])
    with stamps.using_file_cache(index := {}):
        for _ in range(2):
            raw = read(path, "tp", select={"step": 12}, conventions=False)
            np.testing.assert_allclose(states_of(raw)[0, 0], TOTAL[12], atol=1e-4)
            assert_sums(read(path, "tp", select={"step": 12}), [12, 18, 24, 30])
            index |= json.loads(json.dumps(index))
    assert len(index) == 2


@pytest.mark.parametrize(
    ("rules", "message"),
    [({"tp": "hourly"}, "expected since_start"), ({"rain": "last_1h"}, "rain is in neither")],
)
def test_mistaken_rules(rules, message):
    with pytest.raises(InputError, match=message):
        read("unread.nc", "tp", accumulations=rules)
