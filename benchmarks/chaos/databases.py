"""Database servers that the run starts itself, so that it may cut and crash them."""

import os
import pwd
import shutil
import signal
import socket
import sqlite3
import subprocess
import time
from contextlib import closing, suppress
from pathlib import Path

import sqlalchemy as sa

from tests.support.servers import eventually
from tests.support.services import cut_connections


def program(name):
    folders = [
        os.environ["PATH"],
        "/usr/sbin",
        *map(str, Path("/usr/lib/postgresql").glob("*/bin")),
    ]
    found = shutil.which(name, path=os.pathsep.join(folders))
    if not found:
        raise SystemExit(f"{name} is not installed. Install it, or choose another --database.")
    return found


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def answers(url):
    with suppress(sa.exc.DBAPIError), sa.create_engine(url, poolclass=sa.NullPool).connect():
        return True
    return False


class SQLite:
    def __init__(self, folder):
        self._path = folder / "chaos.db"
        self.url = self.app_url = f"sqlite:///{self._path}"
        with closing(sqlite3.connect(self._path)) as connection:
            connection.execute("PRAGMA journal_mode = WAL")

    def cut(self):
        """It has no connections to cut, so keep its one write lock from everyone for a while."""
        self._hold(0.3)

    def restart(self):
        """Nor a server to crash, so keep the lock until every waiting writer has given up."""
        self._hold(6)

    def close(self):
        pass

    def _hold(self, seconds):
        with closing(sqlite3.connect(self._path, timeout=60)) as connection:
            connection.execute("BEGIN IMMEDIATE")
            time.sleep(seconds)


class Server:
    """A subclass sets ``url``, ``command`` and ``crash_signal``."""

    def __init__(self, folder):
        self.folder, self.port = folder, free_port()
        self.as_owner = {"cwd": folder, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        if os.geteuid() == 0:  # these servers refuse to run as root
            nobody = pwd.getpwnam("nobody")
            os.chown(folder, nobody.pw_uid, nobody.pw_gid)
            self.as_owner |= {"user": nobody.pw_uid, "group": nobody.pw_gid}

    @property
    def app_url(self):
        return self.url

    def start(self):
        self._process = subprocess.Popen(self.command, **self.as_owner)
        eventually(lambda: answers(self.url))

    def cut(self):
        cut_connections(self.url)

    def restart(self):
        self._crash()
        self.start()

    def close(self):
        self._crash()

    def _crash(self):
        self._process.send_signal(self.crash_signal)
        self._process.wait()


class PostgreSQL(Server):
    crash_signal = signal.SIGQUIT  # nothing is flushed, and the next start must recover

    def __init__(self, folder):
        super().__init__(folder)
        create = [program("initdb"), "data", "--auth=trust", "--username=postgres", "--no-sync"]
        subprocess.run([*create, "--encoding=UTF8", "--locale=C"], check=True, **self.as_owner)
        self.url = f"postgresql+psycopg://postgres@127.0.0.1:{self.port}/postgres"
        self.command = [program("postgres"), "-D", "data", "-h", "127.0.0.1", "-k", ""]
        self.command += ["-p", str(self.port)]
        self.start()


class PgBouncer(PostgreSQL):
    """In transaction mode, with fewer connections than the app has threads."""

    app_url = None

    def __init__(self, folder):
        command, port = [program("pgbouncer"), "pgbouncer.ini"], free_port()
        super().__init__(folder)
        (folder / "users.txt").write_text('"postgres" ""\n')
        (folder / "pgbouncer.ini").write_text(
            f"[databases]\npooled = host=127.0.0.1 port={self.port} dbname=postgres\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            "auth_type = trust\nauth_file = users.txt\npool_mode = transaction\n"
            "default_pool_size = 5\nserver_login_retry = 1\n"
        )
        self._bouncer = subprocess.Popen(command, **self.as_owner)
        self.app_url = f"postgresql+psycopg://postgres@127.0.0.1:{port}/pooled"
        eventually(lambda: answers(self.app_url))

    def close(self):
        self._bouncer.kill()
        self._bouncer.wait()
        super().close()


class MariaDB(Server):
    crash_signal = signal.SIGKILL

    def __init__(self, folder):
        super().__init__(folder)
        options = ["--no-defaults", f"--datadir={folder}/data"]
        create = [
            program("mariadb-install-db"),
            *options,
            "--auth-root-authentication-method=normal",
        ]
        subprocess.run(create, check=True, **self.as_owner)
        self.url = f"mysql+pymysql://root@127.0.0.1:{self.port}/test"
        self.command = [program("mariadbd"), *options, "--bind-address=127.0.0.1"]
        self.command += [f"--port={self.port}", f"--socket={folder}/socket"]
        self.start()


DATABASES = {"sqlite": SQLite, "postgresql": PostgreSQL, "mariadb": MariaDB, "pgbouncer": PgBouncer}
