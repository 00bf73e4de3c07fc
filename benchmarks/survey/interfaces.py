"""The ways to reach dppserve. Each turns a case and its data into calls to time, for dppserve and for its rival."""

import base64
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import psutil

from benchmarks.harness import Server, encode
from benchmarks.survey.cases import Case
from benchmarks.survey.inputs import Fields
from benchmarks.survey.library import SOLVERS, Solver
from benchmarks.survey.peers import SCRIPTS

# Takes one request's own fields, does what is not to be timed, and returns the call that is.
Asker = Callable[[Fields], Callable[[], object]]

_COMMANDS = {"m-dpp/sample": "sample", "graph/sample": "graph-sample"}


def _in_process(solver: Solver, fixed: Fields) -> Asker:
    solve = solver(fixed)
    return lambda request: partial(solve, request)


class Library:
    def ours(self, case: Case, data: Fields) -> Asker:
        return _in_process(SOLVERS[case.call], data | case.fields)

    def rival(self, case: Case, data: Fields) -> Asker:
        return _in_process(case.rival.solver, data | case.fields)

    def resident_bytes(self) -> int:
        return psutil.Process().memory_info().rss


class Http(Library):
    """Rivals run in this process, after a round trip to `transport` with our last request and answer."""

    def __init__(self, server: Server, transport: Server) -> None:
        self._server, self._transport = server, transport
        self._body = self._answer = b""

    def ours(self, case: Case, data: Fields) -> Asker:
        source, path = self._source(case, data), f"/v1/{case.call}"
        if "{id}" in path:
            path = path.format(id=source.pop("dataset"))

        def ask(request: Fields) -> Callable[[], None]:
            self._body, connection = encode(source | case.fields | request), self._server.connect()
            connection.send("/healthz", method="GET")

            def send() -> None:
                self._answer = connection.send(path, self._body)

            return send

        return ask

    def rival(self, case: Case, data: Fields) -> Asker:
        in_process = super().rival(case, data)

        def ask(request: Fields) -> Callable[[], object]:
            solve, connection = in_process(request), self._transport.connect()
            connection.send("/answer", self._answer)
            return lambda: (connection.send("/carry", self._body), solve())

        return ask

    def _source(self, case: Case, data: Fields) -> Fields:
        if case.via == "JSON":
            return data
        if case.via == "base64":
            rows = data["features"]
            return {"features_base64": base64.b64encode(rows).decode(), "dimension": rows.shape[1]}
        [(kind, values)], connection = data.items(), self._server.connect()
        if kind == "graph":
            return {"dataset": connection.call("/v1/datasets", data)["id"]}
        return {"dataset": connection.upload(values, f"&kind={kind}")}

    def resident_bytes(self) -> int:
        return psutil.Process(self._server.process.pid).memory_info().rss


class CommandLine(Library):
    """A whole process on a CSV file, against the peer's script on the same file."""

    def __init__(self, folder: Path) -> None:
        self._file, self._running = folder / "table.csv", 0

    def ours(self, case: Case, data: Fields) -> Asker:
        flags = [text for name, value in case.fields.items() for text in (f"--{name}", str(value))]
        command = ["-m", "dppserve_service", _COMMANDS.get(case.call, case.call), str(self._file), *flags]

        def ask(request: Fields) -> Callable[[], None]:
            if "graph" in data:
                columns = {"source": data["graph"]["sources"], "target": data["graph"]["targets"]}
            else:
                columns = {f"x{number}": column for number, column in enumerate(data["features"].T)}
            columns |= {"score": request["scores"]} if request else {}
            table = np.column_stack(list(columns.values()))
            np.savetxt(self._file, table, "%.7g", ",", header=",".join(columns), comments="")
            return partial(self._python, command)

        return ask

    def rival(self, case: Case, data: Fields) -> Asker:
        return lambda _: partial(self._python, ["-c", SCRIPTS[case.call].format(**case.fields), str(self._file)])

    def _python(self, arguments: list[str]) -> None:
        with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as child:
            self._running = child.pid
            errors = child.communicate()[1]
        if child.returncode:
            raise RuntimeError(errors.decode())

    def resident_bytes(self) -> int:
        try:
            return psutil.Process(self._running).memory_info().rss if self._running else 0
        except psutil.NoSuchProcess:
            return 0
