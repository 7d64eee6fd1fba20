"""The options of `data=stations`."""

from typing import Literal

from runner.config.options import OptionError, option
from runner.domains.weather.options.files import FileOptions


class StationDataOptions(FileOptions):
    """The options of `data=stations`. Its own keys say how a table is read."""

    station_column: str = option("station", "The table's column with the name of the station.")
    time_column: str = option("time", "The column with the time, which is UTC unless it has an offset.")
    lat_column: str | None = option(None, "The column with degrees north. null tries `lat` and `latitude`.")
    lon_column: str | None = option(None, "The column with degrees east. null tries `lon` and `longitude`.")
    time_format: str | None = option(
        None, "The format of the times, as for strptime, such as %d.%m.%Y %H:%M. null means ISO 8601."
    )
    encoding: str = option("utf-8", "The text encoding of the table, such as cp1252 or utf-16.")
    decimal: Literal[".", ","] = option(".", "The decimal mark of the table's numbers.")
    missing_values: list[float | str] = option(
        ["NA", "N/A", "#N/A", "NaN", "null"],
        "The values that stand for a missing report, besides an empty cell.",
    )

    def check(self) -> None:
        super().check()
        try:
            "".encode(self.encoding)
        except LookupError:
            raise OptionError("encoding", self.encoding, "Python knows no such text encoding.") from None
