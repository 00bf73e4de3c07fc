"""The sentence encoder, on the real default model."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import snapshot_download

from dppserve import InvalidInputError, TextModel, Workspace
from dppserve.text import DEFAULT_MODEL

# The first numbers of their vectors under sentence-transformers/all-MiniLM-L6-v2, run by PyTorch.
REFERENCE = json.loads((Path(__file__).parents[1] / "fixtures" / "text_vectors.json").read_text())
TEXTS = [f"{'very ' * (number % 7)}short text number {number}" for number in range(40)]


@pytest.fixture(scope="module")
def model():
    return TextModel()


@pytest.fixture
def folder(model, tmp_path):
    """A copy of the model's files."""
    model.embed(["fetch the files"])
    files = Path(snapshot_download(DEFAULT_MODEL, local_files_only=True, allow_patterns="tokenizer.json"))
    (tmp_path / "model.onnx").symlink_to(files / "onnx" / "model.onnx")
    (tmp_path / "tokenizer.json").symlink_to(files / "tokenizer.json")
    return tmp_path


def test_vectors_are_those_of_the_reference_model(model):
    vectors = model.embed([text * repeats for text, repeats, _ in REFERENCE])
    assert (vectors.dtype, vectors.shape[1]) == (np.float32, 384)
    assert np.allclose(vectors[:, :8], [start for _, _, start in REFERENCE], atol=2e-5)


def test_a_vector_does_not_depend_on_its_company_or_on_what_is_remembered(model):
    forgetful = TextModel(remembered_bytes=0)
    alone = np.vstack([forgetful.embed([text]) for text in TEXTS])
    assert np.allclose(model.embed(TEXTS), alone, rtol=0, atol=1e-6)
    assert np.array_equal(model.embed(TEXTS[::-1] + TEXTS[:1]), model.embed(TEXTS)[[*range(39, -1, -1), 0]])
    assert model.cost(TEXTS).seconds < forgetful.cost(TEXTS).seconds / 100


def test_a_lone_text_has_the_same_vector_on_one_thread_and_on_several():
    forgetful = TextModel(remembered_bytes=0)
    with Workspace().active():
        on_one = forgetful.embed(TEXTS[6:7])
    with ThreadPoolExecutor(2) as threads, Workspace(threads, in_flight=4).active():
        assert np.array_equal(forgetful.embed(TEXTS[6:7]), on_one)


def test_only_new_texts_are_computed_with_progress(model):
    texts, heard = [f"new {text}" for text in TEXTS], []
    with Workspace(report=lambda stage, done, total: heard.append((done, total))).active():
        model.embed(texts)
        assert len(heard) > 2 and heard[-1] == (40, 40)
        heard.clear()
        model.embed(texts)
    assert heard == []


def test_a_cut_text_gets_a_note_each_time(model):
    for _ in range(2):
        notes = []
        long, longer, _ = model.embed(["word " * 300, "word " * 1_000_000, ""], notes=notes)
        assert np.array_equal(long, longer)
        assert notes == ["2 of 3 texts are longer than 256 tokens; only their starts count."]
    assert np.allclose(model.embed(["one two three"], most_tokens=2), model.embed(["one two"]), atol=1e-6)


@pytest.mark.parametrize("texts", ["one string", ["a", None], [1]])
def test_only_lists_of_strings_are_taken(model, texts):
    with pytest.raises(InvalidInputError, match="list of strings"):
        model.embed(texts)


def test_a_folder_is_the_same_model_until_its_pooling_differs(model, folder):
    assert TextModel(str(folder)).name.split("@")[1] == model.name.split("@")[1]
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling" / "config.json").write_text('{"pooling_mode_cls_token": true}')
    other = TextModel(str(folder))
    assert other.name.split("@")[1] != model.name.split("@")[1]
    assert not np.allclose(other.embed(["a cat"]), model.embed(["a cat"]), atol=0.01)


def test_a_folder_without_a_model_is_refused(tmp_path):
    with pytest.raises(InvalidInputError, match="lacks tokenizer"):
        TextModel(str(tmp_path)).embed(["a"])
    (tmp_path / "tokenizer.json").write_text("{}")
    (tmp_path / "model.onnx").write_text("not a network")
    with pytest.raises(InvalidInputError, match="cannot be loaded"):
        TextModel(str(tmp_path)).embed(["a"])


def test_without_a_network_the_message_says_how_to_give_a_folder(tmp_path):
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    code = "import dppserve; dppserve.TextModel().embed(['a'])"
    run = subprocess.run([sys.executable, "-c", code], env=offline, capture_output=True, text=True)
    assert "set text_model (DPPSERVE_TEXT_MODEL) to a folder" in run.stderr.splitlines()[-1]
