"""Embedding many texts: in batches on all cores, and each distinct text once."""

import threading
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from dppserve.errors import InvalidInputError
from dppserve.runtime.blocks import Task, Workspace, active_workspace, report
from dppserve.runtime.cost import Cost

if TYPE_CHECKING:
    from dppserve.text.network import Network

DEFAULT_MODEL = "Xenova/all-MiniLM-L6-v2"

_BATCH_TOKENS = 512
_MOST_THREADS_A_BATCH = 4
# Texts are tokenised this many at a time, which bounds the memory that their tokens take.
_TEXTS_AT_A_TIME = 8192
# No more of a text is read than this, for each token that the model can take.
_CHARACTERS_PER_TOKEN = 64
# Measured on the default model, whose file size and token limit are given. Time follows the size.
_DEFAULT_BYTES, _DEFAULT_TOKENS, _TOKEN_SECONDS, _LOADING_SECONDS = 90e6, 256, 3e-4, 1.0
_ENTRY_BYTES = 2000


class _Embedded(NamedTuple):
    vector: bytes
    was_cut: bool


class TextModel:
    """A sentence encoder in ONNX form: a name on Hugging Face, or a folder. It is loaded on first use.

    The vectors of the latest texts stay in memory, up to about `remembered_bytes`, under a hash of each text.
    """

    def __init__(self, source: str = DEFAULT_MODEL, *, remembered_bytes: float = 128e6) -> None:
        self._source, self._most_remembered = source, int(remembered_bytes / _ENTRY_BYTES)
        self._loaded: Network | None = None
        self._loading, self._remembering = threading.Lock(), threading.Lock()
        self._remembered: OrderedDict[bytes, _Embedded] = OrderedDict()

    @property
    def name(self) -> str:
        """Such as `all-MiniLM-L6-v2@1f2e...`. Two models give the same vectors if the parts after @ agree."""
        return f"{Path(self._source).name}@{self._network().fingerprint}"

    def embed(
        self, texts: Iterable[str], *, most_tokens: int | None = None, notes: list[str] | None = None
    ) -> NDArray[np.float32]:
        """One unit vector a text, (n, d). A text's vector does not depend on the others.

        Only the start of a long text counts: what the model takes, or `most_tokens`. `notes` is told if any was cut.
        """
        texts = texts if isinstance(texts, str) else list(texts)
        if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
            raise InvalidInputError("texts must be a list of strings, one an item.")
        network = self._network()
        limit = network.most_tokens if most_tokens is None else min(most_tokens + 2, network.most_tokens)
        vectors, n_cut = np.empty((len(texts), network.dimension), np.float32), 0
        for start in range(0, len(texts), _TEXTS_AT_A_TIME):
            part = texts[start : start + _TEXTS_AT_A_TIME]
            found = self._find_or_compute(part, limit, done=start, total=len(texts))
            rows = np.frombuffer(b"".join(each.vector for each in found), np.float32)
            vectors[start : start + len(part)] = rows.reshape(len(part), -1)
            n_cut += sum(each.was_cut for each in found)
        if n_cut and notes is not None:
            notes.append(f"{n_cut:,} of {len(texts):,} texts are longer than {limit} tokens; only their starts count.")
        return vectors

    def cost(self, texts: Sequence[str]) -> Cost:
        """What `embed` would take now. It does not load the model."""
        network = self._loaded
        limit, size = (network.most_tokens, network.n_bytes) if network else (_DEFAULT_TOKENS, _DEFAULT_BYTES)
        new = {text for text in texts if _key(text, limit) not in self._remembered}
        n_tokens = sum(min(limit, 6 + len(text[: 3 * limit].encode()) // 3) for text in new)
        cost = Cost(2e-6 * len(texts), 3 * _ENTRY_BYTES * len(texts))
        if new:
            cost += Cost(n_tokens * _TOKEN_SECONDS * size / _DEFAULT_BYTES, 5e4 * min(n_tokens, 2 * _BATCH_TOKENS))
        return cost if network else cost + Cost(_LOADING_SECONDS, 2 * size)

    def _network(self) -> "Network":
        with self._loading:
            if self._loaded is None:
                try:
                    from dppserve.text.network import Network
                except ImportError as error:
                    raise InvalidInputError(
                        f"Embedding text needs {error.name}. Install the extra with `pip install '.[text]'` in "
                        "dppserve's folder, or send vectors as features."
                    ) from None
                report("loading the text model", 0, 0)
                self._loaded = Network(self._source)
            return self._loaded

    def _find_or_compute(self, texts: list[str], limit: int, *, done: int, total: int) -> list[_Embedded]:
        keys = [_key(text, limit) for text in texts]
        found = {key: known for key in keys if (known := self._remembered.get(key))}
        new = {key: text for key, text in zip(keys, texts, strict=True) if key not in found}
        self._remember(found)
        for batch in _embed_in_batches(self._network(), new, limit):
            found |= batch
            self._remember(batch)
            report("embedding texts", done + min(len(found), len(texts)), total)
        return [found[key] for key in keys]

    def _remember(self, entries: dict[bytes, _Embedded]) -> None:
        with self._remembering:
            for key, entry in entries.items():
                self._remembered[key] = entry
                self._remembered.move_to_end(key)
            while len(self._remembered) > self._most_remembered:
                self._remembered.popitem(last=False)


def _key(text: str, limit: int) -> bytes:
    return blake3(f"{limit} {text[: limit * _CHARACTERS_PER_TOKEN + 1]}".encode()).digest(16)


def _embed_in_batches(network: "Network", texts: dict[bytes, str], limit: int) -> Iterator[dict[bytes, _Embedded]]:
    """A batch holds texts with equally many tokens, so that no time goes on padding.

    Batches run side by side, on one thread each. A lone batch, such as a query, gets several threads.
    """
    by_length, most_characters = defaultdict(list), limit * _CHARACTERS_PER_TOKEN
    for key, text in texts.items():
        whole = network.tokens(text[:most_characters])
        tokens = whole if len(whole) <= limit else [*whole[: limit - 1], whole[-1]]
        by_length[len(tokens)].append((key, tokens, len(whole) > limit or len(text) > most_characters))
    batches, workspace = [], active_workspace()
    for length, alike in sorted(by_length.items()):
        step = max(1, _BATCH_TOKENS // length)
        batches += [alike[begin : begin + step] for begin in range(0, len(alike), step)]

    def embed_batch(number: int, _: int = 0, n_threads: int = 1) -> dict[bytes, _Embedded]:
        keys, tokens, cuts = zip(*batches[number], strict=True)
        vectors = network.vectors(np.array(tokens, np.int64), n_threads)
        return {key: _Embedded(vector.tobytes(), cut) for key, vector, cut in zip(keys, vectors, cuts, strict=True)}

    if len(batches) == 1 and workspace.executor:  # A workspace has two blocks in flight for each of its threads.
        return iter([embed_batch(0, n_threads=min(max(1, workspace.in_flight // 2), _MOST_THREADS_A_BATCH))])
    # The base class's method runs on this process's threads, where the network is, even if there is a cluster.
    return Workspace.results(workspace, Task(embed_batch, ()), [(k, k + 1) for k in range(len(batches))], lambda: None)
