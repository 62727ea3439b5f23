"""Real database servers. Each counts the strongly consistent loads that it has served."""

import contextlib
import getpass
import os
import shutil
import subprocess

import pymongo
import pymysql

from fleet import HOST, TIMEOUT_SECONDS, wait_until
from sandbox import Server


class Mariadb(Server):
    PASSWORD = "p@ss/word"

    def __init__(self, sandbox):
        super().__init__(sandbox)
        self._flags = ["--no-defaults", f"--user={getpass.getuser()}",
                       f"--datadir={self.directory}/data", f"--tmpdir={self.directory}",
                       "--innodb-log-file-size=8M"]
        subprocess.run(["mariadb-install-db", *self._flags, "--skip-test-db", "--skip-name-resolve",
                        "--auth-root-authentication-method=normal"],
                       check=True, capture_output=True)
        self.start()
        self.execute_sql("CREATE DATABASE app")
        self.execute_sql(f"GRANT SELECT, INSERT, UPDATE, DELETE, CREATE ON app.* TO app@'{HOST}' "
                         f"IDENTIFIED BY '{self.PASSWORD}'")
        self.url = f"mysql://app:p%40ss%2Fword@{HOST}:{self.port}/app"

    def restart_with(self, flag):
        self.process.terminate()
        self.process.wait()
        self._flags.append(flag)
        self.start()

    def get_command(self):
        program = shutil.which("mariadbd", path=f"{os.environ['PATH']}:/usr/sbin") or "mariadbd"
        return [program, *self._flags, f"--bind-address={HOST}", f"--port={self.port}",
                "--socket=socket", "--skip-name-resolve", "--max-connections=500",
                "--general-log", f"--general-log-file={self.directory}/queries"]

    def is_ready(self):
        with contextlib.suppress(pymysql.OperationalError):
            return self.execute_sql("SELECT 1")

    def execute_sql(self, statement):
        with pymysql.connect(host=HOST, port=self.port, user="root", autocommit=True) as connection:
            cursor = connection.cursor()
            cursor.execute(statement)
            return cursor.fetchall()

    def count_loads(self):
        return (self.directory / "queries").read_bytes().count(b"LOCK IN SHARE MODE")


def find_mongod(build_dir):
    return shutil.which("mongod", path=f"{build_dir}/tools/mongodb/bin:{os.environ['PATH']}")


class Mongodb(Server):
    """A single-member replica set, or a standalone server if `replicated` is false."""

    def __init__(self, sandbox, replicated=True):
        super().__init__(sandbox)
        self._program = find_mongod(sandbox.build_dir)
        self._flags = ["--replSet", "test"] if replicated else []
        self.start()
        self.client = sandbox.cleanup.enter_context(
            pymongo.MongoClient(HOST, self.port, directConnection=True,
                                serverSelectionTimeoutMS=TIMEOUT_SECONDS * 1000))
        if replicated:
            members = [{"_id": 0, "host": f"{HOST}:{self.port}"}]
            self.client.admin.command("replSetInitiate", {"_id": "test", "members": members})
        wait_until(lambda: self.client.admin.command("hello")["isWritablePrimary"],
                   "MongoDB is primary")
        self.url = f"mongodb://{HOST}:{self.port}/app"

    def get_command(self):
        return [self._program, "--bind_ip", HOST, "--port", self.port, "--dbpath", self.directory,
                "--nounixsocket", "--wiredTigerCacheSizeGB", 0.25, *self._flags]

    def is_ready(self):
        return "Waiting for connections" in (self.directory / "log").read_text()

    def count_loads(self):
        return self.client.admin.command("serverStatus")["readConcernCounters"][
            "nonTransactionOps"]["linearizable"]
