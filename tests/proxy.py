"""A real nginx on loopback."""

import os
import shutil
import socket
import subprocess
from contextlib import contextmanager, suppress

import httpx
import pytest

from tests.servers import free_port, wait_until

CONFIGURATION = """
daemon off;
master_process off;
pid nginx.pid;
events {{}}
http {{
    access_log off;
    client_body_temp_path body; proxy_temp_path proxy; fastcgi_temp_path cgi; uwsgi_temp_path cgi; scgi_temp_path cgi;
    {upstreams}
    server {{ listen 127.0.0.1:{port}; {locations} }}
}}
"""


@contextmanager
def nginx(folder, locations, upstreams=""):
    """A client of an nginx that has these `location` and `upstream` blocks, and otherwise its defaults."""
    program = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")
    if program is None:
        pytest.skip("nginx is not installed")
    port = free_port()
    (folder / "nginx.conf").write_text(CONFIGURATION.format(port=port, locations=locations, upstreams=upstreams))
    process = subprocess.Popen([program, "-p", folder, "-c", "nginx.conf", "-e", "nginx.log"])

    def listens():
        assert process.poll() is None, (folder / "nginx.log").read_text()
        with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
            return True

    try:
        wait_until(listens, what="nginx")
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300, trust_env=False) as client:
            yield client
    finally:
        process.kill()
        process.wait()
