"""Installs what a broker needs, once."""

import fcntl
import os
import re
import shutil
import subprocess
import sys
import zlib
from pathlib import Path

from .server import Failure

KAFKA_VERSION = "4.1.1"
POM = """<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>forebay</groupId><artifactId>test-kafka</artifactId><version>1</version>
  <dependencies>
    <dependency>
      <groupId>org.slf4j</groupId><artifactId>slf4j-simple</artifactId><version>2.0.17</version>
    </dependency>
    <dependency>
      <groupId>org.apache.kafka</groupId><artifactId>kafka_2.13</artifactId><version>{version}</version>
    </dependency>
  </dependencies>
</project>
"""


def run(*command: str, directory: Path | None = None, user: str | None = None) -> None:
    """Runs a set-up step, showing its output only if it fails."""
    try:
        step = subprocess.run(
            command, cwd=directory, user=user, stdin=subprocess.DEVNULL, capture_output=True, text=True
        )
    except OSError as error:
        raise Failure(f"cannot run {command[0]}: {error.strerror}") from error
    if step.returncode != 0:
        raise Failure(f"`{' '.join(command)}` failed:\n{step.stdout[-4000:]}{step.stderr[-4000:]}")


def debian_package(package: str) -> None:
    print(f"with-brokers: installing {package}", file=sys.stderr)
    sudo = [] if os.geteuid() == 0 else ["sudo"]
    apt = [*sudo, "env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-o", "DPkg::Lock::Timeout=300"]
    run(*apt, "update")
    run(*apt, "install", "--yes", "--no-install-recommends", package)


def program(name: str, package: str) -> str:
    """The path of a program, from its Debian package if it is missing."""
    if not shutil.which(name):
        debian_package(package)
    if path := shutil.which(name):
        return path
    raise Failure(f"{package} is installed, but {name} is not there")


def user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "forebay")


def chosen_version(variable: str, default: str = "debian") -> str:
    version = os.environ.get(variable) or default
    if version not in (default, "newest") and not re.fullmatch(r"\d+(\.\d+)*", version):
        raise Failure(f'{variable} is {version!r}; choose "newest" or a version number, or leave it unset')
    return version


def kafka_classpath() -> str:
    """From Maven Central, since neither Debian nor conda-forge has the broker."""
    version = chosen_version("KAFKA_VERSION", KAFKA_VERSION)
    cache = user_cache() / f"kafka-{version}"
    cache.mkdir(parents=True, exist_ok=True)
    with (cache / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (cache / "lib").exists():
            print(f"with-brokers: fetching Kafka ({version}) into {cache}", file=sys.stderr)
            (cache / "pom.xml").write_text(POM.format(version="RELEASE" if version == "newest" else version))
            maven = program("mvn", "maven")
            run(maven, "-B", "-q", "dependency:copy-dependencies", "-DoutputDirectory=partial", directory=cache)
            (cache / "partial").rename(cache / "lib")
    return f"{cache}/lib/*"


def kafka_topic_policy(classpath: str) -> Path:
    """The folder of the compiled TopicPolicy."""
    source = Path(__file__).with_name("TopicPolicy.java")
    folder = Path(classpath).parent.with_name(f"policy-{zlib.crc32(source.read_bytes()):08x}")
    with folder.with_name("lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "TopicPolicy.class").exists():
            run(
                program("javac", "default-jdk-headless"), "-proc:none", "-cp", classpath, "-d", str(folder), str(source)
            )
    return folder


def debian_postgres() -> Path:
    def installed() -> list[Path]:
        return [initdb.parent for initdb in Path("/usr/lib/postgresql").glob("*/bin/initdb")]

    if not installed():
        debian_package("postgresql")
    return max(installed(), key=lambda folder: float(folder.parent.name))


def conda_programs(package: str, version: str) -> Path:
    """The `bin` folder of a package from conda-forge. "newest" stays what it was when it was first fetched."""
    # Under root PostgreSQL runs as another user, who cannot enter root's home.
    cache = Path("/var/cache/forebay") if os.geteuid() == 0 else user_cache()
    prefix = cache / f"{package}-{version}"
    cache.mkdir(parents=True, exist_ok=True)
    with (cache / f"{package}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not any(prefix.glob(f"conda-meta/{package}-*.json")):
            if not shutil.which("micromamba"):
                raise Failure(f"{package} ({version}) comes through micromamba, which is not installed")
            print(f"with-brokers: fetching {package} from conda-forge into {prefix}", file=sys.stderr)
            wanted = package if version == "newest" else f"{package}={version}"
            channel = ("--override-channels", "--channel", "conda-forge")
            run("micromamba", "create", "--yes", "--quiet", "--prefix", str(prefix), *channel, wanted)
    return prefix / "bin"


def postgres_programs() -> Path:
    version = chosen_version("POSTGRES_VERSION")
    return debian_postgres() if version == "debian" else conda_programs("postgresql", version)


def redis_program() -> Path:
    if version := chosen_version("VALKEY_VERSION", default=""):
        return conda_programs("valkey-server", version) / "valkey-server"
    if (version := chosen_version("REDIS_VERSION")) == "debian":
        return Path(program("redis-server", "redis-server"))
    return conda_programs("redis-server", version) / "redis-server"


def rabbitmq_programs() -> tuple[str, str]:
    """The broker's start script, and the epmd of its Erlang."""
    if (version := chosen_version("RABBITMQ_VERSION")) == "debian":
        # The wrapper on PATH would switch to the system's user and directories.
        return program("/usr/lib/rabbitmq/bin/rabbitmq-server", "rabbitmq-server"), program("epmd", "erlang-base")
    programs = conda_programs("rabbitmq-server", version)
    return str(programs.parent / "lib/rabbitmq/sbin/rabbitmq-server"), str(programs / "epmd")
