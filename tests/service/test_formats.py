"""Files in each format, as other programs write them, read with no options; and rows that come later."""

import base64
import gzip
import io
import json
import uuid
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy import sparse
from scipy.io import mmwrite

from dppserve import BeyondLimitsError, InvalidInputError, deduplicate, encode
from tests.service.stored import change, npy, parquet, point, store, upload, workbook
from tests.tables import customers

VECTORS = [[0.1, 0.5, 0.9], [0.8, -0.2, 0.3], [0.4, 0.7, 0.1]]


def read(context, filename, file, **options):
    answer = upload(context, file, None, filename=filename, **options)
    return context.store.open(answer["id"]), " ".join(answer["notes"])


def ids(dataset):
    return dataset.ids_of(np.arange(dataset.n_items))


def written(write, **options):
    write(file := io.BytesIO(), **options)
    return file.getvalue()


def jsonl(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def test_a_mixed_table_with_gaps_is_one_dataset_in_every_format(context):
    table = customers(1500)
    frame = table.to_pandas()
    without_nulls = [{name: cell for name, cell in row.items() if cell is not None} for row in table.to_pylist()]
    files = {
        "a.csv": frame.to_csv(index=False),
        "indexed.csv": frame.to_csv(),
        "german.csv": frame.to_csv(index=False, sep=";", decimal=","),
        "a.tsv.gz": gzip.compress(frame.to_csv(index=False, sep="\t").encode()),
        "a.parquet": parquet(table, row_group_size=400),
        "indexed.parquet": written(frame.set_index("customer_id").to_parquet),
        "a.xlsx": written(frame.to_excel, index=False, engine="openpyxl"),
        "a.jsonl": frame.to_json(orient="records", lines=True, date_format="iso"),
        "bigquery.json": jsonl({name: str(cell) for name, cell in row.items()} for row in without_nulls),
    }
    datasets = {name: read(context, name, file)[0] for name, file in files.items()}
    assert {name: dataset.id for name, dataset in datasets.items()} == dict.fromkeys(files, datasets["a.csv"].id)
    expected = encode(table)
    assert (datasets["a.csv"].values.tolist(), ids(datasets["a.csv"])) == (expected.features.tolist(), expected.ids)


KEYS = [uuid.UUID(int=row + 10) for row in range(3)]
FRAME = pd.DataFrame(VECTORS, columns=list("xyz"))
NAMED = list(zip("abc", VECTORS, strict=True))
ITEM_FILES = {
    "vectors.jsonl": (jsonl({"id": row, "embedding": VECTORS[row]} for row in range(3)), "0 1 2"),
    "elasticsearch.ndjson": (
        jsonl(
            {"_index": "docs", "_id": id, "_score": 1.5, "_source": {"year": 2000, "meta": {}, "vector": vector}}
            for id, vector in NAMED
        ),
        "a b c",
    ),
    "pinecone.jsonl": (
        jsonl(
            {"id": id, "values": v, "sparse_values": {"values": [0.5]}} for id, v in zip("abc", VECTORS, strict=True)
        ),
        "a b c",
    ),
    "mixed.jsonl": (
        jsonl({"id": id, "v": v, "n": np.nan} for id, v in zip([7, "b", 2**70], VECTORS, strict=True)),
        f"7 b {2**70}",
    ),
    "uuids.parquet": (
        parquet({"id": pa.array([key.bytes for key in KEYS], pa.uuid()), "v": VECTORS}),
        " ".join(map(str, KEYS)),
    ),
    "views.parquet": (
        parquet({"id": pa.array(list("abc"), pa.string_view()), "v": pa.array(VECTORS, pa.list_view(pa.float64()))}),
        "a b c",
    ),
    "lancedb.parquet": (
        parquet({"vector": VECTORS, "meta": [{"id": id, "page": 1} for id in "abc"], "_distance": [0.1, 0.2, 0.3]}),
        "a b c",
    ),
    "tokens.parquet": (parquet({"input_ids": [[1, 2]] * 3, "image": [{"bytes": b"\xff"}] * 3, "e": VECTORS}), "0 1 2"),
    "range.parquet": (written(FRAME.set_index(pd.RangeIndex(5, 8, name="page")).to_parquet), "5 6 7"),
    "pandas.csv": (pd.DataFrame(VECTORS, index=[4, 2, 9]).to_csv(), "4 2 9"),
    "r.csv": (FRAME.set_axis(["north", "south", "east"]).to_csv(quoting=2), "north south east"),
    "r.txt": (FRAME.set_axis(list("abc")).to_csv(quoting=2, sep=" ", index_label=False), "a b c"),
    "stray-quotes.tsv": (
        FRAME.assign(id=list("abc"), title=['"Best of', "plain", 'the year"']).to_csv(sep="\t", quoting=3, index=False),
        "a b c",
    ),
    "node2vec.emb": ("3 3\n17 0.1 0.5 0.9 \n2 0.8 -0.2 0.3 \n40 0.4 0.7 0.1 \n", "17 2 40"),
    "glove.6B.txt": ('" 0.1 0.5 0.9\n# 0.8 -0.2 0.3\n. . 0.4 0.7 0.1\n', '" # . .'),
    "dense.mtx": (written(mmwrite, a=np.array(VECTORS)), "0 1 2"),
    "sheets.xlsx": (
        workbook(
            empty=[],
            cover=[["Sales"], ["2024"]],
            data=[["id", *"xyz"], *([7 + row, *VECTORS[row]] for row in range(3))],
        ),
        "7 8 9",
    ),
}


@pytest.mark.parametrize("name", ITEM_FILES)
def test_an_export_gives_its_vectors_and_ids(context, name):
    dataset, _ = read(context, name, ITEM_FILES[name][0])
    assert (dataset.values.tolist(), " ".join(ids(dataset))) == (VECTORS, ITEM_FILES[name][1])


def test_rows_of_gaps_keep_their_places(context):
    dataset, notes = read(context, "a.csv", "a,b\n1,2\nNA, ?\n3,4\n", gaps="fill")
    assert (dataset.values.tolist(), "1 in 'a', 1 in 'b'" in notes) == ([[1, 2], [2, 3], [3, 4]], True)


@pytest.mark.parametrize("last", ["5", ""])
def test_guessed_ids_that_fail_late_give_way_to_row_numbers(context, last):
    text = "user_id,a\n" + "".join(f"{row + 5},0.5\n" for row in range(1500)) + f"{last},1\n"
    dataset, notes = read(context, "a.csv", text)
    assert (ids(dataset)[-1], dataset.dimension, "row numbers" in notes) == ("1500", 1, True)


def test_a_labelled_matrix_has_ids(context):
    dataset, _ = read(context, "k.csv", ",a,b\na,1,0.01\nb,0.01,900\n", kind="kernel_matrix")
    assert (ids(dataset), dataset.values.tolist()) == (["a", "b"], [[1, 0.01], [0.01, 900]])


def test_a_sparse_matrix_that_is_not_square_holds_features(context):
    counts = sparse.random_array((5, 9), density=0.4, rng=0)
    assert (
        read(context, "a.mtx.gz", gzip.compress(written(mmwrite, a=counts)))[0].values.tolist()
        == counts.toarray().tolist()
    )


PATH, WEIGHTED = "1-2 2-3 3-4", "1-2:2 2-3:1 3-4:0.5"
GRAPH_FILES = {
    "snap.txt": ("# Roads\n# FromNodeId\tToNodeId\n1\t2\n2\t3\n3\t4\n", {}, PATH),
    "temporal.txt": ("1 2 1082040961\n2 3 1082155839\n3 4 1082414391\n", {"kind": "graph"}, PATH),
    "out.konect": ("% sym positive\n% 3 4 4\n1 2  2 990\n2 3 1 991\n3 4 .5 992\n", {}, WEIGHTED),
    "out.two-mode": ("% bip unweighted\n1 1\n2 1\n", {}, "left:1-right:1 left:2-right:1"),
    "networkx.edgelist": ("1 2 {'weight': 2, 'color': 'a b'}\n2 3 {}\n3 4 {'weight': 0.5}\n", {}, WEIGHTED),
    "weighted.edges": ("1,2,2\n2,3,1\n3,4,0.5\n", {}, WEIGHTED),
    "header.edgelist": ("weight from to\n2 1 2\n1 2 3 # a bridge\n0.5 3 4\n", {}, WEIGHTED),
    "cities.edgelist": ("New York\tSan Jose\n", {}, "New York-San Jose"),
    "path.mtx": ("%%MatrixMarket matrix coordinate pattern symmetric\n4 4 3\n2 1\n3 2\n4 3 ", {}, "1-0 2-1 3-2"),
    "ids.csv": ("edge_id,from,to\n100,1,2\n101,2,3\n102,3,4\n", {"kind": "graph"}, PATH),
    "indexed.csv": (",dst,src,count\n0,2,1,2\n1,3,2,1\n2,4,3,0.5\n", {"kind": "graph"}, WEIGHTED),
    "timed.csv": ("a,b,timestamp\n1,2,5\n2,3,6\n3,4,7\n", {"kind": "graph"}, PATH),
    "roads.csv": ("from,to,km\n1,2,5\n2,3,6\n3,4,7\n", {"kind": "graph", "columns": ["from,to"]}, PATH),
    "ratings.csv": ("userId,movieId,rating,timestamp\n1,1,5,9\n", {"kind": "graph"}, "userId:1-movieId:1:5"),
    "merged.csv": ("user,item\n1,1\n", {"kind": "graph", "bipartite": False}, "1-1"),
    "links.jsonl": (jsonl({"target": row + 1, "source": row} for row in (1, 2, 3)), {"kind": "graph"}, PATH),
}


@pytest.mark.parametrize("name", GRAPH_FILES)
def test_an_edge_list_goes_by_its_names(context, name):
    file, options, expected = GRAPH_FILES[name]
    graph, _ = read(context, name, file, **options)
    sources, targets, weights = graph.edges
    tails = [""] * len(sources) if weights is None else [f":{weight:g}" for weight in weights]
    edges = zip(graph.ids_of(sources), graph.ids_of(targets), tails, strict=True)
    assert " ".join("{}-{}{}".format(*edge) for edge in edges) == expected


@pytest.mark.parametrize(
    ("name", "file", "options", "words"),
    [
        ("a.h5", "x", {}, r"a \.h5 file.*npy, csv, parquet"),
        ("a.csv", b"\x89HDF\r\n", {}, "HDF5"),
        ("a.data", npy(np.eye(2)), {}, r"\.npy"),
        ("a.json", '[{"x": 1}]', {}, "line 1 is not one JSON object"),
        *(
            ("a.json", pd.DataFrame({"x": [1, 2], "y": [3, 5]}).to_json(orient=orient), {}, "holds a whole table")
            for orient in ("columns", "index", "split", "table")
        ),
        ("a.jsonl", '{"messages": [{"content": "Hi"}]}\n' * 2, {}, "neither numbers nor labels: 'messages'"),
        ("a.csv", "How do I pay?\nWhere is my card?\n", {}, "header=false"),
        ("a.csv", "How do I pay?,money\nWhere is it?,card\nCan I pay later?,money\n", {}, "header=false"),
        ("a.jsonl", '{"x": 1}\n\n{"x": \n', {}, "line 3 is not one JSON object"),
        ("a.jsonl", '{"x": ' + "[" * 100_000, {}, "not one JSON object"),
        ("a.jsonl", '{"v": [1.5, 2]}\n{"v": [1.5]}', {}, "'v' at line 2 has 1 numbers"),
        ("a.vec", "2 2\na 0.1 0.2\nb 0.1 0.2 0.3\n", {}, "line 3.* 4 fields"),
        ("a.edges", "1 2\n3\n", {}, "line 2.* 1 fields"),
        ("a.mtx", "%%MatrixMarket matrix coordinate real general\n9 9 900000000\n", {}, "cut short"),
        ("a.mtx", "%%MatrixMarket matrix coordinate real general\n2 2 1\n1 2 -1\n", {}, "0 or more"),
        ("a.mtx", "%%MatrixMarket matrix array real general\n1 1\n1,5", {}, "',' where only numbers"),
        ("a.mtx", "x,y\n", {}, "Matrix Market"),
        ("a.xlsx", "x,y\n", {}, "cannot be read as xlsx"),
        ("a.xlsx", workbook(one=[["x"], [1]]), {"sheet": "two"}, "no sheet named 'two'"),
        ("a.csv", "from,to,distance\na,b,1\n", {"kind": "graph"}, "a weight is a closeness"),
        ("a.csv", ",a,b\na,1,0.9\nb,0.9,1\n", {}, "kind=kernel_matrix"),
        ("a.csv", ",a,b\nb,0.9,1\na,1,0.9\n", {"kind": "kernel_matrix"}, "another order"),
        ("a.csv", "shop,x,y\nnorth,1,2\nsouth,3,4\nTotal,4,6\n", {}, "a sum of the rows"),
        ("a.csv", "shop,x,y\nnorth,1,2\nsouth,3,4\nSource: own work,,\n", {}, "a remark"),
        ("a.tsv", 't\tx\n"a\t1\nb"\t2\n"c\td"\t3\n', {}, "quotes=false"),
        ("a.parquet", parquet({"x": [1]}), {"sheet": "one"}, "sheet has no meaning"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_is_refused_with_its_cause(context, name, file, options, words):
    with pytest.raises(InvalidInputError, match=words):
        read(context, name, file, **options)


def test_a_sheet_with_a_cell_in_the_far_corner_is_refused(context):
    with (
        zipfile.ZipFile(io.BytesIO(workbook(one=[["x"], [1]]))) as near,
        zipfile.ZipFile(file := io.BytesIO(), "w") as far,
    ):
        for name in near.namelist():
            far.writestr(name, near.read(name).replace(b'r="A2"', b'r="XFD1048576"'))
    with pytest.raises(BeyondLimitsError, match="column XFD"):
        read(context, "a.xlsx", file.getvalue())


def test_upserted_rows_are_read_as_the_file_was(context):
    table = customers(50).drop_columns("signup")
    first, _ = read(context, "a.parquet", parquet(table), target_columns=["visits"], keep_rows=True)
    point(context, "shop", first.id)
    for turn in range(2):
        rows = [row | {"customer_id": f"{turn}-{row['customer_id']}"} for row in table.to_pylist()]
        after = context.store.open(change(context, "shop", rows=rows)["id"])
        assert after.values[-50:].tolist() == first.values.tolist()
        assert after.column("visits")[-50:].tolist() == table["visits"].to_pylist()
    with pytest.raises(InvalidInputError, match="lack the columns 'age'"):
        change(context, "shop", rows=table.drop_columns("age").to_pylist())
    point(context, "bare", store(context, features=[[1, 2]]))
    with pytest.raises(InvalidInputError, match="takes features"):
        change(context, "bare", rows=rows)


@pytest.mark.parametrize(("standardize", "sent"), [(None, [60, 3e4]), (True, [1, -1])])
def test_upserted_numbers_are_in_the_files_units_unless_it_was_standardized_on_request(context, standardize, sent):
    point(context, "pay", read(context, "a.csv", "age,pay\n20,90000\n60,30000\n", standardize=standardize)[0].id)
    after = context.store.open(change(context, "pay", ids=["new"], features=[sent])["id"])
    assert after.values.tolist() == [[-1, 1], [1, -1], [1, -1]]


def test_a_table_of_text_is_embedded_and_so_are_its_later_rows(context):
    texts = ["The soup was cold and thin", "My card was declined at the till", "The broth was watery and not hot"]
    table = pd.DataFrame({"stars": [1, 2, 1], "review": texts})
    dataset, _ = read(context, "reviews.csv", table[:2].to_csv(index=False))
    point(context, "reviews", dataset.id)
    values = context.store.open(change(context, "reviews", ids=["new"], rows=[{"review": texts[2]}])["id"]).values
    assert values[2] @ values[0] > 0.4 > values[2] @ values[1]


@pytest.mark.parametrize(
    "lines",
    [
        ["How do I pay?", "How can I pay?", "Where is my card?"],
        ["Hello, how do I pay?", '"Lost" it, sorry', "Refund", "Well, is it 5, or 6; or not"],
        ["reset password", "change my address", "close account"],
        ["apple", "lorry", "Paris"],
        ["https://example.org/1", "https://example.org/2"],
        ["我怎么付款？", "我的卡在哪里？"],
    ],
)
def test_a_text_file_of_words_or_sentences_gives_every_line(context, lines):
    as_table = pd.DataFrame({"text": lines}).to_csv(index=False)
    assert read(context, "a.txt", "\r\n".join(lines))[0].id == read(context, "a.csv", as_table)[0].id


def test_one_word_above_sentences_is_a_header(context):
    assert (
        read(context, "a.txt", "review\nThe soup was cold and thin\nMy card was declined at the till")[0].n_items == 2
    )


@pytest.mark.parametrize("mark", [",", ", ", "\t", ";"])
def test_a_table_with_words_in_a_text_file_is_still_a_table(context, mark):
    rows = [
        ["first name", "home town", "age"],
        *([f"Ann {name}", "New York", str(age)] for age, name in enumerate("ABC")),
    ]
    file = "".join(mark.join(row) + "\n" for row in rows)
    assert read(context, "a.txt", file)[0].id == read(context, "a.csv", file)[0].id


def test_a_forms_question_above_its_answers_is_a_header(context):
    for answers in (["1", "5", "3"], ["Good", "Bad", "Good", "Good"]):
        assert read(context, "a.csv", "\n".join(["How did you like it?", *answers]))[0].n_items == len(answers)


def test_a_text_that_is_mostly_blank_does_not_displace_the_other_columns(context):
    comments = [f"The staff at desk {row} were very kind to me" * (row % 3 == 0) for row in range(36)]
    form = pd.DataFrame({"stars": np.arange(36) % 5, "band": ["young", "old"] * 18, "comments": comments})
    dataset, _ = read(context, "a.csv", form.to_csv(index=False))
    assert dataset.id == read(context, "a.csv", form[["stars", "band"]].to_csv(index=False))[0].id


def test_points_before_a_decimal_comma_mark_thousands(context):
    dataset, _ = read(context, "a.csv", "Preis;Menge\n1.200,50;1\n2.300.000,25;2\n", standardize=False)
    assert dataset.values.tolist() == [[1200.5, 1], [2300000.25, 2]]


def test_rows_are_not_called_copies_while_their_names_are_passed_over(client):
    people = "name,age\nAnn Lee,30\nBob Ray,30\nCy Doe,41\n"
    asked = {"dataset": client.post("/v1/datasets/upload?format=csv", content=people).json()["id"]}
    refused = client.post("/v1/deduplicate", json=asked)
    assert (refused.status_code, "may differ in 'name'" in refused.text) == (422, True)
    assert client.post("/v1/deduplicate", json=asked | {"kernel": {"type": "gaussian"}}).json()["ids"] == ["0", "2"]
    with pytest.raises(InvalidInputError, match="may differ in 'name'"):
        deduplicate(pd.read_csv(io.StringIO(people)))
    assert len(deduplicate(pd.read_csv(io.StringIO(people.replace("y,30", "y,55")))).indices) == 3


def test_tables_that_differ_only_in_scale_are_two_datasets(context):
    one, other = (read(context, "a.csv", f"age,pay\n20,{9 * unit}\n60,{3 * unit}\n")[0] for unit in (1000, 2000))
    assert (one.values.tolist(), one.id == other.id) == (other.values.tolist(), False)


def test_an_upload_is_named_described_and_gives_its_rows_back(client):
    text = "sku,age,pay,note\n007,20,9e4,=1+1\ntea,NA,30000,\ncake,60,1e4,fine\n"
    answer = client.post("/v1/datasets/upload?filename=staff.csv&name=staff&keep_rows=true", content=text).json()
    described = client.get("/v1/datasets/staff").json()
    assert (described["id"], described["filename"], described["reading"]) == (
        answer["id"],
        "staff.csv",
        answer["reading"],
    )
    assert [column["role"] for column in answer["reading"]] == ["id", "number", "number", "unused"]
    rows = client.post("/v1/rows", json={"dataset": "staff", "ids": ["tea", "007"]}).json()
    assert rows == {
        "columns": ["sku", "age", "pay", "note"],
        "rows": [["tea", "NA", "30000", ""], ["007", "20", "9e4", "=1+1"]],
    }
    for query in ({"query_row": {"pay": 1e4, "age": 60}}, {"query": [60, 1e4]}):
        [best] = client.post("/v1/rerank", json={"dataset": "staff", "size": 1} | query).json()["results"]
        assert (best["id"], best["score"]) == ("cake", pytest.approx(1))
    age, pay = (column for column in answer["reading"] if column["role"] == "number")
    asked = {"dataset": "staff", "size": 1, "query_row": {"pay": 1e4 - 3 * pay["scale"], "age": 60 + 4 * age["scale"]}}
    assert client.post("/v1/rerank", json=asked).json()["results"][0]["score"] == pytest.approx(1 / (1 + 5))
    refused = client.post("/v1/datasets/upload?format=hdf5", content=text)
    assert (refused.status_code, "'hdf5' cannot be read" in refused.text) == (422, True)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int8"])
def test_base64_of_any_dtype_gives_the_same_dataset(context, dtype):
    values = np.array([[1, -2, 3], [127, 0, -128]])
    text = base64.b64encode(values.astype(dtype).tobytes()).decode()
    assert store(context, features_base64=text, dimension=3, dtype=dtype) == store(context, features=values.tolist())


def test_the_changelogs_options_give_the_columns_as_they_are(client):
    query = "format=csv&columns=age,pay&standardize=false&gaps=refuse&id_column="
    uploaded = client.post(f"/v1/datasets/upload?{query}", content="id,age,pay,team\n7,20,9e4,a\n9,60,3e4,a\n").json()
    assert uploaded["id"] == client.post("/v1/datasets", json={"features": [[20, 9e4], [60, 3e4]]}).json()["id"]
