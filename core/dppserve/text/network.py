"""A sentence encoder's files, loaded: texts to tokens, and tokens to vectors."""

import json
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from blake3 import blake3
from numpy.typing import NDArray
from tokenizers import Tokenizer

from dppserve.errors import InvalidInputError

_WEIGHTS = ("onnx/model.onnx", "model.onnx")
_TOKENIZER, _POOLING, _LENGTH = "tokenizer.json", "1_Pooling/config.json", "sentence_bert_config.json"
# What Sentence-Transformers reads with the default model. The length in tokenizer.json is left over from training.
_USUAL_TOKENS = 256
_FOLDER_ADVICE = (
    "Without a network, set text_model (DPPSERVE_TEXT_MODEL) to a folder that holds the model's tokenizer.json and "
    "onnx/model.onnx."
)


class Network:
    """`fingerprint` stands for all that decides a vector, wherever the files came from."""

    def __init__(self, source: str) -> None:
        folder = Path(source) if Path(source).is_dir() else _download(source)
        if (weights := _weights_in(folder)) is None:
            raise InvalidInputError(f"The text model {source!r} lacks tokenizer.json or model.onnx. {_FOLDER_ADVICE}")
        try:
            self._load(folder, weights)
        except Exception as error:  # Both libraries raise plain `Exception`s.
            raise InvalidInputError(f"The text model {source!r} cannot be loaded: {error}") from None

    def _load(self, folder: Path, weights: Path) -> None:
        vocabulary = _json_in(folder / _TOKENIZER)
        self.most_tokens: int = _json_in(folder / _LENGTH).get("max_seq_length") or _USUAL_TOKENS
        self._pools_first_token = bool(_json_in(folder / _POOLING).get("pooling_mode_cls_token"))
        tokenizer: Any = Tokenizer.from_str(json.dumps(vocabulary | {"truncation": None, "padding": None}))
        # tokenizers 1.0 added this step, and the libraries that users install beside us still need older versions.
        self._tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer

        self._session, self._running = cache(partial(_session, weights)), list[None]()
        self._inputs = [each.name for each in self._session(1).get_inputs()]
        outputs = [each.name for each in self._session(1).get_outputs()]
        self._output = "sentence_embedding" if "sentence_embedding" in outputs else outputs[0]
        self.dimension: int = self.vectors(np.array([self.tokens("a")])).shape[1]

        digest = blake3(f"{self.most_tokens} {self._pools_first_token}".encode())
        self.fingerprint = digest.update_mmap(weights).update_mmap(folder / _TOKENIZER).hexdigest(8)
        self.n_bytes = weights.stat().st_size

    def tokens(self, text: str) -> list[int]:
        """All of the text's tokens, with the marks that open and close it."""
        return self._tokenizer.encode(text).ids

    def vectors(self, tokens: NDArray[np.int64], n_threads: int = 1) -> NDArray[np.float32]:
        """Unit vectors (n, d) for n texts of equal length (n, t). `n_threads` work on them if no other call is."""
        given = {"input_ids": tokens, "attention_mask": np.ones_like(tokens), "token_type_ids": np.zeros_like(tokens)}
        self._running.append(None)
        try:
            session = self._session(n_threads if len(self._running) == 1 else 1)
            [states] = session.run([self._output], {name: given[name] for name in self._inputs})
        finally:
            self._running.pop()
        if states.ndim == 3:
            states = states[:, 0] if self._pools_first_token else states.mean(axis=1)
        return (states / np.linalg.norm(states, axis=1, keepdims=True)).astype(np.float32)


def _session(weights: Path, n_threads: int) -> Any:
    """A session's number of threads is fixed, so each number has a copy of the weights. All give the same vectors."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = n_threads
    options.add_session_config_entry("session.force_spinning_stop", "1")  # Its threads sleep between calls.
    return onnxruntime.InferenceSession(weights, options, providers=["CPUExecutionProvider"])


def _download(name: str) -> Path:
    """The model's folder in Hugging Face's cache. The hub is asked only if the files are not there yet."""
    from huggingface_hub import snapshot_download

    wanted = [_WEIGHTS[0], _TOKENIZER, _POOLING, _LENGTH]
    with suppress(OSError, ValueError):
        if _weights_in(folder := Path(snapshot_download(name, allow_patterns=wanted, local_files_only=True))):
            return folder
    try:
        return Path(snapshot_download(name, allow_patterns=wanted))
    except Exception as error:  # Its HTTP library's errors come through unchanged.
        raise InvalidInputError(
            f"The text model {name!r} is no folder here, and could not be fetched from huggingface.co "
            f"({type(error).__name__}). {_FOLDER_ADVICE}"
        ) from None


def _weights_in(folder: Path) -> Path | None:
    """The network's file, if the tokenizer's is there too."""
    found = [folder / name for name in _WEIGHTS if (folder / name).is_file()]
    return found[0] if found and (folder / _TOKENIZER).is_file() else None


def _json_in(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.is_file() else {}
