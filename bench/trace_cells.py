"""A trace's numbers and times, in the ways that spreadsheets write them. Each raises ValueError with the reason."""

import contextlib
import math
import re
from datetime import datetime, timedelta
from functools import lru_cache

DATE_FORMATS = (
    *("%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%d.%m.%y", "%d %b %Y", "%d-%b-%Y", "%d-%b-%y", "%b %d, %Y"),
    *("%m/%d/%Y", "%d/%m/%Y", "%m/%d/%y", "%d/%m/%y", "%m-%d-%Y", "%d-%m-%Y"),
)
TIMESTAMP = re.compile(
    r"(?P<date>.{6,20}?),?[ T](?P<hour>[01]?\d|2[0-3]):(?P<minute>[0-5]\d):(?P<second>[0-5]\d([.,]\d{1,12})?)"
    r"\s?(?P<half>[AP]M)?\s?(Z|UTC|(?P<sign>[+-])(?P<zone_hour>\d\d):?(?P<zone_minute>\d\d)?)?",
    re.IGNORECASE,
)
DATE_ADVICE = "format the column as yyyy-mm-dd hh:mm:ss.000"


def number(value: object, thousands_mark: str) -> float:
    text = str(value).strip()
    if isinstance(value, str):
        mark = rf"[\s'{thousands_mark}]"
        if re.fullmatch(rf"[1-9]\d{{0,2}}({mark}\d{{3}})+([.,]\d+)?", text):
            text = re.sub(mark, "", text)
    with contextlib.suppress(ValueError):
        if math.isfinite(result := float(text.replace(",", "."))):
            return result
    raise ValueError("is not a number")


class Clock:
    """Seconds since the first timestamp. Whether days or months come first matters only once the date changes."""

    def __init__(self) -> None:
        # The first timestamp, under each date format that has fitted every row so far.
        self._origins: dict[str, datetime] = {}

    def seconds(self, value: object) -> float:
        if not (match := TIMESTAMP.fullmatch(str(value).strip())):
            raise ValueError(f"is not a date and a time with seconds; {DATE_ADVICE}")
        time = _time_of_day(match)
        moments = {form: day + time for form, day in _readings(match["date"]).items()}
        self._origins = {form: origin for form, origin in (self._origins or moments).items() if form in moments}
        offsets = {moments[form] - origin for form, origin in self._origins.items()}
        if not offsets:
            raise ValueError(f"has a date of an unknown form, or of another than the rows above; {DATE_ADVICE}")
        if len(offsets) > 1:
            raise ValueError(f"may have its day or its month first; {DATE_ADVICE}")
        return offsets.pop().total_seconds()


@lru_cache(maxsize=4)
def _readings(date: str) -> dict[str, datetime]:
    readings = {}
    for form in DATE_FORMATS:
        with contextlib.suppress(ValueError):
            readings[form] = datetime.strptime(date, form)
    return readings


def _time_of_day(match: re.Match[str]) -> timedelta:
    hour = int(match["hour"])
    if half := match["half"]:
        hour = hour % 12 + (12 if half.upper() == "PM" else 0)
    time = timedelta(hours=hour, minutes=int(match["minute"]), seconds=float(match["second"].replace(",", ".")))
    zone = timedelta(hours=int(match["zone_hour"] or 0), minutes=int(match["zone_minute"] or 0))
    return time + zone if match["sign"] == "-" else time - zone
