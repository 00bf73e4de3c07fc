"""The data commands, on files and against a real server."""

import csv
import gzip
import json
import re
import shlex
from datetime import date
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from dppserve import coreset, estimate
from dppserve_client import Client
from dppserve_service.cli import flags
from dppserve_service.cli.commands import make_parser
from dppserve_service.operations.table import OPERATIONS
from tests.servers import free_port

POINTS = np.random.default_rng(1).normal(size=(40, 2)).round(3)
IDS = [f"{row:03}" for row in range(40)]
BRANDS = ["acme", "zenith, ltd", "NA", "über"] * 10
SCORES = np.linspace(2, -2, 40).round(2).tolist()
ITEMS = {"features": POINTS.tolist(), "ids": IDS}
JUDGED = [
    {
        "scores": scores,
        "judgments": [{"id": id_, "gain": 1, "intents": [BRANDS[row]]} for row, id_ in enumerate(IDS[:20])],
    }
    for scores in (SCORES, SCORES[10:] + SCORES[:10])
]
PATH = {"graph": {"sources": list(range(9)), "targets": list(range(1, 10))}}


def write(name, columns, **dialect):
    with Path(name).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, **dialect).writerows([columns, *zip(*columns.values(), strict=True)])


@pytest.fixture(autouse=True)
def files(dppserve):
    items = {"id": IDS, "brand": BRANDS, "x": POINTS[:, 0].tolist(), "y": POINTS[:, 1].tolist()}
    write("items.csv", items)
    write("hits.csv", items | {"score": SCORES})
    write("scores.csv", {"id": ["031", "absent", "002"], "score": [1, 2, 3]})
    write("edges.csv", {"source": range(9), "target": range(1, 10)})
    parquet.write_table(pa.table({"id": IDS, "day": [date(2020, 1, 2)] * 40, "v": POINTS.tolist()}), "items.parquet")
    np.save("items.npy", POINTS)
    Path("judged.jsonl").write_text("".join(json.dumps(query) + "\n" for query in JUDGED))


CASES = {
    "sample items.csv --size 4 --seed 0 --columns x,y": ("m-dpp/sample", ITEMS | {"size": 4, "seed": 0}),
    "sample items.parquet --size 4 --seed 1 --include 007 --n-samples 2": (
        "m-dpp/sample",
        ITEMS | {"size": 4, "seed": 1, "include": ["007"], "n_samples": 2},
    ),
    "sample items.npy --expected-size 3 --seed 2 --kernel laplacian --bandwidth 2": (
        "dpp/sample",
        {"features": POINTS.tolist(), "expected_size": 3, "seed": 2, "kernel": {"type": "laplacian", "bandwidth": 2}},
    ),
    "sample hits.csv --ignore-columns brand --score-column score --size 3 --seed 3 --with-probabilities": (
        "m-dpp/sample",
        ITEMS | {"scores": SCORES, "size": 3, "seed": 3, "with_probabilities": True},
    ),
    "rerank hits.csv --diversity 0 --caps brand=1/3": (
        "rerank",
        ITEMS
        | {"scores": SCORES, "diversity": 0, "attributes": {"brand": BRANDS}}
        | {"caps": [{"attribute": "brand", "max": 1, "window": 3}]},
    ),
    "rerank hits.csv --strategy coverage --slots 002=1 --blend brand=0.5 --temperature 0.5 --seed 2": (
        "rerank",
        ITEMS
        | {"scores": SCORES, "strategy": "coverage", "temperature": 0.5, "seed": 2, "attributes": {"brand": BRANDS}}
        | {"slots": [{"id": "002", "position": 1}], "blend": [{"attribute": "brand", "weight": 0.5}]},
    ),
    "rerank items.csv --scores scores.csv --attribute-columns brand": (
        "rerank",
        ITEMS | {"candidates": ["031", "absent", "002"], "scores": [1, 2, 3]},
    ),
    "coreset hits.csv --ignore-columns brand --size 6 --objective linear_regression --target-column score --seed 4": (
        "coreset",
        ITEMS | {"size": 6, "objective": "linear_regression", "targets": SCORES, "seed": 4},
    ),
    "graph-sample edges.csv --size 3 --seed 5": ("graph/sample", PATH | {"size": 3, "seed": 5}),
}


@pytest.mark.parametrize("command", CASES)
def test_a_file_gives_the_answer_of_the_api_with_or_without_a_server(dppserve, server, command):
    route, body = CASES[command]
    expected = server.client.post(f"/v1/{route}", json=body).raise_for_status().json()
    chosen = "results" if route == "rerank" else "samples"
    for where in ("", f"--url {server.url}"):
        answer = dppserve(f"{command} --json {where}").json
        assert (answer[chosen], answer["kernel"]) == (expected[chosen], expected["kernel"])
    ids = [id_ for entry in expected[chosen] for id_ in entry.get("ids", [entry.get("id")])]
    assert dppserve(command).column("id") == ids


def test_rows_come_back_as_they_were_typed(dppserve):
    with Path("items.csv").open(encoding="utf-8") as file:
        typed = list(csv.DictReader(file))
    run = dppserve("sample items.csv --size 9")
    assert run.rows == [{"index": index} | typed[int(index)] for index in run.column("index")]
    assert "The features are 'x', 'y', 'brand'" in run.err
    assert dppserve("sample items.csv --size 9", *re.search(r"--seed \d+", run.err)[0].split()).out == run.out
    ranked = dppserve("rerank items.csv --scores scores.csv --diversity 0")
    assert ranked.column("brand") == [BRANDS[2], "", BRANDS[31]]
    [row] = dppserve("sample items.parquet --size 1 --include 007").rows
    assert (row["day"], json.loads(row["v"])) == ("2020-01-02", POINTS[7].tolist())


def test_a_files_columns_never_shadow_the_answers(dppserve):
    write("clash.csv", {"": ["a", "b"], "weight": [5, 6], "file_weight": [7, 8], "id": [9, 9]})
    run = dppserve("coreset clash.csv --size 2 --id-column", "")
    assert run.out.splitlines()[:2] == ["index,id,weight,label,file_file_weight,file_weight,file_id", "0,0,1.0,a,5,7,9"]


def test_text_stays_text_in_a_spreadsheet_and_can_be_recovered(dppserve):
    ids = ["=1+1", "+cmd|x", "-2+3", "@SUM(A1)", "'=quoted", "-5", "-1.5e3", "it's", "'plain", "a\r=b", 'a,"=b']
    write("odd.csv", {"id": ids, "=name": ids, "x": range(len(ids))})
    run = dppserve(f"rerank odd.csv --size {len(ids)} --diversity 0")
    written = [f"'{id_}" for id_ in ids[:5]] + ids[5:]
    assert run.column("id") == run.column("'=name") == written
    assert "apostrophe" in run.err
    assert [re.sub(r"^'(?=['\s]*[-+=@]|'*[\t\r])", "", id_) for id_ in written] == ids
    assert [item["id"] for item in dppserve("rerank odd.csv --size 99 --diversity 0 --json").json["results"]] == ids


@pytest.mark.parametrize("cell", ["a,b", "1,2", 'a"b', "a\nb", "-inf", " =1", "\u00a0=1", "\tx", "-1,5", "é", ""])
def test_a_cell_among_plain_ones_is_quoted_and_marked_like_any_other(dppserve, cell):
    write("one.csv", {"x": [-1.5, 2], "note": [cell, "plain"], "y": ["+3e2", 4]})
    marked = f"'{cell}" if cell in ("-inf", " =1", "\u00a0=1", "\tx") else cell
    first, second = dppserve("sample one.csv --size 2 --columns x,y").rows
    assert (first["note"], first["y"], second["note"]) == (marked, "+3e2", "plain")


def test_a_file_as_a_spreadsheet_saves_it_gives_the_same_sample(dppserve):
    expected = dppserve("sample items.csv --size 5 --seed 1 --columns x,y").column("id")
    rows = [f"{id_};café;{x};{y}".replace(".", ",") for id_, (x, y) in zip(IDS, POINTS, strict=True)]
    text = "\r\n".join(["Stock;;;", "ID;brand;x;y", *rows[:9], ";;;", *rows[9:]])
    Path("saved.csv.gz").write_bytes(gzip.compress(text.encode("cp1252")))
    command = "sample saved.csv.gz --size 5 --seed 1"
    for flag, value in [("--skip-rows", "1"), ("--encoding", "cp1252")]:
        refused = dppserve(command)
        assert refused.failed
        command += f" {flag} {value}"
    assert "--encoding" in refused.err
    assert (dppserve(command).column("id"), dppserve(command).column("brand")) == (expected, ["café"] * 5)


@pytest.mark.parametrize("cells", [["1", "oops"], ["$1", "2"], ["1,5", "2.5"], ["1 000", "5%"]])
def test_a_faulty_column_of_numbers_is_refused_not_taken_for_text(dppserve, cells):
    write("faulty.csv", {"x": range(len(cells)), "price": cells})
    run = dppserve("sample faulty.csv --size 1")
    assert (run.failed, run.out) == (True, "")
    assert "Column 'price' at row" in run.err


@pytest.mark.parametrize("cell", ["2024-01-02", "02.01.2024", "1/2/24", "12:30", ""])
def test_dates_and_empty_columns_are_left_out(dppserve, cell):
    write("dated.csv", {"x": [1, 2], "other": [cell] * 2})
    run = dppserve("sample dated.csv --size 2")
    assert (run.column("other"), "The features are 'x'." in run.err) == ([cell] * 2, True)


@pytest.mark.parametrize(
    ("column", "flags"),
    [
        ("score", ""),
        ("_score", ""),
        ("_distance", ""),
        ("distance", ""),
        ("distance", "--score-column distance"),
        ("apart", "--score-column apart --score-type distance"),
    ],
)
def test_search_hits_are_reranked_by_their_vectors_and_their_engines_scores(dppserve, column, flags):
    rng = np.random.default_rng(0)
    vectors = np.repeat(rng.normal(size=(4, 32)), 3, axis=0) + 0.03 * rng.normal(size=(12, 32))
    scores = np.linspace(0.9, 0.7, 12) if "score" in column else np.linspace(0.1, 0.3, 12)
    hits = {"id": [f"{topic}{copy}" for topic in range(4) for copy in "abc"], column: scores}
    write("topics.csv", hits | {"n_tokens": [120, 480, 300] * 4, "embedding": list(map(str, vectors.round(3)))})
    run = dppserve(f"rerank topics.csv --size 4 {flags}")
    assert run.column("id") == ["0a", "1a", "2a", "3a"]
    assert ("--score-type distance" in run.err) == ("distance" in column)


def test_a_row_of_gaps_does_not_shift_the_rows_that_come_back(dppserve):
    Path("gaps.csv").write_text("kind,length,mass\nreed,39.1,3750\nNA,NA,NA\nreed,46.5,4550\nfern,50.0,5700\n")
    run = dppserve("sample gaps.csv --size 4")
    assert (run.column("mass"), "1 in 'length'" in run.err) == (["3750", "NA", "4550", "5700"], True)


def test_a_refusal_has_the_servers_words(dppserve, server):
    body = ITEMS | {"size": 3, "kernel": {"type": "linear"}}
    detail = server.client.post("/v1/m-dpp/sample", json=body).json()["detail"]
    for where in ("", f"--url {server.url}"):
        run = dppserve(f"sample items.csv --columns x,y --size 3 --kernel linear {where}")
        assert (run.failed, run.out, run.err) == (True, "", f"dppserve: {detail}")


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("sample absent.csv", "absent.csv: No such file"),
        ("sample .", "Is a directory"),
        ("sample", "Name one source"),
        ("sample --dataset a", "needs --url"),
        ("sample items.csv --size -1", "size:"),
        ("sample items.csv --size 1 --expected-size 1", "either"),
        ("sample items.csv --diversity nan", "invalid number"),
        ("sample items.csv --size 1 --n-samples 99999999", "max_samples"),
        ("sample items.csv --columns x,z", "no column 'z'"),
        ("sample items.csv --format hdf5", "'hdf5' cannot be read"),
        ("sample items.npy --id-column id", "no meaning"),
        ("sample items.csv --url nowhere", "protocol"),
        pytest.param(f"sample items.csv --url http://127.0.0.1:{free_port()}", "gave no answer", id="no server"),
        ("rerank items.npy --score-column s", "use --scores"),
        ("rerank items.csv --scores items.csv", "column named score"),
        ("rerank hits.csv --caps brand", "brand=2"),
        ("graph-sample edges.csv", "size is required"),
    ],
)
def test_bad_input_gives_a_message_and_no_output(dppserve, command, words):
    run = dppserve(command)
    assert (run.failed, run.out) == (True, "")
    assert words in run.err


def test_datasets_are_uploaded_used_listed_and_deleted(dppserve, start_server, monkeypatch):
    url = f"--url {start_server(api_keys='secret').url}"
    assert "DPPSERVE_API_KEY" in dppserve(f"datasets list {url}").err
    monkeypatch.setenv("DPPSERVE_API_KEY", "secret")
    [stored] = dppserve(f"datasets upload items.csv --name shop {url}").rows
    assert (stored["names"], stored["n_items"], stored["dimension"]) == ("shop", "40", "6")
    graph = dppserve(f"datasets upload edges.csv --kind graph --json {url}").json
    assert set(dppserve(f"datasets list {url}").column("id")) == {stored["id"], graph["id"]}
    ranked = dppserve(f"rerank --dataset shop --scores scores.csv {url}")
    assert ranked.column("id") == dppserve("rerank items.csv --scores scores.csv").column("id")
    assert "applies to a FILE" in dppserve(f"sample --dataset shop --standardize {url}").err
    assert "if_dataset" in dppserve(f"datasets upload items.csv --name shop --if-dataset {graph['id']} {url}").err
    assert "'shop' points at" in dppserve(f"datasets delete {stored['id']} {url}").err
    assert [dppserve(f"datasets delete {which} {url}").failed for which in ("shop", graph["id"])] == [False, False]
    assert dppserve(f"datasets list {url}").rows == []
    assert dppserve(f"datasets delete shop {url}").failed


@pytest.mark.parametrize("operation", [each for each in OPERATIONS if each.command], ids=lambda each: each.operation_id)
def test_the_example_of_a_command_parses_and_its_help_describes_each_flag(dppserve, operation):
    options = make_parser().parse_args(shlex.split(operation.command))
    assert operation in options.operations
    shown = dppserve(f"{options.command} --help").out
    assert options.own_flags
    assert all(flag["help"] and flags.flag_of(name) in shown for name, flag in options.own_flags.items())


def test_an_evaluation_has_a_row_for_each_setting(dppserve, server):
    with Client(server.url) as client:
        answer = client.evaluate(POINTS, ids=IDS, queries=JUDGED, diversities=[0.5])
    outcome = dppserve("evaluate items.csv --columns x,y --no-standardize --queries judged.jsonl --diversities 0.5")
    settings = [answer["score_order"], *answer["settings"]]
    assert list(map(float, outcome.column("alpha_ndcg"))) == [setting["alpha_ndcg"]["mean"] for setting in settings]
    assert f"--diversity {answer['recommended']['diversity']:g}" in outcome.err
    assert "one JSON object a line" in dppserve("evaluate items.csv --queries items.csv").err


def test_a_filter_and_a_query_choose_among_a_files_rows(dppserve):
    outcome = dppserve(
        "rerank items.csv --columns x,y --query 1 -1 --filter brand=über,NA --boosts brand=NA:99 --size 12"
    )
    assert outcome.column("brand") == ["NA"] * 10 + ["über"] * 2


def test_a_rule_is_the_same_in_its_short_form_and_as_json(dppserve):
    short = dppserve("rerank hits.csv --caps brand=1/3").rows
    assert short == dppserve("rerank hits.csv --caps", '{"attribute": "brand", "max": 1, "window": 3}').rows
    assert short != dppserve("rerank hits.csv --attribute-columns brand").rows


def test_a_weighted_survey_goes_from_a_file_to_an_interval(dppserve, server):
    places, masses, kinds = np.random.default_rng(0).random((60, 2)), np.arange(1.0, 61), ["a", "b", "c"] * 20
    ids = [f"plot{row}" for row in range(60)]
    write("plots.csv", {"id": ids, "x": places[:, 0], "y": places[:, 1], "mass": masses, "kind": kinds})
    reading = "plots.csv --strata kind --no-standardize"
    for flag, field in [("weight", "weights"), ("sensitivity", "sensitivities")]:
        run = dppserve(f"coreset {reading} --size 12 --{flag}-column mass --seed 1")
        drawn = coreset(places, 12, strata=kinds, rng=1, **{field: masses})
        assert list(map(float, run.column("weight"))) == pytest.approx(drawn.weights)
    write("seen.csv", {"id": run.column("id"), "weight": run.column("weight"), "nests": range(12)})
    expected = estimate(places, drawn.indices, drawn.weights, range(12), strata=kinds)
    command = f"estimate {reading} --ignore-columns mass --measured seen.csv"
    for where in ("", f"--url {server.url}"):
        assert float(*dppserve(f"{command} --value-column nests {where}").column("low")) == pytest.approx(expected.low)
    assert "--value-column" in dppserve(command).err
