"""Made-up rows in the layouts of the datasets that lmms-eval's tasks read, and a task file of a user's."""

from datasets import Dataset, Image

from tests.support import data, videos

ROWS = 4
LETTERS = "ABCD"


def _mathvista(row):
    is_choice = row % 2
    about = {"split": "testmini", "language": "english", "source": "made up", "category": "math", "task": "counting"}
    return {
        "pid": str(row + 1),
        "question": f"How many in {row}?",
        "query": f"Question: How many in {row}?",
        "image": f"images/{row + 1}.jpg",
        "decoded_image": data.picture((56, 56), row),
        "choices": ["1", "3", "5"] if is_choice else None,
        "unit": None,
        "precision": None,
        "answer": str(row),
        "question_type": "multi_choice" if is_choice else "free_form",
        "answer_type": "text" if is_choice else "integer",
        "metadata": about | {"context": "scene", "grade": "school", "skills": ["arithmetic"]},
    }


def _mathverse(row):
    asked = dict.fromkeys(("question", "query_wo", "query_cot", "question_for_eval"), f"Find angle {row}.")
    about = {"sample_index": str(row), "problem_index": str(row), "problem_version": "Text Dominant"}
    about |= {"question_type": "free-form", "metadata": {"split": "testmini", "subfield": "Angle"}}
    return asked | about | {"image": data.picture((56, 56), row), "answer": str(row)}


def _mmmu(row):
    return {
        "id": f"validation_Math_{row + 1}",
        "question": f"Is <image 1> like <image 2> in {row}?" if row % 2 else f"<image 1> Which in {row}?",
        "options": "['one', 'two', 'three', 'four']",
        "image_1": data.picture((56, 56), row),
        "image_2": data.picture((84, 56), row) if row % 2 else None,
        "answer": LETTERS[row],
        "question_type": "multiple-choice",
    }


def _mmbench(row):
    """Two questions, each in two passes: the second has its options turned, and an index a million higher."""
    question, turn = row % 2, row // 2
    options = dict(zip("AB", ["cat", "dog"][:: -1 if turn else 1], strict=True)) | {"C": "nan", "D": "nan"}
    about = {"category": "pets", "L2-category": "animals", "source": "made up", "split": "dev", "hint": "nan"}
    asked = {"index": question + turn * 1_000_000, "question": f"What is {question}?", "answer": "AB"[turn]}
    return asked | options | about | {"image": data.picture((56, 56), question)}


def _chartqa(row):
    kind = "human_test" if row % 2 else "augmented_test"
    return {
        "type": kind,
        "question": f"Bar {row}?",
        "answer": str(100 + 50 * row),
        "image": data.picture((56, 56), row),
    }


def _docvqa(row):
    asked = {"questionId": str(row), "question": f"Who signed {row}?", "answers": [f"Clerk {row}", "a clerk"]}
    return asked | {"image": data.picture((56, 84), row)}


def _refcoco(row):
    asked = {"question_id": str(row), "answer": [f"thing {row}"], "bbox": [14.0, 7.0, 28.0, 14.0 + row]}
    return asked | {"image": data.picture((56, 56), row)}


def _videomme(row):
    about = {"duration": "short", "domain": "Knowledge", "sub_category": "Astronomy", "task_type": "Counting Problem"}
    asked = {"question_id": f"001-{row}", "question": f"What comes {row}?", "answer": LETTERS[row]}
    return about | asked | {"videoID": f"clip{row % 2}", "options": [f"{letter}. some" for letter in LETTERS]}


# By task: its dataset, subset and split, and a row.
LAYOUTS = {
    "mathvista_testmini_cot": ("AI4Math/MathVista", "default", "testmini", _mathvista),
    "mathverse_testmini": ("CaraJ/MathVerse-lmmseval", "testmini", "testmini", _mathverse),
    "mmmu_val": ("lmms-lab-encoder/MMMU", "default", "validation", _mmmu),
    "mmbench_en_dev": ("lmms-lab-encoder/MMBench", "en", "dev", _mmbench),
    "chartqa": ("lmms-lab-encoder/ChartQA", "default", "test", _chartqa),
    "docvqa_val": ("lmms-lab-encoder/DocVQA", "DocVQA", "validation", _docvqa),
    "docvqa_test": ("lmms-lab-encoder/DocVQA", "DocVQA", "test", lambda row: _docvqa(row) | {"answers": ["?"]}),
    "refcoco_bbox_rec_val": ("lmms-lab-encoder/RefCOCO", "default", "val", _refcoco),
    "videomme": ("lmms-eval/Video-MME", "videomme", "test", _videomme),
}


def write_dataset(folder, subset, splits):
    """A clone of a Hub dataset."""
    (folder / subset).mkdir(parents=True)
    card = f"---\nconfigs:\n- config_name: {subset}\n  data_files:\n"
    for split, rows in splits.items():
        dataset = Dataset.from_list(rows)
        for name in (name for name, feature in dataset.features.items() if name == "image_2"):
            dataset = dataset.cast_column(name, Image())
        dataset.to_parquet(folder / subset / f"{split}.parquet")
        card += f"  - split: {split}\n    path: {subset}/{split}.parquet\n"
    (folder / "README.md").write_text(f"{card}---\n")


def write_datasets(folder):
    """Every dataset of `LAYOUTS`, and Video-MME's clips where its task looks for them if `folder` is HF_HOME."""
    by_dataset = {}
    for name, subset, split, row in LAYOUTS.values():
        by_dataset.setdefault((name, subset), {})[split] = list(map(row, range(ROWS)))
    for (name, subset), splits in by_dataset.items():
        write_dataset(folder / name, subset, splits)
    (folder / "videomme" / "data").mkdir(parents=True)
    for clip in range(2):
        videos.write_clip(folder / "videomme" / "data" / f"clip{clip}.mp4", videos.numbered(20 + 10 * clip, (56, 56)))
    return folder


def write_task(folder, name, rows, **settings):
    """A task file, with its rows of `image`, `question` and `answer`."""
    folder.mkdir(exist_ok=True)
    Dataset.from_list(rows).to_parquet(folder / f"{name}.parquet")
    (folder / "own.py").write_text("def pictures(row):\n    return [row['image'].convert('RGB')]\n")
    task = {
        "task": name,
        "dataset_path": "parquet",
        "dataset_kwargs": {"data_files": {"test": str(folder / f"{name}.parquet")}},
        "test_split": "test",
        "output_type": "generate_until",
        "doc_to_text": "question",
        "doc_to_target": "answer",
        "generation_kwargs": {"max_new_tokens": 5},
        "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
        "metadata": {"version": 1.5},
    }
    text = "".join(f"{key}: {value}\n" for key, value in (task | settings).items())
    (folder / f"{name}.yaml").write_text(f"{text}doc_to_visual: !function own.pictures\n")
    return folder
