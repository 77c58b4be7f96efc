"""A paper's table: a line for each model or mean of seeds, a column for each benchmark or task, and their average."""

import json
import statistics
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import xxhash

from open_r1.evaluation.compare import differing_settings, short_names
from open_r1.evaluation.describing import data_in_words
from open_r1.evaluation.score import Score, left_out
from open_r1.evaluation.table import SEEDS_KEY, csv_of, latex_of, markdown_of
from open_r1.runs.privacy import hidden, without_paths
from open_r1.runs.provenance import NAMING_SETTINGS, Training, by_seed, common_name
from open_r1.utils.files import Record

_AVERAGE = "average"
_LONGEST_SETTING = 48  # characters in a cell
_OF_THE_SCORING = ("protocol", "task_version", "lmms_eval_version")


class Scored(NamedTuple):
    """The content of a `results.json`, with the training of the weights that it scored."""

    results: Record
    training: Training | None = None

    def is_of_the_same_model(self, other: "Scored") -> bool:
        one, two = self.results, other.results
        if one.get("weights") and two.get("weights"):
            return all(one.get(name) == two.get(name) for name in ("weights", "quantization"))
        if self.training and other.training:  # a validation records no weights
            return _origin(self.training) == _origin(other.training)
        return all(one.get(name) == two.get(name) for name in ("model_name_or_path", "step"))

    def is_of_the_same_rows(self, other: "Scored") -> bool:
        one, two = self.results, other.results
        if any(one.get(name) != two.get(name) for name in ("benchmark", "metric") if "benchmark" in {*one, *two}):
            return False
        if one.get("rows_digest") and one["rows_digest"] == two.get("rows_digest"):
            return True
        # A row that was too long for one of the models changes the digest, and format 1 has none.
        is_explained = any(record.get("skipped_rows") or "rows_digest" not in record for record in (one, two))
        return is_explained and (data_in_words(one), _all_rows(one)) == (data_in_words(two), _all_rows(two))


def _origin(training: Training) -> tuple[int | None, Record]:
    """The step and settings that made the weights. A model's manifest hides paths, and its run.json does not."""
    return training.best_step or training.step, hidden(training.settings)


class Cell(NamedTuple):
    value: float
    std: float | None = None  # over seeds


@dataclass
class WideLine:
    name: str
    settings: dict[str, str]
    cells: dict[str, Cell]  # by column; it lacks those in which the model was not scored


@dataclass
class WideTable:
    lines: list[WideLine]
    is_share: dict[str, bool]  # by column: whether its values are from 0 to 1, and higher is better
    notes: list[str]

    @classmethod
    def of(cls, evaluations: Sequence[Scored]) -> "WideTable":
        datasets = _grouped(evaluations, Scored.is_of_the_same_rows)
        headings = dict(zip(_headings([same[0].results for same in datasets]), datasets, strict=True))
        models = _models(headings)
        groups = by_seed(models, lambda model: model.training, _Model.is_asked_like)
        paths = list(dict.fromkeys(model.path for model in models))
        name_of = dict(zip(paths, short_names(paths), strict=True))
        is_share = {column: share for model in models for column, _, share in model.scores()}
        is_share = dict(sorted(is_share.items(), key=lambda item: _place_of(item[0], list(headings))))
        shares = [column for column, share in is_share.items() if share]
        lines, gaps = [], []
        for seeds, settings in zip(groups, _settings(groups, headings), strict=True):
            names = [name_of[model.path] for model in seeds]
            name = f"{common_name(names)} ({len(seeds)} seeds)" if len(seeds) > 1 else names[0]
            lines.append(WideLine(name, settings, _cells(seeds, shares)))
            gaps += _gaps(name, seeds)
        notes = [_key(headings, is_share), *([SEEDS_KEY] if len(groups) < len(models) else []), *gaps]
        notes += [note for model in models for note in model.caveats(name_of[model.path])]
        return cls(lines, is_share | ({_AVERAGE: True} if len(shares) > 1 else {}), notes)

    @property
    def text_columns(self) -> int:
        return 1 + len(self.lines[0].settings)

    def grid(self) -> list[list[str]]:
        """The header and the cells, with shares in points."""

        def text(cell: Cell | None, is_share: bool) -> str:
            numbers = [number for number in cell or () if number is not None]
            return " ± ".join(f"{100 * number:.1f}" if is_share else f"{number:.5g}" for number in numbers)

        header = ["model", *self.lines[0].settings, *self.is_share]
        scores = ([text(line.cells.get(name), share) for name, share in self.is_share.items()] for line in self.lines)
        return [
            header,
            *([one.name, *one.settings.values(), *row] for one, row in zip(self.lines, scores, strict=True)),
        ]

    def formatted(self, style: str) -> str:
        if style == "markdown":
            return markdown_of(self.grid(), self.notes)
        if style == "latex":
            return latex_of(self.grid(), self.text_columns, self.notes)
        parts = Cell._fields if SEEDS_KEY in self.notes else Cell._fields[:1]
        header = [name if part == "value" else f"{name} {part}" for name in self.is_share for part in parts]
        rows: list[list[Any]] = [["model", *self.lines[0].settings, *header]]
        for line in self.lines:
            numbers = [getattr(line.cells.get(name), part, None) for name in self.is_share for part in parts]
            rows.append([line.name, *line.settings.values(), *numbers])
        return csv_of(rows)


@dataclass
class _Model:
    """One model, asked in one way."""

    path: str
    training: Training | None
    evaluations: dict[str, Record] = field(default_factory=dict)  # by heading

    def scores(self) -> Iterator[tuple[str, float | None, bool]]:
        """Yield each column with its value, and whether that is a share. A dataset's tasks each have a column."""
        for heading, results in self.evaluations.items():
            tasks = {name: totals for name, totals in (results.get("by_task") or {}).items() if totals["total"]}
            if len(tasks) > 1:
                yield from ((f"{heading}: {name}", Score.of_results(tasks[name]).value, True) for name in tasks)
            elif "benchmark" not in results or (results["full_score"] and results["score"] is not None):
                yield heading, Score.of_results(results).value, True
            elif results["metric"]:
                yield heading, results["score"], bool(results["full_score"])

    def is_asked_like(self, other: "_Model") -> bool:
        both = self.evaluations.keys() & other.evaluations.keys()
        return not any(_differing(self.evaluations[heading], other.evaluations[heading]) for heading in both)

    def values_of(self, setting: str) -> list[Any]:
        """A setting's value in each evaluation that can have it: only a benchmark has a protocol."""
        usual = "think" if setting == "question_template" else None  # which a validation leaves unset
        having = (one for one in self.evaluations.values() if "benchmark" in one or setting not in _OF_THE_SCORING)
        return [usual if one.get(setting) is None else one[setting] for one in having]

    def caveats(self, name: str) -> Iterator[str]:
        for heading, results in self.evaluations.items():
            counts = {
                "bad rows that were not asked": results.get("failed_rows"),
                "rows left out": left_out(results) + (results.get("unscored") or 0),
                "requests that the judge did not answer": results.get("judge_failures"),
            }
            found = [f"{count} {what}" for what, count in counts.items() if count]
            if "benchmark" in results and results["score"] is None:
                found.append("the task gave no score" + "".join(f", and wrote {file}" for file in results["files"]))
            if found:
                yield f"{name} on {heading}: {'; '.join(found)}."


def _grouped(items: Sequence[Scored], are_alike: Any) -> list[list[Scored]]:
    groups: list[list[Scored]] = []
    for item in items:
        if (group := next((group for group in groups if are_alike(group[0], item)), None)) is None:
            groups.append(group := [])
        group.append(item)
    return groups


def _headings(datasets: Sequence[Record]) -> list[str]:
    """Name each dataset by its benchmark or its files, with more only where that would name two."""

    def spellings(results: Record) -> list[str]:
        name = data_in_words(results) or "data"
        short = ", ".join(part.rpartition("/")[2] for part in name.split(", "))
        longer = f"{name} ({results['metric']})" if "benchmark" in results else name
        return [short, longer, f"{name} (rows {str(results.get('rows_digest', results['total']))[:8]})"]

    options = list(map(spellings, datasets))
    uses = Counter(name for names in options for name in set(names))
    return [next((name for name in names if uses[name] == 1 and name != _AVERAGE), names[-1]) for names in options]


def _place_of(column: str, headings: Sequence[str]) -> int:
    return next(place for place, heading in enumerate(headings) if f"{column}: ".startswith(f"{heading}: "))


def _models(headings: Mapping[str, Sequence[Scored]]) -> list[_Model]:
    """Sort evaluations into lines. A model that was asked the same rows in several ways gets a line for each."""
    heading_of = {id(one): heading for heading, same in headings.items() for one in same}
    models = []
    for own in _grouped([one for same in headings.values() for one in same], Scored.is_of_the_same_model):
        lines: list[_Model] = []
        ways = Counter(heading_of[id(one)] for one in own)
        for one in sorted(own, key=lambda one: -ways[heading_of[id(one)]]):  # the others then join the nearest line
            heading, results = heading_of[id(one)], one.results
            if any(_repeats(results, line.evaluations[heading]) for line in lines if heading in line.evaluations):
                continue
            if not (free := [line for line in lines if heading not in line.evaluations]):
                lines += (free := [_Model(str(results.get("model_name_or_path")), one.training)])
            nearest = min(
                free, key=lambda line: min(len(_differing(results, r)) for r in [*line.evaluations.values()] or [{}])
            )
            nearest.evaluations[heading] = results
        models += lines
    return models


def _differing(one: Record, other: Record) -> list[str]:
    names = differing_settings(one, other) + [name for name in _OF_THE_SCORING if one.get(name) != other.get(name)]
    return names + (["metric"] if one.get("metric", "accuracy") != other.get("metric", "accuracy") else [])


def _repeats(one: Record, other: Record) -> bool:
    return not _differing(one, other) and all(one.get(name) == other.get(name) for name in ("score", "correct"))


def _all_rows(results: Record) -> int:
    return results["total"] + left_out(results) + (results.get("unscored") or 0)


def _cells(seeds: Sequence[_Model], shares: Sequence[str]) -> dict[str, Cell]:
    """Average the seeds in each column that all of them have. The average is of all the shares, or there is none."""
    by_model = [{column: value for column, value, _ in model.scores() if value is not None} for model in seeds]
    for scores in by_model:
        if len(shares) > 1 and scores.keys() >= set(shares):
            scores[_AVERAGE] = statistics.fmean(scores[column] for column in shares)
    columns = {name: [own[name] for own in by_model] for name in by_model[0] if all(name in own for own in by_model)}
    return {
        name: Cell(statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None)
        for name, values in columns.items()
    }


def _gaps(name: str, seeds: Sequence[_Model]) -> list[str]:
    """Explain each cell that is empty because only some of the seeds have a score."""
    counts = Counter(column for model in seeds for column, value, _ in model.scores() if value is not None)
    return [
        f"{name} on {column}: no mean, since only {count} of the seeds had a score."
        for column, count in counts.items()
        if count < len(seeds)
    ]


def _settings(groups: Sequence[Sequence[_Model]], headings: Mapping[str, Sequence[Scored]]) -> list[dict[str, str]]:
    """For each line, the settings in which some lines differ: those of training, and then how they were asked."""
    firsts = [seeds[0] for seeds in groups]
    trained = [_of_training(seeds) for seeds in groups]
    columns: dict[str, list[list[Any]]] = {}
    for name in dict.fromkeys(name for settings in trained for name in settings):
        if len({json.dumps(hidden(own[name], name), default=str) for own in trained if name in own}) > 1:
            columns[name] = [[settings[name]] if name in settings else [] for settings in trained]
    asked = (_differing(same[0].results, one.results) for same in headings.values() for one in same)
    for name in dict.fromkeys(name for names in asked for name in names):
        values = [model.values_of(name) for model in firsts]
        if name in columns and any(own and own[0] not in used for own, used in zip(columns[name], values, strict=True)):
            columns[f"{name} in training"] = columns[name]
        columns[name] = values
    texts = {name: _texts(name, values) for name, values in columns.items()}
    return [{name: cells[index] for name, cells in texts.items()} for index in range(len(groups))]


def _of_training(seeds: Sequence[_Model]) -> dict[str, Any]:
    trainings = [model.training for model in seeds if model.training]
    if not trainings:
        return {}
    settings = {
        name: value for name, value in trainings[0].settings.items() if name not in (*NAMING_SETTINGS, "data_seed")
    }
    seed = ", ".join(sorted(training.seed for training in trainings))
    return {"step": trainings[0].step, "processes": trainings[0].processes, **settings, "seed": seed}


def _texts(name: str, values: Sequence[Sequence[Any]]) -> list[str]:
    """Write each line's values of a setting, short and without folders. A hash tells apart any that look alike."""

    def text(value: Any) -> str:
        if isinstance(value, list) and all(isinstance(item, str) for item in value):
            return " ".join(value)
        return value if isinstance(value, str) else "none" if value is None else json.dumps(value, ensure_ascii=False)

    def joined(own: Sequence[Any]) -> str:
        return ", ".join(dict.fromkeys(map(text, own)))

    shown = {joined(own): joined(without_paths(own, name)) for own in values}
    shown = {
        whole: part if len(part) <= _LONGEST_SETTING else f"{part[:_LONGEST_SETTING]}…" for whole, part in shown.items()
    }
    uses = Counter(shown.values())
    hashed = {whole: f"{part} ({xxhash.xxh32_hexdigest(ascii(whole).encode())[:4]})" for whole, part in shown.items()}
    return [(shown if uses[shown[whole]] == 1 else hashed)[whole] for whole in map(joined, values)]


def _key(headings: Mapping[str, Sequence[Scored]], is_share: Mapping[str, bool]) -> str:
    firsts = {heading: same[0].results for heading, same in headings.items()}
    metrics = [
        f"{heading}: {results.get('metric') or ('a submission' if 'benchmark' in results else 'accuracy')}, "
        f"{_all_rows(results):,} rows"
        for heading, results in firsts.items()
    ]
    others = [column for column, share in is_share.items() if not share]
    return f"{'; '.join(metrics)}." + (f" Not in points, nor in the average: {', '.join(others)}." if others else "")
