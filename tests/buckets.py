"""A real S3 server, SeaweedFS, on loopback. Clients always get its address and keys, so none looks for a cloud's."""

import json
import os
import secrets
import shutil
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import httpx
from obstore.exceptions import BaseError
from obstore.store import S3Store

from tests.servers import free_port, wait_until

BUCKET, KEY, SECRET = "tests", "test-key", "test-secret"
#: Where `.ci/install-seaweedfs` puts it.
WEED = shutil.which("weed") or shutil.which(
    "weed", path=Path.home() / ".cache" / "dppserve-tests" / "seaweedfs" / "bin"
)


class S3Server:
    def __init__(self, folder):
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            del os.environ[name]  # The developer's own endpoint or keys must never be used.
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        names = [f"{part}.port{grpc}" for part in ("master", "volume", "filer", "s3") for grpc in ("", ".grpc")]
        self._ports = {}
        while len(set(self._ports.values())) < len(names):
            self._ports = {name: free_port() for name in names}
        self.port = self._ports["s3.port"]
        identity = {"name": "tests", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
        (self.folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        self.start()

    def start(self):
        """Start, or start again with the same objects and ports."""
        options = {"ip": "127.0.0.1", "ip.bind": "127.0.0.1", "dir": self.folder, "s3.config": self.folder / "s3.json"}
        options |= {"master.telemetry": "false", "master.peers": "none", "s3.port.iceberg": 0, **self._ports}
        options |= {"volume.max": 100, "volume.minFreeSpace": "10MiB", "master.volumeSizeLimitMB": 1000}
        with (self.folder / "weed.log").open("ab") as log:
            command = [WEED, "server", "-s3", *(f"-{name}={value}" for name, value in options.items())]
            self.process = subprocess.Popen(command, cwd=self.folder, stdout=log, stderr=log)

        def works():
            """For its first 15 seconds it takes one put, and holds up the next."""
            assert self.process.poll() is None, (self.folder / "weed.log").read_text()
            with suppress(httpx.TransportError, BaseError, OSError):
                httpx.post(f"http://127.0.0.1:{self._ports['filer.port']}/buckets/{BUCKET}/", trust_env=False)
                return [self.objects(f"s3://{BUCKET}").put(key, b"started") for key in "ab"]

        try:
            wait_until(works, 60, "SeaweedFS")
        except BaseException:
            self.close()
            raise

    def new_url(self):
        return f"s3://{BUCKET}/{secrets.token_hex(4)}/under-test"

    def environment(self, port=None):
        """The variables that lead a client here, or to the `port` of a relay."""
        keys = {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET, "AWS_REGION": "us-east-1"}
        return keys | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port or self.port}"}

    def objects(self, url):
        """A client of the test's own."""
        options = {"client_options": {"allow_http": True}, "retry_config": {"max_retries": 0}}
        address = f"http://127.0.0.1:{self.port}"
        keys = {"access_key_id": KEY, "secret_access_key": SECRET}
        return S3Store.from_url(url, endpoint=address, **keys, **options)

    def keys(self, url, prefix):
        return [each["path"] for each in self.objects(url).list(prefix).collect()]

    def freeze(self):
        os.kill(self.process.pid, signal.SIGSTOP)

    def thaw(self):
        os.kill(self.process.pid, signal.SIGCONT)

    def close(self):
        self.process.kill()
        self.process.wait()
        for name, port in self._ports.items():  # It always makes these, and a kill leaves them.
            Path(f"/tmp/seaweedfs-{name.replace('.port', '').replace('.', '-')}-{port}.sock").unlink(missing_ok=True)
