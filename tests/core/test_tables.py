"""The rule from a table to features, through the library."""

import json
import uuid
from datetime import date

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse

from dppserve import (
    DPP,
    BeyondLimitsError,
    CoresetProblem,
    CoresetSampler,
    InvalidInputError,
    Workspace,
    coreset,
    encode,
    rerank,
)
from tests.tables import WordLengths, customers

RNG = np.random.default_rng(0)
N = 40
A, B = RNG.normal(size=(2, N)).round(4)
VECTORS = RNG.normal(size=(N, 36)).round(3)
SENTENCES = [f"this is review number {row} of many" for row in range(N)]
SHUFFLED = RNG.permutation(N) * 7 + 1000


def roles(table, **options):
    return {
        column["name"]: column["role"]
        for column in encode(pa.table(table), text_model=WordLengths(), **options).reading
    }


@pytest.mark.parametrize(
    "printed",
    [
        list,
        lambda row: json.dumps(row.tolist()),
        lambda row: json.dumps(list(map(str, row))),
        lambda row: json.dumps([row.tolist()]),
        str,
        repr,
        lambda row: repr(list(row)),
        lambda row: repr(tuple(row.tolist())),
        lambda row: f"array({row.tolist()}, dtype=float32)",
        lambda row: f"tensor({row.tolist()}, device='cuda:0')",
        lambda row: "{" + ",".join(map(str, row)) + "}",
        lambda row: "c(" + ", ".join(map(str, row)) + ")",
        *(lambda row, mark=mark: mark.join(map(str, row)) for mark in [",", " ", ";", "|"]),
    ],
)
def test_a_vector_is_used_alone_however_it_was_printed(printed):
    table = {"id": SHUFFLED, "n_tokens": A * 100, "shop": ["a", "b"] * 20, "v": list(map(printed, VECTORS))}
    encoded = encode(pa.table(table))
    assert encoded.features.tolist() == VECTORS.tolist()
    assert encoded.ids == list(map(str, SHUFFLED))
    assert "beside the vector: 'n_tokens', 'shop'" in encoded.notes[1]


@pytest.mark.parametrize("stem", ["", "dim_", "V"])
def test_numbered_columns_that_spell_a_vector_are_used_alone_and_unscaled(stem):
    vectors = VECTORS * ([50] + [1] * 35)
    table = {f"{stem}{place}": column for place, column in enumerate(vectors.T)} | {"n_tokens": SHUFFLED}
    assert encode(pa.table(table)).features.tolist() == vectors.tolist()


@pytest.mark.parametrize(
    ("name", "cells", "role"),
    [
        *((name, SHUFFLED, "id") for name in ["ID", "_id", "geonameid", "movieId", "Customer ID", "index", "order_no"]),
        *((name, SHUFFLED, "number") for name in ["paid", "price_index", "fatty acid", "member1", "score", "distance"]),
        *((name, np.arange(N), "id") for name in ["Unnamed: 0", "n", "X", "node"]),
        ("year", np.arange(N) + 1980, "number"),
        ("customer", [f"C{number}" for number in SHUFFLED], "id"),
        ("key", pa.array([uuid.UUID(int=row).bytes for row in range(N)], pa.uuid()), "id"),
        ("id", SHUFFLED * 1.0, "id"),
        ("key", SHUFFLED % 12, "number"),
        ("store_id", SHUFFLED % 3, "unused"),
        ("zip", SHUFFLED, "unused"),
        *((name, A, "score") for name in ["_score", "_distance", "@search.score", "_additional.certainty"]),
        ("_version", SHUFFLED % 3, "unused"),
        *(("on", cells * 20, "boolean") for cells in [[True, None], ["TRUE", "FALSE"], ["Yes", "no"], ["t", "f"]]),
        *(("c", cells * 10, "category") for cells in [list("MFFM"), ["1", "2", "3+", "1"], ["(0, 5]", "(5, 9]"] * 2]),
        *(("c", [cell] * N, "unused") for cell in [date(2024, 1, 2), "2024-01-02", "2.1.2024", "Jan 2, 2024", None]),
        ("signup", SHUFFLED * 86_400_000, "unused"),
        ("c", [f"10.0.0.{row}" for row in range(N)], "unused"),
        ("ticket", [str(number) if number % 4 else f"PC {number}" for number in SHUFFLED], "unused"),
        ("tokens", [[1] * (row + 1) for row in range(N)], "unused"),
        ("genres", ["a|b", "b"] * 20, "category"),
        ("genres", [["a", "b"], []] * 20, "category"),
        ("c", SENTENCES, "unused"),
        ("c", list(map(str, A)), "number"),
    ],
)
def test_each_sort_of_column_gets_its_part(name, cells, role):
    assert roles({name: cells, "a": A, "b": B}) == {name: role, "a": "number", "b": "number"}


def test_a_column_of_ids_that_repeats_late_is_neither_ids_nor_a_feature():
    encoded = encode(pa.table({"user_id": [*range(5, 1505), 5], "a": np.linspace(0, 1, 1501)}))
    assert (encoded.ids, encoded.features.shape) == (None, (1501, 1))
    assert "row numbers" in encoded.notes[0]


@pytest.mark.parametrize(
    "table",
    [
        {"a": A, "b": 2 * B},
        {"x": A, "y": 5 * B + 1e6, "z": 0 * A},
        {"lat": A, "lon": 5 * B, "shop": ["same"] * N},
        {"rare": np.arange(N) == 3, "common": (A > 0) * 1},
        {f"pixel{place}": (SHUFFLED + place) % 17 * (place > 3 or SHUFFLED == 1000) for place in range(64)},
    ],
)
def test_numbers_in_one_unit_stay_as_they_are(table):
    numbers = [cells for name, cells in table.items() if name != "shop"]
    assert encode(pa.table(table)).features.tolist() == np.column_stack(numbers).tolist()


def test_a_mixed_table_has_the_documented_features():
    table = {
        "age": [20, None, 60, 40],
        "shop": ["b", "a", None, "b"],
        "x": [-3, 3, -3, 3],
        "y": [9, 9, 11, 11],
        "member": [True, False, False, False],
    }
    encoded, step, unit = encode(pa.table(table)), 1.5**0.5, 5**0.5
    numbers = [
        [-step, 0, step, 0],
        np.divide([-3, 3, -3, 3], unit),
        np.divide([-1, -1, 1, 1], unit),
        [1.5] + [-0.5] * 3,
    ]
    shops = 2**0.5 * np.array([[1, 0, 0, 1], [0, 1, 0, 0], [0, 0, 1, 0]])
    np.testing.assert_allclose(encoded.features.T, [*numbers, *shops, [0, 1, 0, 0]], rtol=1e-6)
    assert "1 in 'age', 1 in 'shop'" in " ".join(encoded.notes)
    assert (encoded.reading[0]["mean"], encoded.reading[1]["levels"]) == (40, ["b", "a", ""])
    rows = pa.table(table).to_pylist()
    assert encoded.encode([dict(reversed(row.items())) for row in rows[1:]]).tolist() == encoded.features[1:].tolist()
    assert not encoded.encode([rows[0] | {"shop": "new"}])[0, 4:].any()
    with pytest.raises(InvalidInputError, match="lack the columns 'age'"):
        encoded.encode(pa.table(table).drop_columns("age"))


def test_every_choice_can_be_overridden():
    table = pa.table({"id": [7, 9, 8], "age": [20, None, 60], "pay": [1e4, 3e4, 2e4], "day": ["1970-01-02"] * 3})
    plain = {"standardize": False, "gaps": "fill"}
    assert encode(table, **plain).features.tolist() == [[20, 1e4], [40, 3e4], [60, 2e4]]
    assert encode(table, columns=["day", "id"], **plain).features[0].tolist() == [86_400, 7]
    assert encode(table, ignore_columns=["age"], id_column="").ids is None
    assert encode(table, columns=["pay"], category_columns=["age"], **plain).features[1].tolist() == [3e4, 0, 1, 0]
    assert encode(table, columns=["pay"], standardize=True).features.std() == pytest.approx(1)
    with pytest.raises(InvalidInputError, match=r"'age' at row 1 .* is blank"):
        encode(table, gaps="refuse")


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["$1,200", "-$3.50", "$-4"], [1200, -3.5, -4]),
        (["1,200", "1,200.5", "7"], [1200, 1200.5, 7]),
        (["12.5 €", "3€"], [12.5, 3]),
        (["45%", "-0.5 %"], [0.45, -0.005]),
    ],
)
def test_amounts_that_can_mean_only_one_thing_are_numbers(cells, numbers):
    assert encode(pa.table({"price": cells})).features[:, 0].tolist() == numbers


def test_each_of_a_cells_several_labels_counts():
    for genres in (
        ["civil war|comedy", "Civil War", "comedy.|civil war"],
        [["war", "comedy"], ["war"], ["comedy", "war"]],
    ):
        np.testing.assert_allclose(encode(pa.table({"genres": genres})).features, [[1, 1], [2**0.5, 0], [1, 1]])


@pytest.mark.parametrize(
    ("clean", "typed"), [("blue", "BLUE"), ("blue", "Blue."), ("USA", "USA."), ("Mr", "Mr."), ("A", "\uff21")]
)
def test_a_label_has_the_same_features_however_it_is_spelled(clean, typed):
    expected, found = (encode({"kind": [clean, "fern", last, "fern"]}) for last in (clean, typed))
    assert (found.features.tolist(), found.notes) == (expected.features.tolist(), expected.notes)


def test_short_labels_that_differ_in_case_stay_apart_and_are_named():
    encoded = encode({"genotype": ["AA", "Aa", "bb"] * 2})
    assert encoded.features.shape == (6, 3)
    assert any("'genotype' has 'AA', 'Aa'. " in note for note in encoded.notes)


def test_spellings_of_one_label_count_as_a_repeat():
    assert roles({"kind": ["Reed", "reed.", "fern"], "a": [1, 2, 4]})["kind"] == "category"


def test_the_rarest_of_very_many_values_count_as_one():
    encoded = encode(pa.table({"c": [f"v {min(row % 300, row % 150)}" for row in range(600)] + ["v 149"]}))
    assert encoded.features.shape == (601, 100)
    assert encoded.features[-1].any() and not encoded.features[120].any()
    assert "33.3%" in encoded.notes[0]


def test_text_is_the_content_of_a_table_that_has_little_else():
    assert roles({"review": SENTENCES, "stars": SHUFFLED % 5, "shop": ["a", "b"] * 20, "title": ["good " * 5] * N}) == {
        "review": "text",
        "stars": "unused",
        "shop": "attribute",
        "title": "attribute",
    }
    assert roles({"id": SHUFFLED, "name": [f"name {row}" for row in range(N)]})["name"] == "text"
    assert roles({"review": [f"good {row}" for row in range(N)], "stars": SHUFFLED % 5})["review"] == "text"
    assert roles({"t": SENTENCES, "a": A, "b": B}, text_column="t") == {"t": "text", "a": "unused", "b": "unused"}
    encoded = encode([{"t": "to be"}, {"t": "or not"}], text_model=WordLengths())
    assert encoded.features.tolist() == [[2, 5], [2, 6]]


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ({"title_v": list(VECTORS), "body_v": list(VECTORS)}, "'title_v', 'body_v' all hold vectors"),
        ({"v": [str(np.arange(2000) / 7)] * 2}, "cut short when printed"),
        ({"v": ["[0.5, 1]", "[0.5,, 1]"]}, "row 1 .* not a list of numbers"),
        ({"v": [[0.5, 1], None]}, "row 1 .* blank, but must be a vector"),
        ({"embedding": [b"\0\1"] * N, "a": A}, "no list of numbers"),
        ({"price": ["1,200", "30"], "a": [1, 2]}, "'1,200', not a number"),
        ({"price": ["$12", "£30"], "a": [1, 2]}, "not a number"),
        ({"a": [1, np.inf]}, "row 1 .* holds inf"),
        ({"id": [1, 2]}, "No column is left"),
    ],
)
def test_what_is_ambiguous_or_faulty_is_refused_with_its_cause(table, words):
    with pytest.raises(InvalidInputError, match=words):
        encode(pa.table(table))


def test_pandas_and_polars_frames_give_the_same_features():
    table = customers(200)
    expected = encode(table)
    frame = table.to_pandas()
    typed = frame.convert_dtypes().astype({"region": "category", "visits": pd.SparseDtype(int)})
    mixed = frame.assign(age=frame["age"].astype(object).fillna("NA"))
    polars = pl.from_arrow(table).with_columns(pl.col("region").cast(pl.Categorical))
    for other in (frame, frame.set_index("customer_id"), typed, mixed, polars, table.to_pylist()):
        encoded = encode(other)
        assert (encoded.features.tolist(), encoded.ids) == (expected.features.tolist(), expected.ids)
    assert encode(frame[["age", "visits"]].iloc[100:104:2]).ids == ["100", "102"]
    assert encode(pd.DataFrame(VECTORS)).features.tolist() == VECTORS.tolist()


def test_the_librarys_calls_take_frames_and_sparse_matrices():
    frame = customers(200).to_pandas()
    counts = sparse.random_array((200, 30), density=0.3, rng=0, format="csr")
    for table, features in [(frame, encode(frame).features), (counts, counts.toarray())]:
        for call in (
            lambda items: DPP.of_features(items).sample(5, rng=0),
            lambda items: rerank(items, np.arange(200), 5).indices,
            lambda items: coreset(items, 5, rng=0).indices,
        ):
            assert call(table).tolist() == call(features).tolist()
    assert "There are gaps" in " ".join(coreset(frame, 5).notes)
    for query in (frame[["age", "visits"]].iloc[7].to_dict(), frame[["age", "visits"]].iloc[7].tolist()):
        assert rerank(frame[["age", "visits"]], size=1, query=query).indices.tolist() == [7]
    with Workspace(bytes=1e4).active(), pytest.raises(BeyondLimitsError, match="sparse matrix"):
        coreset(counts, 5)


def test_a_mixed_tables_coreset_beats_random_draws_on_every_column():
    frame = customers(5000).to_pandas().drop(columns=["customer_id", "signup"])
    columns = pd.get_dummies(frame.fillna({"region": "none"})).astype(float)
    centred = (columns - columns.mean()).fillna(0).drop(columns="region_none").to_numpy()
    draws = CoresetSampler(CoresetProblem.of(customers(5000))).sample(300, n_samples=100, rng=0)
    errors = np.array([draw.weights @ centred[draw.indices] / len(centred) for draw in draws])
    assert (centred.var(axis=0) / 300 / np.square(errors).mean(axis=0) > 3).all()
