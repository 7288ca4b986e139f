"""The sentence model behind search by meaning. Nothing is downloaded, imported or loaded until it is needed."""

import asyncio
import functools
import importlib.util
import logging
import os
import time
from concurrent.futures import Future
from typing import TYPE_CHECKING, TypeAlias

from harness_site.errors import Unavailable
from harness_site.text import shorten
from runs.toolkit.queues import OwnThreads, in_daemon_thread

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

logger = logging.getLogger(__name__)

Vector: TypeAlias = "NDArray[np.float32]"

MODEL = "Xenova/all-MiniLM-L6-v2"
# Pinned, since stored vectors can be compared only with vectors from the same weights.
REVISION = "751bff37182d3f1213fa05d7196b954e230abad9"
FILES = ("tokenizer.json", "onnx/model_quantized.onnx")
MAX_TOKENS = 256
RETRY_SECONDS = 300
HAS_RUNTIME = importlib.util.find_spec("onnxruntime") is not None

thread = OwnThreads("the embedding model")
"""One, so that the model is loaded once and uses one core."""
_latest_download: Future[list[str]] | None = None
_download_started = 0.0


class Encoder:
    def __init__(self, tokenizer_file: str, weights_file: str) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Otherwise the runtime reports its use to its maker.
        import onnxruntime
        from tokenizers import Tokenizer, Truncation

        tokenizer = Tokenizer.from_file(tokenizer_file)
        tokenizer.padding, tokenizer.truncation = None, Truncation(max_length=MAX_TOKENS)
        self._tokenizer = tokenizer.compile()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # Texts are too short to gain from more threads, which would busy-wait.
        self._session = onnxruntime.InferenceSession(weights_file, options, providers=["CPUExecutionProvider"])

    def embed(self, text: str) -> Vector:
        """The unit vector of the text's start. Blocks.

        Not batched: with quantised weights, the texts of a batch affect each other.
        """
        import numpy as np

        ids = np.array([self._tokenizer.encode(text[: MAX_TOKENS * 40]).ids], dtype=np.int64)
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        vector: Vector = self._session.run(None, inputs)[0][0].mean(axis=0)
        return vector / np.linalg.norm(vector)


_load = functools.cache(Encoder)


def _from_cache() -> Encoder | None:
    from huggingface_hub import try_to_load_from_cache

    found = [try_to_load_from_cache(MODEL, name, revision=REVISION) for name in FILES]
    return _load(*files) if len(files := [path for path in found if isinstance(path, str)]) == len(FILES) else None


def _download() -> list[str]:
    try:
        from huggingface_hub import hf_hub_download
        from huggingface_hub.utils.tqdm import disable_progress_bars

        disable_progress_bars()
        logger.info("Downloading %s (24 MB), for search by meaning", MODEL)
        return [hf_hub_download(MODEL, name, revision=REVISION, token=False) for name in FILES]
    except Exception as error:
        problem = (
            f"The embedding model {MODEL} could not be downloaded: {shorten(str(error.__cause__ or error), 300)} "
            "Check the network, or set HF_ENDPOINT to a mirror, and try again."
        )
        logger.warning("%s", problem)
        raise Unavailable(problem, code="embedding_unavailable") from None


def _download_start(*, retry_seconds: float) -> Future[list[str]]:
    """The latest download, or a new one if that has ended and is at least `retry_seconds` old."""
    global _latest_download, _download_started
    if not _latest_download or (_latest_download.done() and time.monotonic() - _download_started >= retry_seconds):
        _latest_download, _download_started = in_daemon_thread(_download, "model download"), time.monotonic()
    return _latest_download


async def encoder_if_ready() -> Encoder | None:
    """None while the model is not on this machine. It is then downloaded in the background."""
    if not HAS_RUNTIME:
        return None
    if not (encoder := await thread.run(_from_cache)):
        _download_start(retry_seconds=RETRY_SECONDS)
    return encoder


async def embed(text: str) -> Vector:
    """Waits for the model's first download, or raises `Unavailable` with the reason that it failed."""
    if not HAS_RUNTIME:
        raise Unavailable(
            "Embeddings need the onnxruntime package, which has no build for this Python on this machine. "
            "Install Harness with Python 3.13.",
            code="embedding_unavailable",
        )
    if not (encoder := await thread.run(_from_cache)):
        files = await asyncio.wrap_future(_download_start(retry_seconds=0))
        encoder = await thread.run(_load, *files)
    return await thread.run(encoder.embed, text)
