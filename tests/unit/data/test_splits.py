"""Which rows each command reads, from folders, mixes and the Hub."""

import json
import random
from pathlib import Path

import datasets
import pytest

from open_r1.cli import main
from open_r1.config.arguments import ScriptArguments
from open_r1.utils.errors import UsageError
from tests.support import data
from tests.support.dataset_hub import go_offline


def rows(question, answer="7", count=1, **columns):
    return [{"question": question, "answer": answer, **columns}] * count


@pytest.fixture
def folder(tmp_path):
    """Writes files whose one question is the file's name."""

    def written(names, withheld=()):
        for name in names.split():
            file = tmp_path / "rows" / (name if "." in name else f"{name}.jsonl")
            file.parent.mkdir(parents=True, exist_ok=True)
            data.write_jsonl(file, rows(name, None if name in withheld else "7"))
        return tmp_path / "rows"

    return written


def opened(name, with_eval=False, **flags):
    """The questions that a run would train and validate on."""
    found = ScriptArguments(dataset_name=str(name), **flags).open_data(True, with_eval, None)
    return [examples and " ".join(dict.fromkeys(example.question for example in examples)) for examples in found]


@pytest.fixture
def command(capsys, checkpoint, tmp_path_factory):
    """The questions that `eval` or `generate` asked, or the message of a command that refuses."""

    def run(name, dataset, *flags, status=0):
        out = tmp_path_factory.mktemp("out")
        answering = ["--output_dir", out, "--max_completion_length=1"] if name in ("eval", "generate") else []
        capsys.readouterr()
        words = [name, "--dataset_name", dataset, "--model_name_or_path", checkpoint(), *answering, *flags]
        assert main(list(map(str, words))) == status
        if status:
            return capsys.readouterr().err
        records = data.read_jsonl(out / ("predictions.jsonl" if name == "eval" else "answers.jsonl"))
        return " ".join(dict.fromkeys(record["question"] for record in records))

    return run


@pytest.mark.parametrize(
    ("trained", "held_out"),
    [
        ("trainset", "testset"),
        ("data", "heldout"),
        ("data/rows", "held-out/rows"),
        ("data_1 data_2", "Hold_Out"),
        ("TrainingData", "test_set"),
        ("train", "dev"),
        ("train", "testmini"),
        ("refcoco_train", "refcoco_testA"),
        ("train/a train/b", "eval/val2014"),
        ("train_part1 train_part2", "test"),
    ],
)
def test_each_file_is_its_split(folder, command, trained, held_out):
    path = folder(f"{trained} {held_out}")
    assert opened(path, with_eval=True) == [trained, held_out]
    assert command("eval", path) == held_out


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("first second", "first.jsonl, second.jsonl, whose names give no split"),
        ("train mine", "mine.jsonl, whose names give no split"),
        ("all test", "all.jsonl, whose names give no split"),
        ("data train test", "data.jsonl, whose names give no split"),
        ("data/all data/test val", "all.jsonl, whose names give no split"),
        ("train_part1 train_part2_from_val test", "train_part2_from_val.jsonl, whose name speaks both"),
        ("train/a test/like_train", "like_train.jsonl, whose name speaks both"),
        ("train_1.jsonl train_2.json", "train_2.json beside train_1.jsonl"),
    ],
)
def test_a_file_that_could_be_on_either_side_is_refused(folder, command, no_weights_load, names, message):
    path = folder(names)
    with pytest.raises(UsageError, match=message):
        opened(path)
    for name, *flags in (["check"], ["plan"], ["eval", "--dataset_split=train"]):
        assert message in command(name, path, *flags, status=2)


@pytest.mark.parametrize("names", ["rows", "rows rows_2", "part-00000-of-00002 part-00001-of-00002", "0 1"])
def test_shards_with_no_split_are_read_as_a_single_file_is(folder, command, names):
    path = folder(names)
    assert opened(path) == [names, None] and command("eval", path) == names
    with pytest.raises(UsageError, match="no held-out split"):
        opened(path, with_eval=True)


def test_what_holds_no_rows_does_not_get_in_the_way(folder, command):
    path = folder("train train.json test run/rollouts run/validation/predictions eval/predictions")
    for name in ("stats.json", "train_stats.json", "run/run.json", "eval/results.json"):
        (path / name).write_text('{"rows": 1}')
    assert opened(path, with_eval=True) == ["train", "test"]
    (path / "more.json").write_text(json.dumps({"data": rows("more")}))
    with pytest.raises(UsageError, match=r"holds more\.json, whose"):
        opened(path)


def test_other_data_is_validated_on_by_its_held_out_split(folder, tmp_path):
    path, own = folder("train val"), data.write_jsonl(tmp_path / "own.jsonl", rows("own"))
    assert opened(own, True, eval_dataset_name=str(path)) == ["own", "val"]
    assert opened(own, True, eval_dataset_name=str(path), dataset_test_split="train") == ["own", "train"]
    for split in (None, "test"):  # every earlier run.json has the latter
        assert opened(path, True, eval_dataset_name=str(own), dataset_test_split=split) == ["train", "own"]
    with pytest.raises(UsageError, match=r"no split 'dev'.* train, val\. Name one with --dataset_test_split"):
        opened(own, True, eval_dataset_name=str(path), dataset_test_split="dev")
    (path / "val.jsonl").unlink()
    with pytest.raises(UsageError, match="no held-out split"):
        opened(own, True, eval_dataset_name=str(path))


def test_a_split_that_is_trained_on_is_not_held_out(folder):
    path = folder("test val")
    for other in (None, str(path)):
        assert opened(path, True, dataset_train_split="test", eval_dataset_name=other) == ["test", "val"]


@pytest.mark.parametrize("name", ["eval", "generate"])
def test_train_is_answered_only_by_name_or_as_a_single_file(folder, command, name):
    path = folder("train")
    assert "no held-out split. Its splits: train. Name one with --dataset_split" in command(name, path, status=2)
    assert command(name, path, "--dataset_split=train") == command(name, path / "train.jsonl") == "train"


def test_the_user_chooses_between_equals(folder, command):
    path = folder("train testA testB")
    assert "splits testa and testb. Choose one with --dataset_split" in command("eval", path, status=2)
    assert command("eval", path, "--dataset_split=testB") == "testB"


def test_only_a_score_passes_over_a_split_without_answers(folder, command):
    path = folder("train dev val test", withheld=["test"])
    assert opened(path, with_eval=True) == ["train", "val"]
    assert (command("eval", path), command("generate", path)) == ("val", "test")


def test_withheld_answers_are_not_scored(tmp_path, command):
    saved = {"test": rows("test", "hidden", 10), "dev": rows("dev")}
    datasets.DatasetDict({name: datasets.Dataset.from_list(own) for name, own in saved.items()}).save_to_disk(tmp_path)
    assert command("eval", tmp_path) == "dev"
    assert "answers withheld" in command("eval", tmp_path, "--dataset_split=test", status=2)


def test_each_entry_of_a_mix_gives_its_own_held_out_split(folder, command):
    path = folder("a/train a/dev b/trainset b/testset")
    (mix := path.with_name("mix.yaml")).write_text("datasets: [{json_path: rows/a}, {json_path: rows/b}]")
    assert opened(mix, with_eval=True) == ["a/train b/trainset", "a/dev b/testset"]
    assert command("eval", mix) == "a/dev b/testset"
    mix.write_text("datasets: [{json_path: rows/a}, {json_path: rows/b, split: test}]")
    assert opened(mix) == ["a/train b/testset", None] and command("eval", mix) == "a/dev b/testset"
    with pytest.raises(UsageError, match="fixed at test, so it has no held-out split"):
        opened(mix, with_eval=True)
    assert "fixed at test, so it has no split 'train'" in command("eval", mix, "--dataset_split=train", status=2)


def heavy(question, answer):
    return [
        row | {"blob": random.Random(seed).randbytes(50_000)} for seed, row in enumerate(rows(question, answer, 20))
    ]


@pytest.mark.parametrize(
    ("withheld", "answer", "split"),
    [(None, "7", "testmini"), ("", "7", "testmini"), ("?", "B", "validation"), (["", ""], ["a", "b"], "validation")],
)
def test_of_a_hub_dataset_only_the_split_with_answers_is_fetched(dataset_hub, command, withheld, answer, split):
    splits = {"train": heavy("train", answer), "test": heavy("test", withheld), split: rows(split, answer)}
    dataset_hub.publish("some/one", {"default": splits})
    assert command("eval", "some/one") == split
    served = {Path(file).name.partition("-")[0]: size for file, size in dataset_hub.served.items()}
    assert "train" not in served and served["test"] < 200_000  # of a million


def test_a_hub_split_may_lack_the_column_of_answers(dataset_hub, command):
    dataset_hub.repositories["some/one"] = {"test.csv": b"question\ntest\n", "dev.csv": b"question,answer\ndev,7\n"}
    assert command("eval", "some/one") == "dev"


def test_a_hub_datasets_subsets_are_listed(dataset_hub, command, tmp_path):
    subsets = {
        name: {
            "validation": [{"question": name, "answers": ["a", "b"]}],
            "test": [{"question": "test", "answers": None}],
        }
        for name in ("Documents", "Charts")
    }
    dataset_hub.publish("some/one", subsets)
    listed = "Set --dataset_config to one of Documents, Charts."
    assert f"some/one has several subsets. {listed}" in command("eval", "some/one", status=2)
    assert f"no subset charts. {listed}" in command("eval", "some/one", "--dataset_config=charts", status=2)
    assert command("eval", "some/one", "--dataset_config=Charts") == "Charts"
    own = data.write_jsonl(tmp_path / "own.jsonl", rows("own"))
    with pytest.raises(UsageError, match="Set --eval_dataset_config to one of"):
        opened(own, True, eval_dataset_name="some/one")
    assert opened(own, True, eval_dataset_name="some/one", eval_dataset_config="Documents") == ["own", "Documents"]


def test_what_was_fetched_is_read_again_without_the_hub(dataset_hub, command, monkeypatch):
    splits = {"train": rows("train"), "test": rows("test", ""), "testmini": rows("testmini"), "dev": rows("dev")}
    for name in ("some/one", "some/whole"):
        dataset_hub.publish(name, {"default": splits})
    assert command("eval", "some/one", "--dataset_split=dev") == "dev" and command("eval", "some/one") == "testmini"
    datasets.load_dataset("some/whole")
    go_offline(monkeypatch)
    assert command("eval", "some/one") == command("eval", "some/whole") == "testmini"
    assert "split train of some/one has not been fetched" in command("check", "some/one", status=2)
    assert "the Hub did not serve it" in command("check", "some/other", status=2)


def test_a_hub_dataset_that_has_changed_is_fetched_again(dataset_hub):
    for question in ("old", "new"):
        dataset_hub.publish("some/one", {"default": {"train": rows(question), "test": rows("test")}})
        assert opened("some/one", with_eval=True) == [question, "test"]


def test_a_hub_repository_with_no_card_is_divided_as_a_folder_is(dataset_hub, folder):
    files = {file.name: file.read_bytes() for file in folder("trainset testset valset", withheld=["testset"]).iterdir()}
    dataset_hub.repositories["some/one"] = files
    assert opened("some/one", with_eval=True) == ["trainset", "valset"]
    card = b"---\nconfigs:\n- config_name: default\n  data_files: [trainset.jsonl, valset.jsonl]\n---\n"
    dataset_hub.repositories["some/other"] = files | {"README.md": card}
    assert opened("some/other") == ["trainset valset", None]


@pytest.mark.parametrize("names", ["train train_unseen test", "train train_1k test", "train test test_predictions"])
def test_a_variant_beside_a_split_is_not_taken_for_more_of_it(folder, names):
    with pytest.raises(UsageError, match="may be more rows, a part of them or another split"):
        opened(folder(names), with_eval=True)


def test_a_config_that_spells_out_trls_test_split_validates_on_the_held_out_one(folder):
    rows = folder("train val")
    assert opened(rows, True, dataset_test_split="test") == ["train", "val"]
    assert opened(rows / "train.jsonl", True, dataset_test_split="test", eval_dataset_name=str(rows))[1] == "val"
