import bz2
import gzip
import lzma

import numpy as np
import pytest

from runner.base.errors import InputError
from runner.domains.weather import StationData
from runner.domains.weather.data import table

CLEAN = """station,time,lat,lon,temp,wind
B,2020-01-13T00:00:00Z,51.5,-0.5,1.5,3
B,2020-01-13T06:00:00Z,51.5,-0.5,2.5,
B,2020-01-13T12:00:00Z,51.5,-0.5,3.5,5
A,2020-01-13T00:00:00Z,48.5,2.5,-4.5,6
A,2020-01-13T12:00:00Z,48.5,2.5,6.5,7
"""
EXPECTED = [[[-4.5, 1.5], [6, 3]], [[np.nan, 2.5], [np.nan, np.nan]], [[6.5, 3.5], [7, 5]]]


@pytest.fixture(autouse=True, params=[2, 1000])
def rows_at_once(request, monkeypatch):
    monkeypatch.setattr(table, "ROWS_AT_ONCE", request.param)


def read(tmp_path, text, name="reports.csv", **options):
    path = tmp_path / name
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    options = {"surf_vars": ["wind", "temp"], "train_window": ["2020-01-13", "2020-01-13"]} | options
    return StationData(path=str(path), **options)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (CLEAN, {}),
        ("\ufeff" + CLEAN.replace("\n", "\r\n"), {}),
        ("Hourly reports, January\n\n" + CLEAN.replace("\nA", "\n,,,,,\nA") + "\n\n", {}),
        (CLEAN.replace(",", ";").replace(".", ","), {"decimal": ","}),
        (CLEAN.replace(",", "\t"), {}),
        (CLEAN.replace(",", " , ").upper().replace("LAT", "Latitude"), {}),
        (CLEAN.replace("2.5,\n", "2.5,NA\n"), {}),
        (CLEAN.replace("2.5,\n", "2.5,-999.0\n"), {"missing_values": [-999]}),
        (CLEAN.replace("2.5,\n", "2.5,1048\n"), {"valid_ranges": {"wind": [0, 200]}}),
        (CLEAN.replace("T12:00:00Z", "T07:00-05:00").replace("T06:00:00Z", " 06:00"), {}),
        (CLEAN.replace("2020-01-13T", "13.01.2020 ").replace(":00Z", ""), {"time_format": "%d.%m.%Y %H:%M"}),
        (CLEAN.replace("station", "id"), {"station_column": "id"}),
        (CLEAN + CLEAN, {}),
        (CLEAN.replace("wind\n", "wind\n,UTC,°N,°E,°C,m/s\n").encode("cp1252"), {"encoding": "cp1252"}),
        (CLEAN.encode("utf-16"), {"encoding": "utf-16"}),
        (gzip.compress(CLEAN.encode(), mtime=0), {"name": "reports.csv.gz"}),
        (bz2.compress(CLEAN.encode()), {"name": "reports.csv.bz2"}),
        (lzma.compress(CLEAN.encode()), {"name": "reports.csv.xz"}),
    ],
)
def test_tables_as_people_save_them(tmp_path, text, options):
    data = read(tmp_path, text, **options)
    (sample,) = data.train.read(range(len(data.train)))
    np.testing.assert_array_equal(data.series.grid.unpack(sample.states), EXPECTED)
    assert sample.times.astype("datetime64[s]")[0] == np.datetime64("2020-01-13")
    assert data.series.station_names.tolist() == ["A", "B"]
    assert data.series.grid.file_lon.tolist() == [2.5, -0.5]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no header names"),
        (CLEAN.splitlines()[0], "no reports"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (CLEAN[:-7], "line 6: 4 cells for 6 columns"),
        (CLEAN.replace("3.5", "3,5"), "line 4: 7 cells"),
        (CLEAN.replace(",", ";").replace(".", ","), "line 2: '51,5' is not a number.*data.decimal"),
        (CLEAN.replace("6.5", "M"), "line 6: 'M' is not a number for 'temp'"),
        (CLEAN.replace("2020-01-13T", "01/02/2020 "), "line 2: .* is not a time.*data.time_format"),
        (CLEAN.replace("wind", "gust"), "no column 'wind'.*station, time, lat, lon, temp, gust"),
        (CLEAN.replace("wind", "temp"), "comes twice"),
        (CLEAN + "A,2020-01-13T12:00Z,48.5,2.5,9,7", "line 6 and .* line 7 give different reports for A"),
        (CLEAN + "A,2020-01-13T18:00Z,40.5,2.5,9,7", "lat of station A varies by 8°"),
        (CLEAN.replace("B", "b.", 1), "'B' and 'b.' share a place"),
        (CLEAN.replace("48.5", "148.5"), "latitudes from -90 to 90"),
    ],
)
def test_what_is_unclear_is_refused_with_its_place(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)


def test_a_row_of_units_gives_them_and_a_cut_archive_is_refused(tmp_path):
    units = read(tmp_path, CLEAN.replace("wind\n", "wind\n,,,,[degC],(m/s)\n")).series.units
    assert units == {"temp": "degC", "wind": "m/s"}
    with pytest.raises(InputError, match=r"cut\.csv\.gz cannot be read"):
        read(tmp_path, gzip.compress(CLEAN.encode())[:-12], "cut.csv.gz")
