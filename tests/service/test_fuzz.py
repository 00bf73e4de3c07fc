import re
from contextlib import closing

import pytest

from dppserve_service.operations.table import OPERATIONS
from tests.schema_fuzz import STRICT_LIMITS, extreme_variants, fuzz
from tests.servers import Server

COMPUTED = [each for each in OPERATIONS if "{" not in each.path]


@pytest.fixture(scope="module")
def strict_server(tmp_path_factory):
    with closing(Server(tmp_path_factory.mktemp("strict"), **STRICT_LIMITS)) as server:
        yield server


def test_generated_requests_get_no_5xx_and_no_answer_outside_the_schema(strict_server, tmp_path):
    passed, report = fuzz(strict_server, tmp_path, examples=8, seed=1)
    assert passed, report


@pytest.mark.parametrize("operation", COMPUTED, ids=lambda operation: operation.operation_id)
def test_extreme_values_in_a_working_request_are_answered_or_refused(strict_server, operation):
    faults = []
    for body in extreme_variants(operation):
        reply = strict_server.client.post(operation.path, json=body)
        if reply.is_success:
            operation.answer_model.model_validate_json(reply.content)
        # Huge work must be refused by its estimate, not by running into the deadline.
        elif reply.is_server_error or reply.json()["code"] == "deadline_exceeded":
            faults.append((reply.json()["code"], body))
    assert not faults, "\n".join([*map(str, faults), *re.findall(r'"traceback".*', strict_server.log)])
