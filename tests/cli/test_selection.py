"""`dppserve select` and `dppserve deduplicate`."""

import pytest


@pytest.fixture(autouse=True)
def shoes(tmp_path):
    rows = ["007,9,8,1", "boot,9,8,1", "welly,10,5,1", "=sandal,1,1,50", "flipflop,0,0,1", "clog,3,5,1"]
    (tmp_path / "shoes.csv").write_text("\n".join(["id,height,warmth,doubt", *rows]))


def test_a_second_batch_leaves_out_the_first(dppserve, tmp_path):
    first = dppserve("select shoes.csv --size 2 --weight-column doubt")
    assert [(row["id"], row["weight"], row["height"]) for row in first.rows] == [
        ("'=sandal", "52.0", "1"),
        ("007", "3.0", "9"),
    ]
    assert "a uniform draw leaves" in first.err
    (tmp_path / "first.csv").write_text(first.out)
    second = dppserve("select shoes.csv --size 9 --goal spread --have-from first.csv --have clog")
    assert second.column("id") == ["welly", "flipflop", "boot"]
    (tmp_path / "first.csv").write_text("name\nclog\n")
    assert "column named id" in dppserve("select shoes.csv --size 1 --have-from first.csv").err


def test_deduplicate_writes_the_rows_that_it_keeps(dppserve):
    kept = dppserve("deduplicate shoes.csv --max-similarity 1")
    assert kept.column("index") == ["0", "2", "3", "4", "5"]
    assert "Kept 5 and dropped 1" in kept.err
    [duplicate] = dppserve("deduplicate shoes.csv --max-similarity 1 --have boot --json").json["duplicates"]
    assert duplicate == {"id": "007", "duplicate_of": "boot", "similarity": 1}
