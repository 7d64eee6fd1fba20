"""The options of `data=stations`."""

from typing import Literal

from runner.config.options import OptionError, option
from runner.domains.weather.options.files import FileOptions


class StationDataOptions(FileOptions):
    """The options of `data=stations`. Its own keys say how a table is read."""

    station_column: str = option("station", "The table's column with the name of the station.")
    time_column: str = option("time", "The column with the time, which is UTC unless it has an offset.")
    lat_column: str | None = option(
        None, "The column with the latitude, in degrees north. null tries `lat` and `latitude`."
    )
    lon_column: str | None = option(
        None, "The column with the longitude, in degrees east. null tries `lon` and `longitude`."
    )
    time_format: str | None = option(
        None, "The format of the times, as for strptime, such as %d.%m.%Y %H:%M. null means ISO 8601."
    )
    encoding: str = option("utf-8", "The text encoding of the table, such as cp1252 or utf-16.")
    decimal: Literal[".", ","] = option(".", "The decimal mark of the table's numbers.")
    missing_values: list[float | str] = option(
        ["NA", "N/A", "#N/A", "NaN", "null"],
        "The values that stand for a missing report, besides an empty cell.",
    )
    stations_file: str | None = option(
        None,
        "A second table with a row for each station: its name, latitude, longitude and static variables.",
        path=True,
        machine=True,
    )
    stations_file_column: str | list[str] | None = option(
        None,
        "The column of `stations_file` with the name of the station. Several columns are joined, such as "
        "[USAF,WBAN] of isd-history.csv. null takes `station_column`.",
    )
    round_minutes: int | None = option(
        None,
        "Rounds irregular report times to multiples of this many minutes. For each station and variable, "
        "the valid report that is nearest to each such time is used. null requires times that match exactly.",
        minimum=1,
    )

    def check(self) -> None:
        super().check()
        # A model file keeps the column's name, and may be given reports that have their places.
        if self.stations_file_column and not self.stations_file and self.needs_windows:
            raise OptionError("stations_file_column", self.stations_file_column, "needs stations_file.")
        if self.round_minutes and 24 * 60 % self.round_minutes:
            raise OptionError(
                "round_minutes",
                self.round_minutes,
                "must divide a day of 1440 minutes, as 10, 60 and 360 do.",
            )
        try:
            "".encode(self.encoding)
        except LookupError:
            raise OptionError("encoding", self.encoding, "Python knows no such text encoding.") from None
