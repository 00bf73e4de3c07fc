import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dppserve.errors import DppError
from dppserve_service.base.errors import TooLargeError
from dppserve_service.schemas import parsing
from dppserve_service.schemas.names import ChangeRequest
from dppserve_service.schemas.source import SourceFields

ROWS = np.random.default_rng(0).normal(size=(2000, 12)).tolist()


def parse(body, budget=1 << 30):
    return parsing.parse(SourceFields, body if isinstance(body, bytes) else json.dumps(body).encode(), budget)


@pytest.mark.parametrize("layout", [{}, {"indent": "\t"}, {"separators": (",", ":")}])
@pytest.mark.parametrize("field", ["features", "kernel_matrix", "marginal_kernel"])
def test_a_large_matrix_arrives_as_the_same_numbers_in_an_array(field, layout):
    body = {"ids": ['"features": [[1]]'], field: ROWS, "quality": [1]}
    request = parse(b"\xef\xbb\xbf" + json.dumps(body, **layout).encode())
    assert getattr(request, field).tolist() == ROWS
    assert (request.ids, request.quality) == (body["ids"], [1])


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ([0] * 11 + [np.nan], "row 1500, column 11"),
        ([0, "1"], "row 1500, column 1"),
        ([0], "1 numbers in row 1500"),
        ([0] * 11 + [True], "row 1500, column 11"),
        ([0] * 11 + [None], "row 1500, column 11"),
        ([0] * 11 + [[1]], "row 1500, column 11"),
        (5, "1500"),
    ],
)
def test_a_fault_in_a_large_matrix_is_named_by_its_place(row, words):
    with pytest.raises(DppError, match=words):
        parse({"features": [*ROWS[:1500], row, *ROWS[1500:]]})


@pytest.mark.parametrize(
    ("body", "ending"),
    [
        ({"quality": [[1, 2]]}, "quality[0]: Input should be a valid number, not a list."),
        ({"quality": [None]}, "number, not null."),
        ({"quality": {"a": 1}}, "array, not an object."),
        ({"graph": "ring"}, "graph: Input should be an object, not a string; /docs lists its fields."),
        ({"features": [*ROWS, [True]]}, "number, not a boolean."),
    ],
)
def test_a_value_of_the_wrong_kind_is_called_what_it_is(body, ending):
    with pytest.raises(DppError) as refusal:
        parse(body)
    assert str(refusal.value).endswith(ending)


def test_numbers_of_every_form_are_rounded_as_python_rounds_them():
    doubles = np.random.default_rng(1).integers(2**63 - 2**52, size=20_000).view(np.float64)
    words = [*map(repr, doubles.tolist()), "1e-400", "4.9e-324", "0.1" + "0" * 30 + "1", "1E2"]
    words += [str(sign * whole) for sign in (1, -1) for whole in (2**53 + 1, 2**63 - 1, 2**64 - 1, 10**30)]
    request = parse(b'{"features": [[%b]]}' % "], [".join(words).encode())
    assert request.features[:, 0].tolist() == list(map(float, words))


def test_a_middling_matrix_is_read_apart_too():
    assert parse({"ids": list(map(str, range(300))), "features": ROWS[:300]}).features.tolist() == ROWS[:300]


def test_other_threads_run_while_long_lists_are_parsed():
    numbers = list(range(500_000))
    fields = {"ids": numbers, "quality": np.sqrt(numbers).tolist(), "graph": {"sources": numbers, "targets": numbers}}
    body, clocks = json.dumps(fields).encode(), []
    parse({"features": ROWS})  # This loads the compiled code.
    with ThreadPoolExecutor(1) as pool:
        clock = time.pthread_getcpuclockid(pool.submit(threading.get_ident).result())
        parsed = pool.submit(parse, body)
        while not parsed.done():
            clocks.append(time.clock_gettime(clock))
            time.sleep(0.0005)
    assert np.diff(clocks).max() < (clocks[-1] - clocks[0]) / 4
    assert parsed.result() == SourceFields(**fields)


@pytest.mark.parametrize("ids", [[], ["a", "7"], [7, -8], ["a", 7], [7, "a"], [2**70, 1]])
@pytest.mark.parametrize("times", [1, 200_000])
def test_integer_ids_stand_for_their_digits(ids, times):
    assert parse({"ids": ids * times}).ids == list(map(str, ids)) * times


def test_a_long_cell_and_long_base64_arrive_whole():
    rows = [{"vector": [0.5] * 300_000, "id": 2**70}]
    assert parsing.parse(ChangeRequest, json.dumps({"rows": rows}).encode(), 1 << 30).rows == rows
    for slash in (b"/", b"\\/"):
        assert parse(b'{"features_base64": "%b"}' % ((b"AAA" + slash) * 300_000)).features_base64 == "AAA/" * 300_000


def test_a_long_text_that_looks_like_json_stays_text():
    texts = ['a": [' + "1, " * 400_000 + "1]", "\\" * 99 + '"]']
    assert parse({"texts": texts}).texts == texts


def test_a_tag_may_be_called_features():
    request = parse({"tags": {"features": [["a"]] * 60_000}, "features": [[1]]})
    assert (len(request.tags["features"]), request.features) == (60_000, [[1]])


def test_a_million_faults_give_one_sentence_and_too_many_values_a_413():
    body = b'{"quality": [%b null]}' % (b"null," * 1_000_000)
    with pytest.raises(DppError, match=r"^quality\[0\]: Input should be a valid number, not null.$"):
        parse(body)
    with pytest.raises(TooLargeError, match="memory_budget_bytes"):
        parse(body, budget=50_000_000)


BODY = b'{"tags": {"a": [[], ["]]"]]}, "features": [[1, 2.5], [3e1,4] ,[5, -6], [7, 8] ], "ids": ["features"]}'
PIECES = [b"", b"[", b"]", b",", b'"', b" ", b"\x0b", b"0", b"{", b"}", b"],[", b"\\", b"[1,2]", b'"features":[[9]],']
EDITS = st.lists(st.tuples(st.integers(0, len(BODY)), st.integers(0, 3), st.sampled_from(PIECES)), max_size=3)


@settings(max_examples=1000, derandomize=True, deadline=None)
@given(EDITS, st.integers(1, 80), st.sampled_from([1, 20, 70]))
def test_reading_in_pieces_agrees_with_reading_whole(edits, piece_bytes, n_spaces):
    body = BODY
    for place, removed, inserted in edits:
        body = body[:place] + inserted + body[place + removed :]
    body = body.replace(b" ", b" " * n_spaces)  # The reader takes 64 bytes at a time.

    def outcome():
        try:
            request = parse(body)
            return vars(request) | {"features": request.features is not None and np.array(request.features).tolist()}
        except ValueError:
            return "refused"

    whole = outcome()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parsing, "_WHOLE_BYTES", 0)
        patch.setattr(parsing, "_PIECE_BYTES", piece_bytes)
        assert outcome() == whole


@pytest.mark.parametrize(
    ("body", "code", "words"),
    [
        (b"\xff\xfe\x00", "malformed_json", "line 1"),
        (b'{"features": ' + b"[" * 100_000, "malformed_json", "recursion"),
        (b'{"dataset": "\\ud800"}', "malformed_json", "line 1"),
        (b'{"size": ' + b"9" * 10_000 + b"}", "malformed_json", "out of range"),
        (b"[]", "invalid_input", "object"),
        (b'{"features": [[1e999]]}', "invalid_input", "row 0, column 0"),
        (b'{"features": [[1]], "size": true}', "invalid_input", "size"),
        (b'{"features": [[1]], "ids": [1.5]}', "invalid_input", "ids[0]"),
        (b'{"features": [[1]], "sizes": 1}', "invalid_input", "sizes is not a field"),
        (b'{"%b": 1}' % (b"x" * 100_000), "invalid_input", "not a field"),
    ],
    ids=range(10),
)
def test_a_bad_body_gets_a_short_problem_document(client, body, code, words):
    reply = client.post("/v1/rerank", content=body)
    assert (reply.status_code, reply.headers["content-type"]) == (422, "application/problem+json")
    assert (reply.json()["status"], reply.json()["code"]) == (422, code)
    assert words in reply.json()["detail"]
    assert len(reply.content) < 3000
