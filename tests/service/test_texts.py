"""`texts`, `query_text` and Cohere's protocol, with the real model."""

from itertools import pairwise
from pathlib import Path

import cohere
import pytest
from huggingface_hub import snapshot_download

from dppserve import TextModel
from dppserve.text import DEFAULT_MODEL
from dppserve_client import Client, InvalidRequestError

TEXTS = [
    "The jaguar is a big cat that lives in the Americas.",
    "The jaguar is a big cat that lives in the Americas!",
    "Jaguar is a British maker of luxury cars.",
    "Bread needs flour, water and salt.",
    "Trains leave every hour.",
]
IDS = ["cat", "cat-2", "car", "bread", "train"]


@pytest.fixture(scope="module")
def model():
    return TextModel()


@pytest.fixture
def api(server):
    with Client(server.url, trust_env=False) as api:
        yield api


@pytest.mark.parametrize("path", ["/v1/m-dpp/sample", "/v1/coreset", "/v1/rerank"])
def test_texts_give_the_answer_of_their_vectors(api, model, path):
    fields = {"size": 3} | ({"scores": [5, 4, 3, 2, 1]} if path == "/v1/rerank" else {"seed": 1})
    by_text, by_vector = api.post(path, texts=TEXTS, **fields), api.post(path, model.embed(TEXTS), **fields)
    assert by_text | {"cache": ""} == by_vector | {"cache": ""}
    as_job = api.wait(api.submit(path, texts=TEXTS, **fields))
    assert as_job | {"cache": ""} == by_text | {"cache": ""}


def test_a_stored_catalogue_of_texts_takes_queries_and_upserts(api):
    api.upload(texts=TEXTS, ids=IDS, name="of-texts")
    api.post("/v1/names/of-texts/changes", ids=["tea"], texts=["Green tea is brewed at 80 degrees."])
    queries = [{"query_text": text, "size": 1} for text in ("a hot drink", "baking")] + [{"size": 0}]
    answer = api.post("/v1/rerank/batch", "of-texts", queries=queries)
    assert [[hit["id"] for hit in page["results"]] for page in answer["lists"]] == [["tea"], ["bread"], []]
    assert answer["notes"] == []


def test_vectors_of_an_unknown_model_get_a_note_and_take_no_texts(api, model):
    api.set_name("of-vectors", api.upload(model.embed(TEXTS), ids=IDS)["id"])
    answer = api.rerank("of-vectors", query_text="baking", size=1)
    assert answer["results"][0]["id"] == "bread"
    assert "means nothing unless" in answer["notes"][0]
    with pytest.raises(InvalidRequestError, match="takes features, not texts"):
        api.post("/v1/names/of-vectors/changes", ids=["tea"], texts=["Tea"])


def test_a_cut_text_is_noted(api):
    assert "1 of 2 texts are longer" in api.sample(texts=["word " * 300, "short"], size=1)["notes"][0]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"texts": TEXTS, "features": [[1.0]]}, "exactly one source"),
        ({"texts": TEXTS, "query_text": "a", "scores": [1] * 5}, "only one of"),
        ({"features": [[1.0, 2.0]], "query_text": "a"}, "384"),
        ({"texts": TEXTS, "ids": ["a"]}, "5 items"),
    ],
)
def test_bad_input_is_refused_by_name(client, fields, words):
    reply = client.post("/v1/rerank", json=fields)
    assert (reply.status_code, words in reply.json()["detail"]) == (422, True), reply.text


def test_many_texts_are_priced_before_any_is_embedded(client):
    texts = [f"{number} " + "long text " * 60 for number in range(20_000)]
    assert client.post("/v1/m-dpp/sample", json={"texts": texts, "size": 2}).json()["code"] == "needs_job"
    refusal = client.post("/v1/datasets", json={"texts": texts}).json()
    assert (refusal["code"], "job" in refusal["detail"], "file" in refusal["detail"]) == ("beyond_limits", False, True)


def test_the_texts_of_a_file_and_of_rows_are_priced_before_any_is_embedded(start_server):
    def table(texts):
        return "id,review\n" + "".join(f'item-{number},"{text}"\n' for number, text in enumerate(texts))

    client = start_server(max_job_seconds=20, max_request_seconds=20).client
    upload = "/v1/datasets/upload?format=csv&text_column=review&name=reviews"
    stored = client.post(upload, content=table(TEXTS))
    assert stored.status_code == 201
    assert stored.headers["x-estimate"].endswith(f"bytes={TextModel().cost(TEXTS).bytes:.0f}")

    many = [f"{number} " + "long text " * 80 for number in range(1000)]
    rows = [{"id": text[:5], "review": text} for text in many]
    for refused in (
        client.post(upload, content=table(many)),
        client.post("/v1/names/reviews/changes", json={"rows": rows}),
    ):
        assert refused.json()["detail"].startswith("Embedding the texts takes longer than is allowed.")


def test_another_model_is_refused_and_a_missing_one_stops_only_text(start_server, model, tmp_path):
    model.embed(["fetch the files"])
    files, folder = Path(snapshot_download(DEFAULT_MODEL, allow_patterns="tokenizer.json")), tmp_path / "model"
    folder.mkdir()
    server = start_server(text_model=folder)
    assert "set text_model" in server.client.post("/v1/rerank", json={"texts": TEXTS}).json()["detail"]
    assert server.client.post("/v1/rerank", json={"features": [[1.0]]}).is_success

    (folder / "model.onnx").symlink_to(files / "onnx" / "model.onnx")
    (folder / "tokenizer.json").symlink_to(files / "tokenizer.json")
    stored = server.client.post("/v1/datasets", json={"texts": TEXTS}).json()["id"]
    server.client.put("/v1/names/texts", json={"dataset": stored})
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 8}')
    server.stop()
    server.start()
    for path, body in [
        ("/v1/rerank", {"dataset": "texts", "query_text": "a"}),
        ("/v1/names/texts/changes", {"ids": ["x"], "texts": ["a"]}),
    ]:
        assert "cannot be compared" in server.client.post(path, json=body).json()["detail"]


@pytest.mark.parametrize(("name", "strategy"), [("rerank-v3.5", "coverage"), ("mmr", "mmr"), ("dpp", "dpp")])
def test_coheres_own_client_gets_the_list_of_the_named_strategy(server, api, name, strategy):
    co = cohere.ClientV2("no-key", base_url=server.url)
    results = co.rerank(model=name, query="jaguar", documents=TEXTS).results
    own = api.rerank(texts=TEXTS, query_text="jaguar", strategy=strategy)["results"]
    assert [result.index for result in results] == [result["index"] for result in own]
    scores = [result.relevance_score for result in results]
    assert all(1 >= earlier > later > 0 for earlier, later in pairwise(scores))
    assert co.rerank(model=name, query="jaguar", documents=TEXTS, top_n=2).results == results[:2]
    assert co.rerank(model=name, query="jaguar", documents=[]).results == []
