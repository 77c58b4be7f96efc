"""Opening a run's data again, since its records hold neither whole chats nor embedded images."""

from dataclasses import dataclass, fields

from open_r1.data.chats import field_names
from open_r1.data.examples import Examples
from open_r1.data.layouts import layout_version_of
from open_r1.data.options import DataOptions
from open_r1.data.splits import Split
from open_r1.utils.errors import UsageError
from open_r1.utils.files import Record
from open_r1.utils.flags import flag


@dataclass
class MovedDataFlags:
    dataset_name: str | None = flag(None, "The data, if it has moved.")
    image_folder: str | None = flag(None, "Its images, if they have moved.")


def reopen_data(
    settings: Record, dataset_name: str | None, image_folder: str | None, split: Split | None = None
) -> Examples:
    """Open a run's training data, or an evaluation's `split`. `dataset_name` and `image_folder` say where it moved."""
    options = {field.name: settings.get(field.name) for field in fields(DataOptions)}
    if dataset_name:
        options |= {"dataset_name": dataset_name, "data_file_paths": None, "image_folders": None}
    options["image_folder"] = image_folder or options["image_folder"]
    options["layout_version"] = layout_version_of(settings)
    teacher_columns = field_names(settings.get("teacher_hint") or "")
    split = split or Split(settings.get("dataset_train_split", "train"))
    try:
        examples = DataOptions(**options).examples(split, False, needs_question=not settings.get("environment"))
        return examples.hiding(teacher_columns)
    except UsageError as error:
        raise UsageError(f"The data cannot be opened. Say where it is with --dataset_name. ({error})") from error
