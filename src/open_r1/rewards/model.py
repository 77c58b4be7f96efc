"""A trained reward model as a reward function. Unlike the rest of this package, it imports torch."""

import functools
import itertools
from collections.abc import Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from transformers import PreTrainedModel

from open_r1.data.chats import place_media, tidy_chat
from open_r1.data.images import image_sources, load_image
from open_r1.data.videos import Clip, video_sources
from open_r1.modeling.checkpoint import read_checkpoint
from open_r1.modeling.parameters import pin, visiting
from open_r1.modeling.prompt import Group
from open_r1.modeling.scalar import is_reward_model
from open_r1.patches import loading_whole
from open_r1.rewards.builtin import Completion, completion_text
from open_r1.sampling.drawing import own_randomness
from open_r1.sharing.config import sharing_config
from open_r1.sharing.head import HeadSettings
from open_r1.sharing.passes import MAX_TOKENS_PER_PASS, shared_passes, unshared_passes
from open_r1.sharing.scoring import final_values, prepare_model, score, with_ends_read
from open_r1.utils.errors import UsageError


class RewardModel:
    """What `open-r1 reward-model` saved, whole or as an adapter. It sees each prompt with its images, once.

    The weights load at the first call. Every process has its own, which rest on the CPU between calls. By default
    they are bf16 on a GPU and fp32 on a CPU.
    """

    def __init__(self, folder: str | Path, dtype: str | None = None) -> None:
        if not is_reward_model(str(folder)):
            raise UsageError(f"{folder} is not a reward model. Train one with open-r1 reward-model.")
        self.__name__ = Path(folder).resolve().name  # the reward's name in the logs
        self._checkpoint = read_checkpoint(str(folder))  # never quantized, since it rests on the CPU between calls
        self._encoder = self._checkpoint.encoder()
        self._sharing = sharing_config(self._checkpoint.config)
        self._dtype = dtype

    @functools.cached_property
    def _device(self) -> torch.device:
        if PartialState._shared_state:  # a trainer has chosen
            return PartialState().device
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")

    @functools.cached_property
    def model(self) -> PreTrainedModel:
        dtype = self._dtype or ("float32" if self._device.type == "cpu" else "bfloat16")
        with loading_whole(), own_randomness(torch.device("cpu")):  # or a resumed run would sample differently
            model = self._checkpoint.load(dtype=dtype).requires_grad_(False).eval()
        prepare_model(model, self._sharing)
        pin(model, self._device)
        return model

    @torch.no_grad()
    def __call__(
        self, prompts: Sequence[Any], completions: Sequence[Completion], images: Any = None, **columns: Any
    ) -> list[float]:
        """Score each completion.

        A prompt is a chat. Its videos stand in its parts, and its images there or in the list that `images` has.
        """
        asked = zip(prompts, images or [None] * len(prompts), strict=True)
        rewards: list[float] = []
        with visiting(self.model, self._device):
            for (prompt, pictures), pairs in itertools.groupby(zip(asked, completions, strict=True), itemgetter(0)):
                rewards += self._rewards(prompt, pictures, [completion_text(completion) for _, completion in pairs])
        return rewards

    def _rewards(self, prompt: Any, images: Any, replies: Sequence[str]) -> list[float]:
        clips = []
        if not isinstance(prompt, str):
            prompt, inline = tidy_chat(prompt)
            images, clips = inline.get("image") or images, inline.get("video", [])
        images = [load_image(source) for source in image_sources(images, Path())]
        if isinstance(prompt, str) and images:
            raise UsageError("a prompt with images must be a chat")
        media = {"image": len(images)} | ({"video": len(clips)} if clips else {})
        prompt = prompt if isinstance(prompt, str) else place_media(prompt, media)
        self._encoder.check(prompt, [image.size for image in images], clips)
        clips = list(map(self._clip, clips))
        tokens = [self._encoder.encode_reply(prompt, reply) for reply in replies]
        group = with_ends_read(Group(self._encoder.encode(prompt, images, clips), tokens))
        rewards: dict[int, float] = {}
        for forward_pass in (unshared_passes if self._sharing is None else shared_passes)([group], MAX_TOKENS_PER_PASS):
            values = score(self.model, forward_pass.groups, self._sharing, HeadSettings()).values
            lengths = [len(group.completions[index]) for index in forward_pass.indexes]
            rewards.update(zip(forward_pass.indexes, final_values(values, lengths).tolist(), strict=True))
        return [rewards[index] for index in range(len(replies))]

    def _clip(self, video: Any) -> Clip:
        """A video at this model's frame size. A trainer gives the policy's frames, which are resized."""
        if isinstance(video, Clip):
            size = self._encoder.frame_size(video.shape.size)
            return Clip([frame.resize(size) for frame in video.frames], video.seconds_apart)
        (source,) = video_sources(video, Path())
        return self._encoder.load_video(source)
