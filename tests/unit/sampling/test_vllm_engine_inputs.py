"""What a colocated engine is given: its model folder and its stream of weights. No vLLM is needed."""

import os
import shutil
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoProcessor

from open_r1.sampling.vllm.folder import named_by_content, write_model_folder
from open_r1.sampling.vllm.weights import load_all


@pytest.fixture
def draft(tmp_path):
    def make(name, config="{}", weights="first"):
        (folder := tmp_path / name).mkdir()
        (folder / "templates").mkdir()
        (folder / "templates" / "chat.jinja").write_text("template")
        (folder / "config.json").write_text(config)
        (tmp_path / weights).write_text(weights)
        (folder / "model.safetensors").symlink_to(tmp_path / weights)
        return folder

    return make


def texts(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if not path.is_dir()}


def test_a_checkpoint_gets_one_folder_however_its_path_is_spelled(checkpoint, tmp_path):
    (tmp_path / "latest").symlink_to(checkpoint())
    folders = []
    for index, source in enumerate([Path(checkpoint()), tmp_path / "latest"]):
        config, processor = AutoConfig.from_pretrained(source), AutoProcessor.from_pretrained(source)
        write_model_folder(own := tmp_path / str(index), config, processor, [source / "model.safetensors"])
        folders.append(named_by_content(own, tmp_path / "cache"))
        shutil.rmtree(own)  # as an engine does when it closes
    (tmp_path / "latest").unlink()
    assert folders[0] == folders[1] and (folders[0] / "model.safetensors").samefile(f"{checkpoint()}/model.safetensors")
    assert AutoConfig.from_pretrained(folders[0]).model_type == "qwen2_vl"
    with pytest.raises(FileNotFoundError):
        write_model_folder(tmp_path / "gone", config, processor, [tmp_path / "latest" / "model.safetensors"])


def test_other_settings_other_weights_or_another_user_get_another_folder(draft, tmp_path, monkeypatch):
    drafts = [draft("a"), draft("b", config="{ }"), draft("c", weights="other")]
    folders = [named_by_content(own, tmp_path / "cache") for own in drafts]
    assert list(map(texts, folders)) == list(map(texts, drafts))
    monkeypatch.setattr(os, "getuid", lambda: 123456)
    assert len({*folders, named_by_content(drafts[0], tmp_path / "cache")}) == 4


def test_makers_that_race_all_get_the_whole_folder_and_replace_nothing(draft, tmp_path, monkeypatch):
    drafts, barrier, rename = [draft(name) for name in "abcd"], threading.Barrier(4, timeout=30), Path.rename

    def all_at_once(source, target):
        barrier.wait()
        return rename(source, target)

    def make(own):
        folder = named_by_content(own, tmp_path / "cache")
        assert texts(folder) == texts(own)
        return folder, (folder / "config.json").stat().st_ino

    monkeypatch.setattr(Path, "rename", all_at_once)
    with ThreadPoolExecutor(4) as pool:
        ((folder, _),) = set(pool.map(make, drafts))
    assert list(folder.parent.iterdir()) == [folder] and folder.is_relative_to(tmp_path / "cache")


def test_a_damaged_folder_is_repaired_around_the_files_that_are_whole(draft, tmp_path):
    folder = named_by_content(own := draft("a"), tmp_path / "cache")
    whole = (folder / "config.json").stat().st_ino
    shutil.rmtree(folder / "templates")
    (folder / "model.safetensors").unlink()
    for name in ("model.safetensors", "model-stray.safetensors"):
        (folder / name).symlink_to(tmp_path / "nowhere")
    assert named_by_content(own, tmp_path / "cache") == folder and texts(folder) == texts(own)
    assert (folder / "config.json").stat().st_ino == whole
    (folder / "config.json").write_text("")
    assert texts(named_by_content(own, tmp_path / "cache")) == texts(own)


def test_without_a_cache_the_engine_reads_its_own_draft(draft, tmp_path, caplog):
    (tmp_path / "file").touch()
    assert named_by_content(own := draft("a"), tmp_path / "file" / "cache") == own
    assert "Set VLLM_CACHE_ROOT" in caplog.text


class Fusing(torch.nn.Module):
    """Like vLLM's models, it fuses weights, returns its own names and passes over others in silence."""

    def __init__(self):
        super().__init__()
        self.qk, self.norm = torch.nn.Parameter(torch.zeros(2)), torch.nn.Parameter(torch.zeros(1))
        self.calls = 0

    def load_weights(self, weights):
        self.calls += 1
        places = {"q": ("qk", 0), "k": ("qk", 1), "model.norm": ("norm", 0)}
        filled = set()
        for name, weight in weights:
            assert weight.shape == (1,) and weight.dim() == 1 and weight.dtype == torch.float32  # not yet a use
            if name == "stop":
                break
            if name in places:
                own, index = places[name]
                self.get_parameter(own).data[index].copy_(weight.data[0])
                filled.add(own)
        return filled


def stream(*names):
    return lambda: ((name, torch.tensor([index + 1.0])) for index, name in enumerate(names))


def test_all_weights_go_through_one_call_and_are_gathered_one_at_a_time():
    model, alive, held = Fusing(), weakref.WeakSet(), []

    def weights():
        for name, weight in stream("q", "lm_head.weight", "k", "model.norm")():
            held.append(len(alive))
            alive.add(weight)
            yield name, weight

    load_all(model, weights(), is_tied=True)
    assert (model.calls, model.qk.tolist(), model.norm.item()) == (1, [1, 3], 4)
    assert max(held) == 1  # the one that has just been loaded


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("q q.bias k model.norm", r"no place for the weight q\.bias\.$"),
        ("q k model.norm lm_head.weight", r"no place for the weight lm_head\.weight\.$"),
        ("q k model.norm stop later", r"no place for the weight stop, later\.$"),
        ("q k", r"No weight reached vLLM's norm\.$"),
    ],
)
def test_a_weight_that_is_passed_over_among_fused_ones_or_an_unfilled_place_is_named(names, message):
    with pytest.raises(RuntimeError, match=message):
        load_all(Fusing(), stream(*names.split())(), is_tied=False)
