import gzip
import io
from dataclasses import replace
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from dppserve.errors import InvalidInputError
from dppserve_service.base.errors import TooLargeError
from dppserve_service.base.settings import Settings
from dppserve_service.schemas.files import FileOptions
from tests.service.stored import npy, parquet, read_file, store, upload

CLEAN = 'id,x,y,shop,genres,q,price\n007,1.5,-2,"Café, Inc",a|b,1,10\nNA,0.1,3e2,b,,2,20\nnull,1234.5,0,,b,0,30\n'
ROLES = {
    "id_column": "id",
    "attribute_columns": ["shop"],
    "tag_columns": ["genres"],
    "quality_column": "q",
    "target_columns": ["price"],
}
FEATURES = [[1.5, -2], [0.1, 300], [1234.5, 0]]
IDS, SHOPS, GENRES = ["007", "NA", "null"], ["Café, Inc", "b", ""], [["a", "b"], [], ["b"]]


def delimited(mark):
    return CLEAN.replace(",", mark).replace(f"Café{mark}", "Café,")


@pytest.fixture
def clean_id(context):
    beside = {"attributes": {"shop": SHOPS}, "tags": {"genres": GENRES}, "target_columns": {"price": [10, 20, 30]}}
    return store(context, features=FEATURES, ids=IDS, quality=[1, 2, 0], **beside)


SAME_TABLE = {
    "clean": (CLEAN, {}),
    "gzip": (gzip.compress(CLEAN.encode()), {}),
    "windows": ("\ufeff" + CLEAN.replace("\n", "\r\n"), {}),
    "old mac": (CLEAN.replace("\n", "\r"), {}),
    "no last newline": (CLEAN.strip(), {}),
    "semicolons": (delimited(";"), {}),
    "tabs": (delimited("\t"), {}),
    "decimal commas": (delimited(";").replace(".", ","), {}),
    "empty rows": ("\ufeff\n,,\n" + CLEAN.replace("\nNA", "\n\n,,,,,,\n  \nNA") + ",,,,,,\n\n", {}),
    "empty columns": (CLEAN.replace("\n", ",,\n"), {}),
    "title": ("Sales, 2024\n\n" + CLEAN, {"skip_rows": 1}),
    "padded": (CLEAN.replace(",x,", ", x ,").replace(",0.1,", ", 0.1 ,").replace(",b,,", ", b,,"), {}),
    "padded id": (CLEAN.replace("NA,", "NA ,"), {"trim": True}),
    "cp1252": (CLEAN.encode("cp1252"), {"encoding": "cp1252"}),
    "utf-16": (CLEAN.encode("utf-16"), {"encoding": "utf-16"}),
    "chosen columns": (CLEAN.replace("\n", ",text\n"), {"columns": ["x,y"]}),
    "list": (
        CLEAN.replace("x,y", "v")
        .replace("1.5,-2", '"[1.5, -2]"')
        .replace("0.1,3e2", '"[ .1 , 3e2 ]"')
        .replace("1234.5,0", '"[1234.5,0]"'),
        {},
    ),
}


@pytest.mark.parametrize("saved", SAME_TABLE)
def test_a_csv_file_as_people_save_it_has_the_id_of_its_content(context, clean_id, saved):
    file, options = SAME_TABLE[saved]
    assert upload(context, file, **ROLES, **options)["id"] == clean_id


@pytest.mark.parametrize(
    "numbers",
    [
        {"x": [1.5, 0.1, 1234.5], "y": [-2, 300, 0]},
        {"x": [Decimal("1.5"), Decimal("0.1"), Decimal("1234.5")], "y": [-2, 300, 0]},
        {"v": FEATURES, "__index_level_0__": [4, 5, 6]},
        {"v": pa.array(FEATURES, pa.list_(pa.float64(), 2))},
        {"v": pa.array(FEATURES, pa.large_list(pa.float64()))},
    ],
)
def test_a_parquet_file_has_the_id_of_its_content(context, clean_id, numbers):
    shops = pa.array([*SHOPS[:2], None]).dictionary_encode()
    columns = {"id": IDS, "shop": shops, "genres": [GENRES[0], None, GENRES[2]], "q": [1, 2, 0], "price": [10, 20, 30]}
    assert upload(context, parquet(columns | numbers, row_group_size=2), "parquet", **ROLES)["id"] == clean_id


def test_many_batches_make_the_same_dataset_as_one(context):
    rows = range(70_000)
    ids, tags = [str(row) if row < 69_999 else "last" for row in rows], [["t"] * (row % 3) for row in rows]
    expected = store(context, features=[[row / 10] for row in rows], ids=ids, tags={"tags": tags})
    text = "id,x,tags\n" + "".join(f'"{ids[row]}",{row / 10},{"|".join(tags[row])}\n' for row in rows)
    table = parquet({"id": ids, "x": [row / 10 for row in rows], "tags": tags}, row_group_size=9_000)
    for file, format in [(text, "csv"), (table, "parquet")]:
        assert upload(context, file, format, id_column="id", tag_columns=["tags"])["id"] == expected
    with pytest.raises(InvalidInputError, match=r"'x' at row 70002 .* is blank"):
        upload(context, text + "more,,\n", gaps="refuse", id_column="id", tag_columns=["tags"])


@pytest.mark.parametrize(
    ("file", "options", "words"),
    [
        ("x,y\n1,2\n3,\n", {"gaps": "refuse"}, "'y' at row 3 .* is blank"),
        ("x,y\n \n,\n1,\n1,2\n", {"gaps": "refuse"}, "'y' at row 4 .* is blank"),
        ("x,y,z\n1,2,a\n,,b\n", {"columns": ["x", "y"], "gaps": "refuse"}, "'x' at row 3 .* is blank"),
        ("x\n1\n\n2\n", {}, "row 4 .* follows a blank row"),
        ("x,y\n1,2\n3,oops\n", {}, "'y' at row 3 .* 'oops', not a number"),
        ("x,y\n1,1e999\n", {}, "finite"),
        ("x;y\n1,500;2\n", {}, "decimals or for thousands"),
        ("x;y\n1.500;2\n", {}, "decimals or for thousands"),
        ("x;y\n1,5;2.5\n", {}, "'y' at row 2 .* decimal=."),
        ("id,x\na,1\nb,2\nTotal,3\n", {"id_column": "id"}, "row 4 .* a sum of the rows"),
        ("target,weight\na,1\n", {"kind": "graph"}, "source, target"),
        ("x,y", {}, "no rows"),
        ("x;y\n1.234;2,5\n", {"decimal": ","}, "thousands"),
        ("x,y\n1,5,2,5\n", {}, "decimal comma"),
        ("Report\nx,y\n1,2\n", {}, "skip_rows"),
        ("Report\nx;y\na;2\nb;3\n", {}, "skip_rows"),
        ("Source: own work\nYear: 2024\nx\ty\na\t2\nb\t3\n", {}, "skip_rows"),
        ("source,target\n1E+00,2\n2E+00,3\n", {"kind": "graph"}, "'2' and '2E.00' may be one node"),
        ("Report,\nx,y\n1,2\n", {}, "skip_rows"),
        ("Report\nid,y\n1,2\n", {"id_column": "id"}, "skip_rows"),
        ("1.5,2\n3,4\n", {}, "header=false"),
        ("x,\n0,1\n", {}, "Column 2 has values but no name"),
        ("x,x\n1,2\n", {"columns": ["x"]}, "more than one"),
        ("id,x\n,1\n", {"id_column": "id"}, "must be an id"),
        ("id,x\na ,1\n", {"id_column": "id"}, "trim=true"),
        ("id,x\na,1\na,2\n", {"id_column": "id"}, "unique"),
        ("x,q\n1,-1\n", {"quality_column": "q"}, "'q' at row 2 .* 0 or more"),
        ('x,text\n1,"5 inch\n2,b\n', {"columns": ["x"]}, "never closed"),
        ('v\n"[1,2.5]"\n"[1]"\n', {}, "row 3 .* has 1 numbers, but the first row has 2"),
        ("v\n[1 ... 2]\n", {}, "not a list of numbers"),
        ("a,b\n1,2\n", {"kind": "kernel_matrix"}, "square"),
        ("x,y\n", {}, "no rows"),
        ("", {}, "no rows"),
        ("id,x\né,1\n".encode("cp1252"), {"id_column": "id"}, "encoding"),
        ("x,y\n1,2\n".encode("utf-16"), {}, "encoding"),
        (gzip.compress(b"x\n1\n")[:-3], {}, "gzip"),
        ("a,b\nb,c\n", {"kind": "graph"}, "header=false"),
        ("source,target\n0,1.0\n1,2.0\n", {"kind": "graph"}, "'1' and '1.0' may be one node"),
        ("0,1\n2,3\n", {"kind": "graph"}, "header=false"),
        ("source,target\n0,5\n", {"kind": "graph", "n_nodes": 5}, "'5' is not a number below"),
        (parquet({"x": [1, None]}), {"format": "parquet", "gaps": "refuse"}, "'x' at row 1 .* is blank"),
        (parquet({"v": [[1, 2], [3, None]]}), {"format": "parquet"}, "'v' at row 1 .* blank"),
        (parquet({"x": [b"1"]}), {"format": "parquet", "columns": ["x"]}, "not numbers"),
        (parquet({"id": [1.5], "x": [1]}), {"format": "parquet", "id_column": "id"}, "strings or integers"),
        (parquet({"x": [1]})[:-9], {"format": "parquet"}, "cannot be read as Parquet"),
        (npy(np.array([[1, 2], [np.inf, 3]])), {"format": "npy"}, "row 1, column 0"),
        (npy(np.ones(3)), {"format": "npy"}, "2-D"),
        (npy(np.array([[{}]])), {"format": "npy"}, "real numbers"),
        (npy(np.ones((2, 2))) * 2, {"format": "npy"}, "one array a file"),
        (npy(np.ones((2, 3), order="F"))[:-8], {"format": "npy"}, "cut short"),
        (npy(np.array([[0, 0.5]])), {"format": "npy", "kind": "graph"}, "not a node number"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_faulty_or_ambiguous_file_is_refused_with_its_cause(context, file, options, words):
    with pytest.raises(InvalidInputError, match=words):
        upload(context, file, **options)
    assert not context.store.ids()
    assert not any((context.settings.data_dir / "staging").iterdir())


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_an_uneven_row_that_is_not_utf8_is_refused_without_a_traceback(context):
    with pytest.raises(InvalidInputError, match=r"Row 3 .* has 3 columns.* not UTF-8"):
        upload(context, b"x,y\n1,2\n3,4,caf\xe9\n", columns=["x"])


@pytest.mark.parametrize("width", [2, 7, 8, 9, 17])
@pytest.mark.parametrize("types", [["f4"], ["f8"], ["f4", "i8", "f8", "i1"]])
def test_columns_of_any_count_and_type_become_rows(context, width, types):
    values = np.random.default_rng(width).integers(-100, 100, (30, width))
    columns = {f"x{column}": values[:, column].astype(types[column % len(types)]) for column in range(width)}
    stored = context.store.open(upload(context, parquet(columns, row_group_size=11), "parquet")["id"])
    assert stored.values.tolist() == values.tolist()


def test_what_is_left_out_or_guessed_is_noted(context):
    assert upload(context, "x,y\n1,2\n")["notes"] == []
    assert "blank" in upload(context, "x,y\n1,2\n,\n3,4\n")["notes"][0]
    assert "decimal" in upload(context, "x;y\n1,500;0,250\n")["notes"][0]
    assert "kind=graph" in upload(context, "source,target\n1,2\n")["notes"][0]
    assert "n/a" in upload(context, "source,target\n1,2\nn/a,2\n", kind="graph")["notes"][0]
    assert "id_column" in upload(context, "item_id,y\n1,2\n")["notes"][0]
    assert "header" in upload(context, "0,1,2,3\n5,6,7,8\n")["notes"][0]
    assert upload(context, "0,1,2,3\n5,6,7,8\n", header=False)["n_items"] == 2


def test_node_labels_become_ids(context):
    graph = context.store.open(upload(context, "weight,target,source\n2,NA,007\n0.5,7,NA\n", kind="graph")["id"])
    sources, targets, weights = graph.edges
    assert (graph.ids_of(sources), graph.ids_of(targets), weights.tolist()) == (["007", "NA"], ["NA", "7"], [2, 0.5])


def test_numbered_nodes_make_the_same_graph_as_json(context):
    edges = {"sources": list(range(11, 0, -1)), "targets": [0] * 11}
    pairs = np.array(list(edges.values())).T
    text = "".join(f"{source} {target}\n" for source, target in pairs)
    for n_nodes in (None, 20):
        options = {"kind": "graph", "n_nodes": n_nodes}
        answers = [upload(context, text, header=False, delimiter="space", **options)]
        answers += [
            upload(context, npy(pairs), "npy", **options),
            upload(context, parquet(edges), "parquet", **options),
        ]
        assert {answer["id"] for answer in answers} == {store(context, graph=edges | {"n_nodes": n_nodes})}


def test_standardising_evens_out_any_units_in_any_format(context):
    plain = np.random.default_rng(0).integers(1000, size=(50, 4)).astype(float)
    raw = np.column_stack([plain * [1, 1e-300, 1e300, 1] + [0, 0, 0, 1.75e9], np.full(50, 0.1)])
    answer = upload(context, npy(raw), "npy", standardize=True)
    values = context.store.open(answer["id"]).values
    np.testing.assert_allclose(values[:, :4], (plain - plain.mean(0)) / plain.std(0), atol=1e-8)
    np.testing.assert_allclose(values[:, :4], ((raw - answer["means"]) / answer["scales"])[:, :4], atol=1e-12)
    assert not values[:, 4].any() and "constant" in answer["notes"][0]
    table = parquet({"v": raw.tolist()}, row_group_size=7)
    assert upload(context, table, "parquet", standardize=True)["id"] == answer["id"]


def test_a_local_file_is_read_without_a_data_folder(tmp_path, clean_id):
    (path := tmp_path / "items.csv").write_bytes(CLEAN.encode())
    dataset, findings = read_file(path, FileOptions(format="csv", **ROLES), Settings())
    assert (dataset.id, dataset.values.tolist(), findings.columns) == (clean_id, FEATURES, ["x", "y"])


def test_parquet_statistics_that_contradict_the_schema_are_refused(context):
    """pyarrow aborts the process when asked to describe this column."""
    file = parquet({"v": [[1.0, 2.0]]}, compression="none", store_schema=False)
    optional, required = (b"%%%c\x18\x07element" % repetition for repetition in (2, 0))
    assert file.count(optional) == 1
    with pytest.raises(InvalidInputError, match="histogram"):
        upload(context, file.replace(optional, required), "parquet")


def npy_header(shape):
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), {"descr": "<f4", "fortran_order": False, "shape": shape})
    return file.getvalue()


@pytest.mark.parametrize(
    ("make", "format", "words"),
    [
        (lambda: npy_header((10**12, 10**12)), "npy", "max_upload_bytes"),
        (lambda: npy_header((1, 10**9)), "npy", "columns"),
        (lambda: npy_header((10**18, 0)), "npy", "at least one number"),
        (lambda: npy_header((10**8, 8)), "npy", "cut short"),
        (lambda: b"\x93NUMPY\x02\x00\xff\xff\xff\xff", "npy", "header is longer"),
        (lambda: gzip.compress(b"0\n" * (1 << 21)) * 1000, "csv", "500 times"),
        (lambda: b"a," * 10**6, "csv", "columns"),
        (lambda: b"a,b\n1," + b"1" * 10**7, "csv", "quotation mark"),
        (
            lambda: parquet({"x": pa.chunked_array([np.zeros(1 << 20, "i4")] * 70)}, compression="zstd"),
            "parquet",
            "500 times",
        ),
    ],
)
def test_a_small_file_that_promises_a_huge_one_is_refused(context, make, format, words):
    with pytest.raises((TooLargeError, InvalidInputError), match=words):
        upload(context, make(), format)


def test_a_long_string_repeated_by_a_dictionary_is_refused(context):
    labels = pa.DictionaryArray.from_arrays(np.zeros(100_000, "i4"), ["a" * 500_000])
    file = parquet({"x": np.zeros(100_000), "label": labels}, store_schema=False)
    limits = context.settings.model_copy(update={"max_decompressed_bytes": 10**7, "memory_budget_bytes": 10**8})
    with pytest.raises(TooLargeError, match="max_decompressed_bytes"):
        upload(replace(context, settings=limits), file, "parquet", attribute_columns=["label"])
