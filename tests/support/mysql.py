"""MySQL servers of our own. The first test that needs one starts it, for the whole run."""

import fcntl
import os
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

#: Where ``make tools`` installs programs, each in a folder of its own.
TOOLS = Path(os.environ.get("WEBHOOKS_TEST_TOOLS") or Path(__file__).parents[2] / ".tools")
_FOLDER = "WEBHOOKS_TEST_MYSQL_FOLDER"
# The data is thrown away, so none of it needs to reach the disk.
_QUICK = [
    "--skip-log-bin",
    "--performance-schema=OFF",
    "--innodb-doublewrite=OFF",
    "--innodb-flush-method=nosync",
    "--innodb-flush-log-at-trx-commit=0",
    "--innodb-redo-log-capacity=16M",
]


def program(name):
    return TOOLS / name / "bin" / "mysqld"


@contextmanager
def shared_by_this_run():
    """Processes that start inside the block share its servers, which stop when it ends."""
    if _FOLDER in os.environ:
        yield
        return
    with tempfile.TemporaryDirectory(prefix="mysql-", ignore_cleanup_errors=True) as folder:
        os.environ[_FOLDER] = folder
        try:
            yield
        finally:
            del os.environ[_FOLDER]
            for pid_file in Path(folder).glob("*/pid"):
                with suppress(ProcessLookupError):
                    os.kill(int(pid_file.read_text()), signal.SIGKILL)


def server_url(name):
    folder = Path(os.environ[_FOLDER], name)
    folder.mkdir(exist_ok=True)
    with (folder / "url").open("a+") as url:
        fcntl.flock(url, fcntl.LOCK_EX)
        url.seek(0)
        if not (found := url.read()):
            url.write(found := f"mysql+pymysql://root@127.0.0.1:{_start(name, folder)}/")
        return found


def _start(name, folder):
    log = folder / "error.log"
    command = [program(name), "--no-defaults", f"--datadir={folder}/data", f"--log-error={log}"]
    command += [*_QUICK, *(["--user=root"] if os.getuid() == 0 else [])]
    assert subprocess.run([*command, "--initialize-insecure"]).returncode == 0, log.read_text()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command += ["--bind-address=127.0.0.1", f"--port={port}", "--mysqlx=OFF"]
    command += [f"--socket={folder}/socket", f"--pid-file={folder}/pid"]
    nowhere = subprocess.DEVNULL
    server = subprocess.Popen(command, stdin=nowhere, stdout=nowhere, stderr=nowhere)
    deadline = time.monotonic() + 120
    while "ready for connections" not in log.read_text():
        if server.poll() is not None or time.monotonic() > deadline:
            server.kill()
            raise AssertionError(f"{name} did not start:\n{log.read_text()}")
        time.sleep(0.05)
    return port
