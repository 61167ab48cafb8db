"""Changes Kafka's ACLs. It speaks Kafka's protocol itself, since a Java tool would take seconds to start."""

import socket
import struct
import time

from .parts import HOST
from .server import PATIENCE_SECONDS, Failure

DESCRIBE_ACLS, CREATE_ACLS, DELETE_ACLS = 29, 30, 31
RESOURCES = {"topic": 2, "group": 3}
PERMISSIONS = {"deny": 2, "allow": 3, "forget": 1}
LITERAL, PREFIXED = 3, 4
OPERATIONS = {
    "Read": 3,
    "Write": 4,
    "Create": 5,
    "Delete": 6,
    "Alter": 7,
    "Describe": 8,
    "DescribeConfigs": 10,
    "AlterConfigs": 11,
}
# The table of rights in docs/backends/kafka.md. The tests' topics and groups start with "t".
LEAST_RIGHTS = [
    ("topic", "t*", "Read,DescribeConfigs,Write,Create,Alter,AlterConfigs,Delete"),
    ("topic", "forebay.*", "Create,Read,Write,DescribeConfigs"),
    ("topic", "forebay.dead.*", "Delete"),
    ("group", "t*", "Read,Delete"),
]


def text(value: str) -> bytes:
    return struct.pack(">h", len(value.encode())) + value.encode()


def ask(port: int, api: int, body: bytes) -> bytes:
    """Sends version 1 of a request, and gives what follows the throttle time in its answer."""
    request = struct.pack(">hhih", api, 1, 1, -1) + body
    with socket.create_connection((HOST, port), timeout=PATIENCE_SECONDS) as connection:
        connection.sendall(struct.pack(">i", len(request)) + request)
        answer = connection.makefile("rb")
        return answer.read(struct.unpack(">i", answer.read(4))[0])[8:]


def is_in_force(port: int, acl: bytes) -> bool:
    answer = ask(port, DESCRIBE_ACLS, acl)
    message_length = max(0, struct.unpack_from(">h", answer, 2)[0])
    return bool(struct.unpack_from(">i", answer, 4 + message_length)[0])


def change(port: int, action: str, user: str, resource: str, name: str, operations: str) -> None:
    pattern = text(name.removesuffix("*")) + bytes([PREFIXED if name.endswith("*") else LITERAL])
    subject = bytes([RESOURCES[resource]]) + pattern + text(f"User:{user}") + text("*")
    acls = [subject + bytes([OPERATIONS[operation], PERMISSIONS[action]]) for operation in operations.split(",")]
    ask(port, DELETE_ACLS if action == "forget" else CREATE_ACLS, struct.pack(">i", len(acls)) + b"".join(acls))
    deadline = time.monotonic() + PATIENCE_SECONDS
    while any(is_in_force(port, acl) == (action == "forget") for acl in acls):
        if time.monotonic() > deadline:
            raise Failure(f"Kafka did not {action} {operations} on {name}")
        time.sleep(0.01)


def grant_least_rights(port: int) -> None:
    for right in LEAST_RIGHTS:
        change(port, "allow", "least", *right)
