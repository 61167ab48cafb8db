"""How each broker is set up. A recipe describes its servers under `root` and returns what to export."""

import base64
import json
import os
import uuid
from collections.abc import Callable
from pathlib import Path

from . import install
from .parts import HOST, PORTS, home, signed_certificate
from .postgres import postgres
from .server import Failure, Server


def least_redis_commands() -> list[str]:
    """Taken from the manual, so that the tests prove what it says."""
    page = (Path(__file__).resolve().parents[2] / "docs/backends/redis.md").read_text()
    return page.partition(" -@all\n")[2].partition("```")[0].split()


def redis(root: Path) -> dict[str, str]:
    port, directory = next(PORTS), home(root, "redis")
    # Tests that start a Redis of their own find the same program on PATH.
    (program := directory / "bin/redis-server").parent.mkdir()
    program.symlink_to(install.redis_program())
    command = [str(program), "--bind", HOST, "--port", str(port)]
    command += ["--save", "", "--appendonly", "yes", "--appendfsync", "always"]
    command += ["--user", "least", "on", ">forebay-secret", "~t*", "~forebay:*", *least_redis_commands()]
    Server(str(directory), "redis", port, command).save()
    return {
        "REDIS_URL": f"redis://{HOST}:{port}",
        "REDIS_LEAST_URL": f"redis://least:forebay-secret@{HOST}:{port}",
        "REDIS_LEAST_COMMANDS": " ".join(least_redis_commands()),
        "PATH": f"{program.parent}:{os.environ['PATH']}",
    }


def rabbitmq_definitions() -> dict[str, object]:
    """Users with the manual's least rights, or fewer, and policies that apply to a queue by the end of its name."""
    ours, topics, default = r"forebay\.", "t[0-9a-f]{12}", r"amq\.default$"
    rights = {
        "guest": ([""], [""], [""]),
        "least": ([ours, topics], [ours, topics, default], [ours, topics]),
        "reader": ([ours], [ours, default], [ours, topics]),
        "no-read": ([ours, topics], [ours, topics, default], [ours]),
        "no-default": ([ours, topics], [ours, topics], [ours, topics]),
    }
    policies = {
        f"^{topics}-limited$": {"delivery-limit": 2},
        f"^{topics}-bounded$": {"max-length": 50, "overflow": "reject-publish"},
        f"^{ours}dead/.*-one-letter$": {"max-length": 1, "overflow": "reject-publish"},
    }
    return {
        "vhosts": [{"name": "/"}],
        "users": [{"name": user, "password": "guest", "tags": []} for user in rights],
        "permissions": [
            {"user": user, "vhost": "/"}
            | {kind: f"^({'|'.join(names)})" for kind, names in zip(("configure", "write", "read"), each, strict=True)}
            for user, each in rights.items()
        ],
        "policies": [
            {"vhost": "/", "name": pattern, "pattern": pattern, "apply-to": "queues", "definition": policy}
            for pattern, policy in policies.items()
        ],
    }


def rabbitmq(root: Path) -> dict[str, str]:
    program, epmd_program = install.rabbitmq_programs()
    port, epmd_port, peer_port = next(PORTS), next(PORTS), next(PORTS)
    epmd = [epmd_program, "-port", str(epmd_port), "-address", HOST]
    Server(str(home(root, "epmd")), "epmd", epmd_port, epmd).save()
    directory = home(root, "rabbitmq")
    tls_port, (authority, public, key) = next(PORTS), signed_certificate(directory)
    settings = f"""listeners.tcp.1 = {HOST}:{port}
distribution.listener.interface = {HOST}
listeners.ssl.1 = {HOST}:{tls_port}
ssl_options.cacertfile = {authority}
ssl_options.certfile = {public}
ssl_options.keyfile = {key}
ssl_options.verify = verify_peer
ssl_options.fail_if_no_peer_cert = true
load_definitions = {directory}/definitions.json
"""
    (directory / "definitions.json").write_text(json.dumps(rabbitmq_definitions()))
    (directory / "rabbitmq.conf").write_text(settings)
    (directory / "plugins").write_text("[].\n")
    (directory / "env.conf").touch()
    environment = {
        "HOME": str(directory),
        "PATH": f"{Path(epmd_program).parent}:{os.environ['PATH']}",
        "ERL_EPMD_PORT": str(epmd_port),
        "ERL_EPMD_ADDRESS": HOST,
        "RABBITMQ_NODENAME": "test@localhost",
        "RABBITMQ_DIST_PORT": str(peer_port),
        "RABBITMQ_CONFIG_FILE": str(directory / "rabbitmq.conf"),
        "RABBITMQ_CONF_ENV_FILE": str(directory / "env.conf"),
        "RABBITMQ_MNESIA_BASE": str(directory / "data"),
        "RABBITMQ_LOG_BASE": str(directory / "log"),
        "RABBITMQ_ENABLED_PLUGINS_FILE": str(directory / "plugins"),
        "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "+sbwt none +sbwtdcpu none +sbwtdio none",
        # Makes the start script become the Erlang process, so that its id is the broker's.
        "RUNNING_UNDER_SYSTEMD": "true",
    }
    Server(str(directory), "amqp", port, [program], environment).save()
    return {
        "AMQP_URL": f"amqp://guest:guest@{HOST}:{port}/%2f",
        "AMQP_LEAST_URL": f"amqp://least:guest@{HOST}:{port}/%2f",
        "AMQP_TLS_URL": f"amqps://guest:guest@{HOST}:{tls_port}/%2f",
        "AMQP_TLS_CA": str(authority),
        "AMQP_TLS_CERT": str(public),
        "AMQP_TLS_KEY": str(key),
    }


def certificate(root: Path) -> tuple[Path, Path]:
    """A self-signed certificate for loopback, and a key store that holds it with its key."""
    key, public, store = root / "key.pem", root / "certificate.pem", root / "keystore.pem"
    install.run(
        install.program("openssl", "openssl"),
        *"req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 30 -subj /CN=localhost".split(),
        *("-addext", f"subjectAltName=DNS:localhost,IP:{HOST}", "-keyout", str(key), "-out", str(public)),
    )
    store.write_text(key.read_text() + public.read_text())
    return public, store


def kafka_properties(node: int, cluster: dict[int, dict[str, int]], directory: Path, keystore: Path) -> str:
    listeners = {name: f"{name}://{HOST}:{port}" for name, port in cluster[node].items()}
    copies = min(3, len(cluster))
    return f"""process.roles=broker,controller
node.id={node}
controller.quorum.voters={",".join(f"{peer}@{HOST}:{ports['CONTROLLER']}" for peer, ports in cluster.items())}
listeners={",".join(listeners.values())}
advertised.listeners={",".join(address for name, address in listeners.items() if name != "CONTROLLER")}
controller.listener.names=CONTROLLER
inter.broker.listener.name=PLAIN
listener.security.protocol.map=PLAIN:PLAINTEXT,CONTROLLER:PLAINTEXT,SASL:SASL_PLAINTEXT,TLS:SSL
sasl.enabled.mechanisms=PLAIN,SCRAM-SHA-512
listener.name.sasl.scram-sha-512.sasl.jaas.config=org.apache.kafka.common.security.scram.ScramLoginModule required;
listener.name.sasl.plain.sasl.jaas.config=org.apache.kafka.common.security.plain.PlainLoginModule \\
  required user_forebay="forebay-secret" user_least="forebay-secret" user_guest="forebay-secret";
authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer
super.users=User:ANONYMOUS;User:forebay
create.topic.policy.class.name=TopicPolicy
ssl.keystore.type=PEM
ssl.keystore.location={keystore}
log.dirs={directory}/data
auto.create.topics.enable=false
group.initial.rebalance.delay.ms=0
num.network.threads=2
num.io.threads=4
log.cleaner.dedupe.buffer.size=16777216
offsets.topic.num.partitions=1
offsets.topic.replication.factor={copies}
transaction.state.log.replication.factor={copies}
transaction.state.log.min.isr={min(2, copies)}
"""


def kafka(root: Path) -> dict[str, str]:
    nodes = os.environ.get("KAFKA_NODES") or "1"
    if nodes not in ("1", "3", "5"):
        raise Failure(f"KAFKA_NODES is {nodes!r}; choose 1, 3 or 5")
    classpath, rules = install.kafka_classpath(), root / "topic-rules"
    rules.touch()
    java = [install.program("java", "default-jre-headless"), f"-Dtopic.rules={rules}"]
    java += ["-cp", f"{classpath}:{install.kafka_topic_policy(classpath)}"]
    java += ["-Xmx512m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-XX:-UsePerfData"]
    java += ["-Dorg.slf4j.simpleLogger.defaultLogLevel=warn", f"-Djava.io.tmpdir={root}"]
    names = ("PLAIN", "SASL", "TLS", "CONTROLLER")
    cluster = {node: {name: next(PORTS) for name in names} for node in range(1, int(nodes) + 1)}
    cluster_id = base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")
    public, keystore = certificate(root)
    for node, ports in cluster.items():
        directory = home(root, f"kafka-{node}")
        properties = directory / "server.properties"
        properties.write_text(kafka_properties(node, cluster, directory, keystore))
        options = [f"--cluster-id={cluster_id}", f"--config={properties}"]
        options += ["--add-scram", "SCRAM-SHA-512=[name=forebay,password=forebay-secret]"]
        install.run(*java, "kafka.tools.StorageTool", "format", *options)
        Server(str(directory), "kafka", ports["PLAIN"], [*java, "kafka.Kafka", str(properties)]).save()

    def url(listener: str) -> str:
        return "kafka://" + ",".join(f"{HOST}:{ports[listener]}" for ports in cluster.values())

    return {
        "KAFKA_URL": url("PLAIN"),
        "KAFKA_SASL_URL": url("SASL"),
        "KAFKA_TLS_URL": url("TLS"),
        "KAFKA_TLS_CA": str(public),
        "KAFKA_TOPIC_RULES": str(rules),
        "KAFKA_DATA": str(root / "kafka-1/data"),
    }


ALL: dict[str, Callable[[Path], dict[str, str]]] = {
    "redis": redis,
    "rabbitmq": rabbitmq,
    "kafka": kafka,
    "postgres": postgres,
}
