"""Log-probs under other images, against plain transformers on a row that has those."""

import pytest
import torch
from PIL import ImageOps

from open_r1.utils.errors import FunctionFailed, UsageError
from tests.support import data, plain
from tests.support.algorithms import inverted, perception_loss, plain_perception_loss
from tests.support.checkpoints import SHARED_FAMILIES, load
from tests.support.training import make_trainer, record_calls, rollouts, train, vision_tower
from tests.support.turns import Pictures, recorded_log_probs

SIZES = [[(84, 56), (56, 56)], []]
FUNCTIONS = {"contrast_images_func": inverted, "loss_func": perception_loss}


def contrasting(folder, output_dir, options=FUNCTIONS, sizes=SIZES, **flags):
    flags = {"shuffle_dataset": False, "beta": 0.0} | flags
    return make_trainer(folder, output_dir, data.dataset(sizes), trainer_options=options, **flags)


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        *((family, {"max_tokens_per_pass": 20}) for family in SHARED_FAMILIES),
        ("qwen2_vl", {}),
        ("qwen3_vl", {"freeze_vision": True}),
        ("qwen2_vl", {"share_prompt": False}),
    ],
    ids=str,
)
def test_the_gradient_goes_through_both_prompts(checkpoint, tmp_path, family, flags):
    (gradients,) = train(contrasting(checkpoint(family), tmp_path, **flags))
    model, processor = load(checkpoint(family))
    model.double()  # in fp32, the reference's own rounding comes to 2e-4 of some towers' gradients
    plain_perception_loss(model, processor, data.rows(SIZES), rollouts(tmp_path)).backward()
    expected = {n: g for n, g in plain.gradients(model).items() if not ("freeze_vision" in flags and "visual" in n)}
    plain.assert_same_gradients({n: g for n, g in gradients.items() if n in expected or g.any()}, expected)


def test_it_costs_one_more_prompt_for_the_whole_group(checkpoint, tmp_path):
    trainer = contrasting(checkpoint(), tmp_path, sizes=[[(84, 56)]] * 2)
    patches = record_calls(vision_tower(trainer.model), lambda args, kwargs: len(args[0]))
    train(trainer)
    assert sum(patches) == 2 * 2 * 24


def test_the_token_functions_get_them_after_turns_too(checkpoint, tmp_path):
    seen = []

    def by_perception(advantages, contrast_log_probs):
        seen.extend(contrast_log_probs)
        return torch.ones_like(advantages)

    options = {"contrast_images_func": inverted, "token_weight_func": by_perception, "environment": Pictures}
    train(contrasting(checkpoint(), tmp_path, options, max_turns=3, max_turn_length=4, max_completion_length=400))
    rows = [row | {"images": list(map(ImageOps.invert, row["images"]))} for row in data.rows(SIZES)]
    for record, ours in zip(rollouts(tmp_path), seen, strict=True):
        own = recorded_log_probs(*load(checkpoint()), rows, record, tmp_path)
        torch.testing.assert_close(ours[: len(own)], own, atol=1e-4, rtol=0)


def test_a_resumed_run_keeps_the_masks_of_its_rollouts(checkpoint, tmp_path):
    flags = {"max_steps": 3, "save_strategy": "steps", "save_steps": 1, "num_iterations": 2, "learning_rate": 1e-2}
    file = data.ROOT / "examples/algorithms/papo.py"
    flags |= {"contrast_images_func": f"{file}:masked", "loss_func": f"{file}:papo", "freeze_vision": True}
    (straight := contrasting(checkpoint(), tmp_path / "a", {}, SIZES * 2, **flags)).train()
    (resumed := contrasting(checkpoint(), tmp_path / "b", {}, SIZES * 2, **flags)).train(
        str(tmp_path / "a/checkpoint-1")
    )
    torch.testing.assert_close(resumed.model.state_dict(), straight.model.state_dict(), atol=0, rtol=0)
    assert len(file.read_text().splitlines()) < 40


@pytest.mark.parametrize(
    ("options", "flags", "message"),
    [
        ({"contrast_images_func": inverted}, {}, "has no effect"),
        ({"loss_func": perception_loss}, {}, "needs --contrast_images_func"),
        (FUNCTIONS | {"environment": Pictures}, {"keep_images": 1}, "cannot be honoured with --keep_images"),
    ],
)
def test_what_cannot_work_is_refused(checkpoint, tmp_path, options, flags, message):
    with pytest.raises(UsageError, match=message):
        contrasting(checkpoint(), tmp_path, options, **flags)


def test_a_function_that_loses_an_image_stops_the_run(checkpoint, tmp_path):
    with pytest.raises(FunctionFailed, match="must return 2 PIL image"):
        contrasting(checkpoint(), tmp_path, FUNCTIONS | {"contrast_images_func": lambda images: images[:1]}).train()
