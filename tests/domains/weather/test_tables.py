import bz2
import gzip
import lzma

import numpy as np
import pytest

from runner.base.errors import InputError
from runner.domains.weather import StationData
from runner.domains.weather.data import table
from runner.domains.weather.data.station_files import open_stations
from runner.domains.weather.options import StationDataOptions

CLEAN = """station,time,lat,lon,temp,wind
B,2020-01-13T00:00:00Z,51.5,-0.5,1.5,3
B,2020-01-13T06:00:00Z,51.5,-0.5,2.5,
B,2020-01-13T12:00:00Z,51.5,-0.5,3.5,5
A,2020-01-13T00:00:00Z,48.5,2.5,-4.5,6
A,2020-01-13T12:00:00Z,48.5,2.5,6.5,7
"""
EXPECTED = [[[-4.5, 1.5], [6, 3]], [[np.nan, 2.5], [np.nan, np.nan]], [[6.5, 3.5], [7, 5]]]


@pytest.fixture(autouse=True)
def rows_at_once(request, monkeypatch):
    """Tables are read two rows at a time, so that every table has several chunks."""
    monkeypatch.setattr(table, "ROWS_AT_ONCE", getattr(request, "param", 2))


in_chunks_and_whole = pytest.mark.parametrize("rows_at_once", [2, 1000], indirect=True)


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
        (CLEAN.replace("B", "B\0", 1), {}),
        (
            CLEAN.replace("wind", "WND"),
            {"variable_name_mapping": dict.fromkeys(["WND", "wind"], "wind_speed")},
        ),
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
    np.testing.assert_array_equal(data.series.grid.unpack(np.stack(sample.states)), EXPECTED)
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


REPORTS = CLEAN.replace("lat,lon,", "").replace("51.5,-0.5,", "").replace("48.5,2.5,", "")
PLACES = "station,lat,lon,elevation\nB,51.5,-0.5,25\nC,unknown,,\nA,48.5,2.5,90\n"
NUMBERED = REPORTS.replace("\nA", "\n044").replace("\nB", "\n7")


def read_with_places(tmp_path, places, reports=REPORTS, **options):
    path = tmp_path / "places.csv"
    path.write_bytes(places if isinstance(places, bytes) else places.encode())
    return read(tmp_path, reports, **{"stations_file": str(path), "static_vars": ["elevation"]} | options)


@pytest.mark.parametrize(
    ("places", "reports", "options"),
    [
        (PLACES, REPORTS, {}),
        ("\ufeffstation\r\n\r\n" + PLACES.replace(",", ";") + "A;48.5;2.5;90\nC;1;1;1", REPORTS, {}),
        (PLACES.replace("C,", "Ç,").encode("cp1252"), REPORTS, {"encoding": "cp1252"}),
        (PLACES.replace("station,lat", "id,y"), CLEAN, {"stations_file_column": "id", "lat_column": "y"}),
        (PLACES.replace("\nA", "\n44").replace("\nB", "\n00007"), NUMBERED, {}),
        (PLACES.replace("\nA", "\n044").replace("\nB", "\n7").replace("\nC", "\n44"), NUMBERED, {}),
        (PLACES.replace("B", "U\u0308"), REPORTS.replace("B", "Ü"), {}),
        (PLACES, CLEAN.replace("-0.5", "359.45"), {}),
    ],
)
def test_places_come_from_a_second_table(tmp_path, places, reports, options):
    series = read_with_places(tmp_path, places, reports, **options).series
    np.testing.assert_array_equal([series.grid.unpack(series.state(t)) for t in series.times], EXPECTED)
    assert (series.grid.file_lat.tolist(), series.grid.file_lon.tolist()) == ([48.5, 51.5], [2.5, -0.5])
    assert series.grid.unpack(series.static()).tolist() == [[90, 25]]


@pytest.mark.parametrize(
    ("places", "reports", "message"),
    [
        (PLACES.replace("station", "id"), REPORTS, "places.csv: no header .*data.stations_file_column"),
        (PLACES.encode("utf-16"), REPORTS, "places.csv is not UTF-8"),
        (PLACES.splitlines()[0], REPORTS, "no stations"),
        (PLACES.replace("A,", "a,"), REPORTS, "lacks 1 of the 2 stations .* such as 'A'.* names like 'a'"),
        (PLACES + "A,48.6,2.5,90", REPORTS, "lines 4 and 5 give station A different places"),
        (PLACES.replace("48.5", ""), REPORTS, "places.csv, line 4: '' is not a latitude"),
        (PLACES.replace("90", "high"), REPORTS, "line 4: 'high' is not a number for 'elevation'"),
        (PLACES.replace("elevation", "height"), REPORTS, "neither .* a column 'elevation'.* lon, height"),
        (PLACES.replace("2.5", "3.5"), CLEAN, "lon of station A is 2.5 in .*line 5, but 3.5 in .*line 4"),
        (PLACES.replace("\nA", "\n44").replace("\nB", "\n0044"), NUMBERED, "044 .* could be 0044 or 44"),
        (PLACES.replace("\nA", "\n44"), NUMBERED.replace("\n7", "\n44"), "both '044' and '44'"),
    ],
)
def test_an_unclear_table_of_places_is_refused(tmp_path, places, reports, message):
    with pytest.raises(InputError, match=message):
        read_with_places(tmp_path, places, reports)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "no column 'lat'.*data.stations_file"),
        ({"stations_file": "absent.csv"}, "data.stations_file=absent.csv: there is no such file"),
        ({"stations_file_column": "id"}, "needs stations_file"),
        ({"round_minutes": 50}, "must divide a day"),
    ],
)
def test_keys_that_cannot_work_are_named(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, REPORTS, **options)


def test_static_values_of_the_reports_fill_the_gaps_of_the_second_table(tmp_path, caplog):
    reports = REPORTS.replace("\n", ",30\n").replace("wind,30", "wind,elevation")
    places = PLACES.replace("25", "").replace("elevation\n", "elevation\n,°N,°E,m\n")
    series = read_with_places(tmp_path, places, reports).series
    assert series.grid.unpack(series.static()).tolist() == [[90, 30]]
    assert series.units["static_elevation"] == "m"
    assert "1 stations, such as A, another 'elevation'" in caplog.text


def test_the_table_of_places_is_data_but_no_report_and_no_part_of_a_model(tmp_path):
    before = read_with_places(tmp_path, PLACES).train.fingerprint()
    options = {"surf_vars": ["temp", "wind"], "static_vars": ["elevation"], "stations_file_column": "station"}
    options |= {"stations_file": str(tmp_path / "places.csv"), "train_window": ["2020-01-13", "2020-01-13"]}
    data = StationData(path=str(tmp_path), **options)
    assert data.train.files() == [tmp_path / "reports.csv", tmp_path / "places.csv"]
    assert data.train.fingerprint() == before
    assert data.description().reader_options == {"stations_file_column": "station"}
    for old, new in (("48.5", "48.6"), ("90", "91")):
        assert read_with_places(tmp_path, PLACES.replace(old, new)).train.fingerprint() != before


ISD = """"STATION","DATE","LATITUDE","LONGITUDE","ELEVATION","NAME","REPORT_TYPE","WND","TMP","DEW","SLP"
"01234599999","2020-01-13T00:00:00","60.5","5.5","9999.0","A, NO","FM-12","050,1,N,0010,1","+0260,1","+9999,9","10132,1"
"01234599999","2020-01-13T00:00:00","60.5","5.5","9999.0","A, NO","FM-15","060,1,N,0015,1","+0270,1","-0013,5","99999,9"
"01234599999","2020-01-13T06:00:00","60.5","5.5","9999.0","A, NO","FM-12","999,9,V,0021,1","-0005,A","+0010,2","09987,3"
"01234599999","2020-01-13T12:00:00","60.5","5.5","9999.0","A, NO","FM-12","360,1,C,0000,1","+0300,6","+0020,C","09987,5"
"01234599999","2020-01-13T18:00:00","60.5","5.5","9999.0","A, NO","FM-12","360,5,N,0700,7","+0300,7","","99999,9"
"01234599999","2020-01-13T23:00:00","60.5","5.5","9999.0","A, NO","FM-12","120,3,N,9999,9","+0000,1","+9999,9","10000,9"
"""  # noqa: E501
ISD_HISTORY = """"USAF","WBAN","STATION NAME","LAT","LON","ELEV(M)"
"007018","99999","WXPOD","","",""
"012345","99999","A","+60.500","+005.500","+0061.0"
"""


def columns(tmp_path, text, **options):
    """Returns the series of a table, and the values of its first station by variable."""
    (tmp_path / "reports.csv").write_text(text)
    given = {"path": str(tmp_path / "reports.csv"), "train_window": ["2020-01-13", "2020-01-13"]}
    series = open_stations(StationDataOptions.parse(given | options))
    values = np.transpose([series.grid.unpack(series.state(time))[:, 0] for time in series.times])
    return series, dict(zip(series.variables.surf, values, strict=True))


@in_chunks_and_whole
def test_isd_cells_give_physical_values_without_the_flagged_ones(tmp_path):
    expected = {
        "TMP": ("degC", [26, -0.5, np.nan, np.nan, 0]),
        "DEW": ("degC", [-1.3, np.nan, 2, np.nan, np.nan]),
        "SLP": ("hPa", [1013.2, np.nan, 998.7, np.nan, 1000]),
        "wind_direction": ("degree", [50, np.nan, np.nan, 360, np.nan]),
        "wind_speed": ("m s-1", [1, 2.1, 0, np.nan, np.nan]),
    }
    series, values = columns(tmp_path, ISD, time_column="DATE", surf_vars=list(expected))
    for name, (units, right) in expected.items():
        np.testing.assert_allclose(values[name], right, rtol=1e-6)
        assert series.units[name] == units


@pytest.mark.parametrize(("written", "expected"), [("+0061.0", 61), ("-0999.0", np.nan)])
def test_isd_history_gives_places_and_known_elevations(tmp_path, written, expected):
    (tmp_path / "history.csv").write_text(ISD_HISTORY.replace("+0061.0", written))
    options = {"stations_file": str(tmp_path / "history.csv"), "stations_file_column": ["USAF", "WBAN"]}
    options |= {"surf_vars": ["2t"], "variable_name_mapping": {"TMP": "2t"}, "static_vars": ["elevation"]}
    series, values = columns(tmp_path, ISD, time_column="DATE", **options)
    assert series.station_names.tolist() == ["01234599999"] and values["2t"][0] == 26
    np.testing.assert_array_equal(series.grid.unpack(series.static()), [[expected]])


WHOLE_DEGREES = ISD.replace('.5"', '"')


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (WHOLE_DEGREES, {"decimal": ","}, r"line 2: '\+0260,1' in 'TMP' looks like a cell of NOAA's ISD"),
        (WHOLE_DEGREES.replace("+0", ""), {"decimal": ","}, "'260,1' in 'TMP' looks like"),
        (WHOLE_DEGREES.replace("TMP", "t"), {"decimal": ",", "surf_vars": ["t"]}, "in 't' looks like"),
        (WHOLE_DEGREES.replace("SLP", "p"), {"decimal": ",", "surf_vars": ["p"]}, "in 'p' looks like"),
        (ISD.replace("TMP", "t"), {"surf_vars": ["t"]}, "must keep their names"),
        (ISD, {"surf_vars": ["WND"]}, "wind_direction and wind_speed from WND"),
        (ISD.replace("+0300,6", "30.0"), {}, "line 5: '30.0' is not an ISD cell"),
    ],
)
@in_chunks_and_whole
def test_isd_cells_are_never_taken_for_numbers(tmp_path, text, options, message):
    with pytest.raises(InputError, match=message):
        columns(tmp_path, text, **{"time_column": "DATE", "surf_vars": ["TMP"]} | options)


@pytest.mark.parametrize(
    ("cell", "options"),
    [("26.1", {}), ("26,1", {"decimal": ","}), ("+0026,1", {"decimal": ",", "conventions": False})],
)
def test_plain_numbers_under_an_isd_name_stay_plain(tmp_path, cell, options):
    text = f"station;time;lat;lon;TMP\nA;2020-01-13;1;2;{cell}"
    series, values = columns(tmp_path, text, surf_vars=["TMP"], **options)
    assert values["TMP"] == pytest.approx([26.1]) and series.units["TMP"] == ""


IRREGULAR = """station,time,lat,lon,temp,wind
A,2020-01-12T23:51,1,2,1,10
A,2020-01-13T00:04,1,2,2,
A,2020-01-13T01:10,1,2,3,30
A,2020-01-13T00:50,1,2,4,999
A,2020-01-13T02:30,1,2,5,50
"""


def test_each_variable_takes_its_nearest_valid_report(tmp_path):
    options = {"surf_vars": ["temp", "wind"], "valid_ranges": {"wind": [0, 100]}}
    series, values = columns(tmp_path, IRREGULAR, round_minutes=60, **options)
    assert series.times.astype("datetime64[s]").astype(str).tolist() == [
        f"2020-01-13T0{hour}:00:00" for hour in (0, 1, 3)
    ]
    assert values["temp"].tolist() == [2, 4, 5] and values["wind"].tolist() == [10, 30, 50]


@pytest.mark.parametrize("text", [IRREGULAR, CLEAN.replace(":00:00Z,48.5", ":03:00Z,48.5")])
def test_irregular_minutes_name_the_key_unless_times_are_taken_as_stored(tmp_path, text):
    with pytest.raises(InputError, match=r"irregular minutes.*data\.round_minutes=60"):
        read(tmp_path, text)
    assert len(columns(tmp_path, text, surf_vars=["temp"], conventions=False)[0].times) == 5


def test_a_common_minute_needs_no_rounding(tmp_path):
    assert len(read(tmp_path, CLEAN.replace(":00:00Z", ":51:00Z")).train) == 1
