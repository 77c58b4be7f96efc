"""Log-probs and gradients against plain transformers, one completion at a time."""

import copy
import gc
import weakref

import peft
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from open_r1.data.options import DataOptions
from open_r1.data.replies import REPLIES_OF
from open_r1.data.splits import Split
from open_r1.modeling.families import FAMILIES
from open_r1.modeling.prompt import Group
from open_r1.sharing import head, mlp
from open_r1.sharing.scoring import prepare_model
from open_r1.trainer import DPOTrainer, SFTTrainer
from open_r1.utils.errors import UsageError
from tests.support import data, plain, replies
from tests.support.checkpoints import EXPERT_FAMILIES, SHARED_FAMILIES, TEXT_FAMILIES, load
from tests.support.scoring import Scored
from tests.support.training import make_trainer, perturb, record_calls, vision_tower


def assert_matches_plain_transformers(scored, folder):
    scores = scored.score(temperature=0.7, entropy_gradient=True)
    weights = torch.randn(2, *scores.log_probs.shape)
    (scores.log_probs * weights[0] + scores.entropies * weights[1]).sum().backward()

    model, processor = load(folder)
    pairs = [(row, c) for row, group in zip(scored.rows, scored.groups, strict=True) for c in group.completions]
    for index, (row, completion) in enumerate(pairs):
        expected = torch.stack(plain.log_probs(model, processor, row, completion, temperature=0.7))
        actual = torch.stack([scores.log_probs[index], scores.entropies[index]])
        torch.testing.assert_close(actual[:, : len(completion)], expected, rtol=1e-4, atol=1e-5)
        assert not actual[:, len(completion) :].any()
        (expected * weights[:, index, : len(completion)]).sum().backward()
    plain.assert_same_gradients(plain.gradients(scored.model), plain.gradients(model))


@pytest.mark.parametrize("checkpointing", [None, {"use_reentrant": False}, {"use_reentrant": True}], ids=str)
@pytest.mark.parametrize("family", [*SHARED_FAMILIES, *EXPERT_FAMILIES])
def test_packed_sequences_match_plain_transformers(checkpoint, family, checkpointing):
    """Each row meets its own pixels, positions and temperature."""
    if family == "gemma4" and checkpointing == {"use_reentrant": True}:
        pytest.skip("refused, since it drops the gradient of reused keys")
    scored = Scored(checkpoint(family))
    assert scored.path is not None
    if checkpointing:
        scored.model.gradient_checkpointing_enable(checkpointing)
    assert_matches_plain_transformers(scored, checkpoint(family))
    assert all(parameter.grad.any() for parameter in vision_tower(scored.model).parameters() if parameter.dim() > 1)


@pytest.mark.parametrize("share", [True, False])
@pytest.mark.parametrize("family", TEXT_FAMILIES)
def test_text_models_match_plain_transformers(checkpoint, family, share):
    scored = Scored(checkpoint(family), share, sizes=[[]] * 4)
    assert (scored.path is not None) == share
    scored.model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_matches_plain_transformers(scored, checkpoint(family))


def test_every_family_in_the_table_is_tested():
    assert {*SHARED_FAMILIES, *TEXT_FAMILIES, *EXPERT_FAMILIES} - {"gemma4-moe"} == FAMILIES.keys()


@pytest.mark.parametrize("family", [*SHARED_FAMILIES, "llava", *EXPERT_FAMILIES, "gemma2"])
def test_the_unshared_path_matches_plain_transformers(checkpoint, family):
    scored = Scored(checkpoint(family), share=False, sizes=[[], []] if family == "gemma2" else data.MIXED_SIZES)
    assert_matches_plain_transformers(scored, checkpoint(family))


@pytest.mark.parametrize("family", SHARED_FAMILIES)
def test_a_prepared_model_still_answers_ordinary_calls(checkpoint, family):
    scored, (fresh, processor) = Scored(checkpoint(family)), load(checkpoint(family))
    row = scored.rows[2]
    assert plain.greedy(scored.model.eval(), processor, row, 6) == plain.greedy(fresh, processor, row, 6)


def assert_a_deep_copy_runs_its_own_weights(scored, plain_model):
    """`plain_model` has the layers of `scored.model`, and none of our patches or TRL's."""
    original, scored.model = scored.model, copy.deepcopy(scored.model).eval()
    perturb(scored.model, scale=0.5)
    plain_model.eval().load_state_dict(scored.model.state_dict())
    processor, row, group = scored.encoder.processor, scored.rows[0], scored.groups[0]
    assert plain.greedy(scored.model, processor, row, 4) == plain.greedy(plain_model, processor, row, 4)

    completion = group.completions[0]
    expected = plain.log_probs(plain_model, processor, row, completion)[0]
    expected.sum().backward()
    ordinary = plain.log_probs(scored.model, processor, row, completion)[0]
    for actual in (ordinary, scored.score([Group(group.prompt, [completion])]).log_probs[0]):
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
        scored.model.zero_grad()
        actual.sum().backward()
        tolerance = 3e-4 if plain_model.config.model_type == "glm4v" else 1e-4  # its tiny checkpoint is the sharpest
        plain.assert_same_gradients(plain.gradients(scored.model), plain.gradients(plain_model), tolerance)
    assert not plain.gradients(original)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_deep_copy_runs_its_own_weights_and_lets_the_original_go(checkpoint, family):
    scored = Scored(checkpoint(family), sizes=[[]] if family in TEXT_FAMILIES else data.ONE_IMAGE_EACH[:1])
    original_modules = weakref.WeakSet(scored.model.modules())
    assert_a_deep_copy_runs_its_own_weights(scored, load(checkpoint(family))[0])
    gc.collect()
    assert not original_modules


def test_a_deep_copy_of_a_model_that_was_prepared_twice_runs_its_own_weights(checkpoint):
    scored = Scored(checkpoint(), share=False)
    prepare_model(scored.model, None)
    assert_a_deep_copy_runs_its_own_weights(scored, load(checkpoint())[0])


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("kind", [None, SFTTrainer, DPOTrainer], ids=["grpo", "sft", "dpo"])
def test_a_deep_copy_of_a_trainers_model_runs_its_own_weights(checkpoint, tmp_path, kind, lora):
    """TRL has patched `forward` before we do."""
    adapter = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    options = {"peft_config": copy.deepcopy(adapter)} if lora else {}
    if kind is None:
        trainer = make_trainer(checkpoint(), tmp_path, trainer_options=options)
    else:
        source = DataOptions(replies.write_rows(tmp_path / "data"))
        rows = source.examples(Split(), False, replies=REPLIES_OF[kind.command])
        args = kind.config_class(str(tmp_path / "run"), per_device_train_batch_size=2, gradient_checkpointing=False)
        trainer = kind(checkpoint(), args, rows, **options)
    scored, (plain_model, processor) = Scored(checkpoint()), load(checkpoint())
    scored.model = trainer.model
    assert_a_deep_copy_runs_its_own_weights(scored, peft.get_peft_model(plain_model, adapter) if lora else plain_model)

    inputs = plain.whole_inputs(processor, scored.rows[0], [1, 2])
    for model in (trainer.model, scored.model):
        fused = model(**inputs, labels=inputs["input_ids"], fused_lm_head=True).log_probs[0, -2:]
        torch.testing.assert_close(fused, plain.log_probs(model, processor, scored.rows[0], [1, 2])[0])


@pytest.mark.parametrize("share", [True, False])
def test_positions_left_by_generation_are_not_reused(checkpoint, share):
    scored = Scored(checkpoint(), share)
    fresh = scored.score().log_probs
    plain.greedy(scored.model, scored.encoder.processor, scored.rows[2], 2)
    assert scored.model.model.rope_deltas.any()
    assert torch.equal(scored.score().log_probs, fresh)


@pytest.mark.parametrize("family", SHARED_FAMILIES)
def test_a_filler_image_changes_nothing(checkpoint, family):
    scored = Scored(checkpoint(family), sizes=[[], []])
    scored.path = type(scored.path)(scored.path.family, dummy_prompt=scored.encoder.smallest_image_prompt())
    with_dummy_prompt = scored.score().log_probs
    with_dummy_prompt.sum().backward()
    assert not any(parameter.grad.any() for parameter in vision_tower(scored.model).parameters() if parameter.dim() > 1)
    torch.testing.assert_close(with_dummy_prompt, Scored(checkpoint(family), sizes=[[], []]).score().log_probs)


def test_equal_completions_are_computed_once(checkpoint):
    scored = Scored(checkpoint(), sizes=data.MIXED_SIZES[:2])
    repeating = [[1, 2], [3], [1, 2], [1], [3]]
    scored.groups = [Group(group.prompt, repeating) for group in scored.groups]
    tokens = record_calls(scored.model.get_input_embeddings(), lambda args, _: args[0].numel())
    assert_matches_plain_transformers(scored, checkpoint())
    assert tokens == [sum(len(group.prompt) - 1 + 4 for group in scored.groups)]


@pytest.mark.parametrize("family", SHARED_FAMILIES)
def test_lean_mlps_keep_less_and_multiply_no_more(checkpoint, family, monkeypatch):
    def kept_and_multiplied():
        scored, kept = Scored(checkpoint(family)), {}

        def keep(tensor):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with FlopCounterMode(display=False) as counter:
            with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
                log_probs = scored.score().log_probs
            log_probs.sum().backward()
        return sum(kept.values()), counter.get_total_flops()

    lean = kept_and_multiplied()
    monkeypatch.setattr(mlp, "_LAYOUTS", ())
    whole = kept_and_multiplied()
    assert lean[0] < whole[0] and lean[1] == whole[1]


class LiveLogits(TorchDispatchMode):
    """The most rows of logits in one tensor, and in all the tensors alive at one time."""

    def __init__(self, vocabulary):
        super().__init__()
        self.vocabulary, self.live, self.largest, self.peak = vocabulary, weakref.WeakValueDictionary(), 0, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        is_logits = isinstance(result, torch.Tensor) and result.dim() > 1 and result.size(-1) == self.vocabulary
        if is_logits and result.is_contiguous():  # the head's transposed weight is not
            self.live[id(result.untyped_storage())] = result.untyped_storage()
            self.largest = max(self.largest, result.numel() // self.vocabulary)
            self.peak = max(self.peak, sum(storage.nbytes() for storage in self.live.values()) // 4 // self.vocabulary)
        return result


@pytest.mark.parametrize("share", [True, False])
def test_logits_exist_for_one_mini_batch_at_a_time_in_both_passes(checkpoint, share):
    scored = Scored(checkpoint(), share)
    groups = [Group(scored.groups[0].prompt, [[1, 2, 3, 4, last] for last in range(24)])]
    for mini_batch_size, rows_at_once in ((1, 5), (2, 10), (0, 120)):
        with LiveLogits(scored.model.config.text_config.vocab_size) as logits:
            scored.score(groups, mini_batch_size=mini_batch_size).log_probs.sum().backward()
        assert logits.largest == rows_at_once
        assert logits.peak <= 6 * rows_at_once  # logits, log-probs, their gradients and temporaries


@pytest.mark.parametrize("mini_batch_size", [1, 3, 100, "automatic"])
def test_the_mini_batch_size_never_changes_the_result(checkpoint, mini_batch_size, monkeypatch):
    whole, split = Scored(checkpoint()), Scored(checkpoint())
    expected = whole.score().log_probs
    if mini_batch_size == "automatic":
        mini_batch_size = 0
        monkeypatch.setattr(head, "TOKENS_AT_ONCE", 4)
    actual = split.score(mini_batch_size=mini_batch_size).log_probs
    torch.testing.assert_close(actual, expected)
    (actual.sum() + expected.sum()).backward()
    plain.assert_same_gradients(plain.gradients(split.model), plain.gradients(whole.model))


def test_a_model_that_changes_its_logits_in_an_unknown_way_is_refused(checkpoint, monkeypatch):
    scored = Scored(checkpoint("gemma2"), share=False, sizes=[[]])
    monkeypatch.setattr("open_r1.sharing.unshared.finish_logits", lambda logits, config: logits)
    with pytest.raises(UsageError, match="gemma2 changes its logits"):
        scored.score()
