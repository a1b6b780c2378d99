"""Detections and time recorded, for each site and each hour of the calendar."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from typing import Any

from aedfast.labels.tables import encode_rows, quote_cell
from aedfast.types import Analysis

SECONDS_PER_HOUR = 3600
HEADINGS = ["site", "label", "date", "hour", "detections", "hours_recorded", "per_hour"]
_EPOCH = datetime(1970, 1, 1)


class Activity:
    """Hours are numbered from 1970 on the recordings' clock. An event counts where it begins.

    ``sites`` and ``starts`` have an entry per recording. One without a start is only counted.
    """

    def __init__(
        self, classes: Sequence[str], sites: Sequence[str], starts: Sequence[datetime | None]
    ) -> None:
        self._classes, self._sites, self.starts = classes, sites, starts
        self._seconds: dict[str, dict[int, float]] = defaultdict(lambda: defaultdict(float))
        self._counts: dict[tuple[str, str], Counter[int]] = defaultdict(Counter)
        self.n_undated = 0

    def add_recording(self, index: int, analysis: Analysis) -> None:
        site, start = self._sites[index], self.starts[index]
        if start is None:
            self.n_undated += 1
            return
        first_hour, remainder = divmod(start - _EPOCH, timedelta(hours=1))
        begin = remainder.total_seconds()
        end = begin + analysis.seconds
        last = int(max(end - 1e-6, begin) // SECONDS_PER_HOUR)
        for hour in range(last + 1):
            seconds = min(end, (hour + 1) * SECONDS_PER_HOUR) - max(begin, hour * SECONDS_PER_HOUR)
            self._seconds[site][first_hour + hour] += seconds
        for event in analysis.events:
            hour = min(int((begin + event.onset) // SECONDS_PER_HOUR), last)
            self._counts[site, event.label][first_hour + hour] += 1

    @property
    def sites(self) -> list[str]:
        """The sites that have a dated recording."""
        return sorted(self._seconds)

    def to_dict(self) -> dict[str, Any]:
        """Return the data of the report's charts.

        A site has its ``hours``, the ``seconds`` recorded in each, and the ``counts`` in each for
        the classes that were detected there, by class index.
        """
        sites = []
        for name in self.sites:
            hours = sorted(self._seconds[name])
            seconds = [round(self._seconds[name][hour], 6) for hour in hours]
            counts = {
                column: [by_hour[hour] for hour in hours]
                for column, label in enumerate(self._classes)
                if (by_hour := self._counts.get((name, label)))
            }
            sites.append({"name": name, "hours": hours, "seconds": seconds, "counts": counts})
        return {"classes": self._classes, "sites": sites}

    def encode_table(self, delimiter: str) -> Iterator[bytes]:
        """Yield the table in parts. It has a row for each site, class and recorded hour."""
        yield encode_rows([HEADINGS], delimiter)
        for site in self.sites:
            for label in self._classes:
                names = quote_cell(site, delimiter), quote_cell(label, delimiter)
                counts, rows = self._counts.get((site, label), Counter()), []
                for hour, seconds in sorted(self._seconds[site].items()):
                    time, hours = _EPOCH + timedelta(hours=hour), seconds / SECONDS_PER_HOUR
                    cells = time.date(), time.hour, counts[hour]
                    rows.append(
                        [*names, *map(str, cells), f"{hours:.7g}", f"{counts[hour] / hours:.7g}"]
                    )
                yield encode_rows(rows, delimiter)
