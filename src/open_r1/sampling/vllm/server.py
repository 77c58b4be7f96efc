"""vLLM behind `vllm serve`, through TRL's client."""

import base64
import io
import itertools
import logging
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import requests
import trl
from PIL import Image
from trl.generation.vllm_client import VLLMClient, to_openai_messages

from open_r1.sampling.vllm.requests import Response, VLLMRequest, Weights
from open_r1.utils.errors import UsageError, first_line
from open_r1.utils.processes import Processes

logger = logging.getLogger(__name__)

_ADVICE = "Start it with run_scripts/vllm_server.sh"
CONCURRENT_REQUESTS = 32


def server_url(args: trl.GRPOConfig) -> str:
    host = "127.0.0.1" if args.vllm_server_host == "0.0.0.0" else args.vllm_server_host
    url = args.vllm_server_base_url or f"{host}:{args.vllm_server_port}"
    return (url if "://" in url else f"http://{url}").rstrip("/")


def wait_for_server(url: str, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    logger.info(f"Waiting up to {seconds:g} s (--vllm_server_timeout) for the vLLM server at {url}.")
    while True:
        try:
            requests.get(f"{url}/health", timeout=min(max(seconds, 1), 10)).raise_for_status()
            return
        except requests.RequestException as error:
            if time.monotonic() >= deadline:
                raise UsageError(
                    f"The vLLM server at {url} does not answer ({type(error).__name__}). {_ADVICE}, name it with "
                    "--vllm_server_base_url, or use --vllm_mode colocate."
                ) from error
            time.sleep(1)


class ServedVLLM:
    """Every process sends its own requests. The first one sends the weights."""

    def __init__(
        self, url: str, group_port: int, processes: Processes, config: Any, image_options: dict[str, Any]
    ) -> None:
        self._url = url
        self._client = VLLMClient(base_url=url, group_port=group_port)
        self._processes = processes
        self._placeholders = {kind: getattr(config, f"{kind}_token_id", None) for kind in ("image", "video")}
        self._image_options = image_options  # the pixel limits, which the server's own processor lacks
        self._shapes: list[tuple[str, str, list[int]]] = []

    def check(self, log_probs_mode: str, context_length: int) -> None:
        try:
            served = self._client.get_server_info()
        except RuntimeError as error:
            raise UsageError(f"{first_line(error)} {_ADVICE}.") from error
        model = served["model_config"]
        if model["logprobs_mode"] != log_probs_mode:
            raise UsageError(f"At this temperature, the vLLM server needs --logprobs-mode {log_probs_mode}.")
        if model["max_model_len"] < context_length:
            raise UsageError(
                f"The vLLM server needs a --max-model-len of {context_length}, not {model['max_model_len']}."
            )
        if model["quantization"] is not None:
            raise UsageError(
                f"The vLLM server is quantized ({model['quantization']}), so it cannot take the policy's weights. "
                "Serve an unquantized checkpoint of the model."
            )
        if served["weight_transfer_config"] is None:
            raise UsageError(f"The vLLM server at {self._url} cannot receive weights. {_ADVICE}.")
        if self._placeholders["image"] is not None:  # a server can be set to refuse images, or our limits for them
            self._render_images([Image.new("RGB", (56, 56))], {})

    def connect(self, device: Any) -> None:
        if self._processes.rank == 0:
            self._client.init_communicator(device)

    def generate(self, requests: Sequence[VLLMRequest]) -> list[Response]:
        with ThreadPoolExecutor(CONCURRENT_REQUESTS) as pool:
            return list(pool.map(self._generate, requests))

    def load_weights(self, weights: Weights) -> None:
        self._processes.gather(None)  # nobody is still sampling
        self._shapes = self._shapes or [
            (name, str(weight.dtype).removeprefix("torch."), list(weight.shape)) for name, weight in weights()
        ]
        if self._processes.rank == 0:
            self._client.update_named_params(self._shapes, iter(weights()))
            self.forget()
        else:
            for _ in weights():  # joins each gather
                pass
        self._processes.gather(None)

    def forget(self) -> None:
        self._client.reset_prefix_cache()
        self._client.reset_encoder_cache()

    def rest(self) -> None:
        """The server has its GPUs to itself."""

    def _generate(self, request: VLLMRequest) -> Response:
        features = self._features(request) if request.images or request.videos else None
        output = self._client.generate([request.expanded_ids], [features], generation_kwargs=request.sampling)
        log_probs = [[only for (only,) in completion] for completion in output["logprobs"]]
        return Response(output["prompt_ids"][0], output["completion_ids"], log_probs)

    def _features(self, request: VLLMRequest) -> dict[str, Any]:
        """Have the server preprocess the images and videos, and place them on our own prompt's tokens."""
        options = request.image_options.get("images_kwargs", request.image_options)
        parts = [self._render_images(request.images, options)] if request.images else []
        parts += [self._render_video(*video) for video in request.videos]  # a request has one frame rate
        features: dict[str, Any] = {}
        for part in parts:
            for name, by_kind in part.items():
                for kind, items in (by_kind or {}).items():
                    features.setdefault(name, {}).setdefault(kind, []).extend(items)
        features["mm_placeholders"] = {
            kind: image_spans(request.expanded_ids, self._placeholders[kind], counts)
            for kind, counts in features.pop("token_counts").items()
        }
        return features

    def _render_images(self, images: Sequence[Image.Image], options: dict[str, Any]) -> dict[str, Any]:
        content = [{"type": "image", "image": image} for image in images]
        messages = to_openai_messages([{"role": "user", "content": content}])
        return self._render(messages, mm_processor_kwargs=self._image_options | options)

    def _render_video(self, frames: Any, metadata: dict[str, Any]) -> dict[str, Any]:
        # `video/jpeg` is vLLM's name for a list of frames. It opens each by its content, so they can be lossless.
        url = "data:video/jpeg;base64," + ",".join(map(_as_png, frames))
        features = self._render(
            [{"role": "user", "content": [{"type": "video_url", "video_url": {"url": url}}]}],
            mm_processor_kwargs={"do_resize": False, "do_sample_frames": False},
            media_io_kwargs={"video": {"fps": metadata["fps"], "num_frames": -1}},
        )
        # The server's prefix cache goes by this, and the same frames at other times have other positions.
        features["mm_hashes"]["video"][0] += f"-{metadata['fps']}"
        return features

    def _render(self, messages: list[Any], **options: Any) -> dict[str, Any]:
        """Get the server's features, with each image's or video's count of placeholders instead of its span.

        A span can include marks, as Gemma 4's does. Sent back so, it would have vLLM 0.32 put features on them too.
        """
        asked = {"model": self._client.model, "messages": messages, "max_tokens": 1, **options}
        answer = self._client.session.post(f"{self._url}/v1/chat/completions/render", json=asked)
        if not answer.ok:
            raise UsageError(f"The vLLM server did not take an image or a video ({answer.text:.300}). {_ADVICE}.")
        rendered = answer.json()
        token_ids, features = rendered["token_ids"], rendered["features"]
        features["token_counts"] = {
            kind: [token_ids[span["offset"] :][: span["length"]].count(self._placeholders[kind]) for span in spans]
            for kind, spans in features.pop("mm_placeholders").items()
        }
        return features


def _as_png(frame: Any) -> str:
    Image.fromarray(frame).save(file := io.BytesIO(), "PNG", compress_level=1)
    return base64.b64encode(file.getvalue()).decode()


def image_spans(token_ids: Sequence[int], image_token: int | None, lengths: Sequence[int]) -> list[dict[str, int]]:
    """Find the images in the trainer's prompt, which must give each as many tokens as the server does."""
    spans, start = [], 0
    for token, run in itertools.groupby(token_ids):
        length = len(list(run))
        if token == image_token:
            spans.append({"offset": start, "length": length})
        start += length
    if (ours := [span["length"] for span in spans]) != list(lengths):
        raise UsageError(
            f"The vLLM server gives a row's images {list(lengths)} tokens, and the trainer {ours}, so it would sample "
            "for another input. Serve the model that is being trained, or use --vllm_mode colocate."
        )
    return spans
