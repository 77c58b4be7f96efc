"""What becomes of each column of a source: it is shown to the model, graded against, or neither."""

import functools
import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

_HEADINGS = {"shown": "shown to the model", "graded": "graded against", "neither": "neither"}
_SOURCES_NAMED = 3


class ColumnUse(NamedTuple):
    """One row's columns, spelled as the data has them. A dialogue is both shown and graded against."""

    columns: tuple[str, ...] = ()
    shown: tuple[str, ...] = ()
    graded: tuple[str, ...] = ()  # or, in a trainer that samples nothing, trained on

    def graded_by(self, rewards: Iterable[Any]) -> "ColumnUse":
        """Add the columns that these rewards' signatures name."""
        named = {name for reward in rewards if inspect.isfunction(reward) for name in _parameters(reward)}
        if self.graded:  # whichever column that is, rewards get it as `solution`
            named.discard("solution")
        added = [column for column in self.columns if column in named - {*self.shown, *self.graded}]
        return self._replace(graded=(*self.graded, *added))


@functools.lru_cache(maxsize=1024)
def column_use(columns: tuple[str, ...], shown: tuple[str, ...], graded: tuple[str, ...]) -> ColumnUse:
    """Build a row's record from the names that were looked up, which may be in another case or have a dot."""

    def spelled(names: Sequence[str]) -> tuple[str, ...]:
        keys = {key for name in names for key in (name.strip().lower(), name.lower().partition(".")[0])}
        return tuple(column for column in columns if column.strip().lower() in keys)

    return ColumnUse(columns, spelled(shown), spelled(graded))


def account(uses: Mapping[str, Sequence[ColumnUse]]) -> list[dict[str, list[str]]]:
    """Sort each source's columns by what any of its rows does with them. Sources that agree share an entry."""
    sources_of: dict[tuple[tuple[str, ...], ...], list[str]] = {}
    for source, rows in uses.items():
        columns = dict.fromkeys(column for row in rows for column in row.columns)
        shown = tuple(column for column in columns if any(column in row.shown for row in rows))
        graded = tuple(column for column in columns if any(column in row.graded for row in rows))
        neither = tuple(column for column in columns if column not in shown + graded)
        sources_of.setdefault((shown, graded, neither), []).append(source)
    return [
        {"sources": sources, **{key: list(names) for key, names in zip(_HEADINGS, sorted_columns, strict=True)}}
        for sorted_columns, sources in sources_of.items()
    ]


def account_lines(entries: Sequence[Mapping[str, Sequence[str]]]) -> list[str]:
    """Return a line for each entry of `account`, which names its sources if there are other entries."""
    lines = []
    for entry in entries:
        line = "; ".join(f"{heading}: {', '.join(entry[key]) or 'none'}" for key, heading in _HEADINGS.items())
        sources = ", ".join(entry["sources"][:_SOURCES_NAMED]) + (", …" if entry["sources"][_SOURCES_NAMED:] else "")
        lines.append(f"in {sources}, {line}" if len(entries) > 1 else line)
    return lines


def _parameters(function: Any) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [one.name for one in parameters if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)]
