"""What a command reads: files, words and variables. None of these commands connects to what its input names."""

import random
import subprocess
from contextlib import ExitStack, closing
from pathlib import Path

from faults import wire
from faults.fuzz.mutation import Misbehaved, Trial, mutate, mutate_text
from harness import Server, toml_table

SAMPLES = Path(__file__).with_name("samples")
COMMANDS = [
    b"set consumers to 3",
    b"set retention to 2s",
    b"set handler time to 2.5ms",
    b"set failure rate to 2%",
    b"set max_attempts to 3",
    b"halve the partitions",
    b"add 2 consumers",
    b"take the consumers down for 2s at 1s",
    b"add a burst of 10 events",
    b"order by partition",
    b"what broke?",
]
SHORT_SCENARIO = b'[run]\nduration = "2s"\n[producer]\nrate = 5\n[consumer]\nhandler_time = "200ms"\n'

SECRET_FILES = {
    "token": b"0123456789abcdef0123456789abcdef\n",
    "store": b"postgres://app:p%40ss@127.0.0.1:9/shop?sslmode=disable\r\n",
    "signing": b"whsec_MDEyMzQ1Njc4OWFiY2RlZjAxMjM0NTY3ODlhYmNkZWY=\n\n",
    "header": b"hush",
}
OTEL_VARIABLES = {
    "EXPORTER_OTLP_HEADERS": "api-key=a%20b,team=1",
    "EXPORTER_OTLP_TIMEOUT": "1000",
    "EXPORTER_OTLP_COMPRESSION": "gzip",
    "EXPORTER_OTLP_PROTOCOL": "http/protobuf",
    "SERVICE_NAME": "shop",
    "RESOURCE_ATTRIBUTES": "zone=1,service.name=a%2Cb",
    "TRACES_EXPORTER": "otlp",
    "TRACES_SAMPLER": "parentbased_traceidratio",
    "TRACES_SAMPLER_ARG": "1.0",
    "BSP_SCHEDULE_DELAY": "10",
    "BSP_EXPORT_TIMEOUT": "1000",
    "BSP_MAX_QUEUE_SIZE": "2048",
    "BSP_MAX_EXPORT_BATCH_SIZE": "512",
    "SPAN_ATTRIBUTE_COUNT_LIMIT": "128",
    "SPAN_LINK_COUNT_LIMIT": "128",
}


def command(server: Server, given: bytes, *arguments: str) -> str:
    try:
        done = server.cli(*arguments, text=False, stdin=subprocess.DEVNULL)
    except subprocess.TimeoutExpired:
        raise Misbehaved(f"no end to {arguments[0]} of {given!r}") from None
    if done.returncode not in (0, 2) or b"panicked" in done.stderr or (done.returncode and not done.stderr):
        raise Misbehaved(f"status {done.returncode} and {done.stderr[-500:]!r} from {arguments[0]} of {given!r}")
    return "refused" if done.returncode else "taken"


def file_trial(sample: str, arguments: list[str], server: Server, _stack: ExitStack) -> Trial:
    def trial(dice: random.Random) -> str:
        (server.folder / sample).write_bytes(text := mutate(dice, (SAMPLES / sample).read_bytes()))
        return command(server, text, *arguments, sample)

    sound = server.cli(*arguments, SAMPLES / sample)
    assert sound.returncode == 0, f"{sample} is wrong before any mutation: {sound.stderr}"
    return trial


def lab_trial(server: Server, _stack: ExitStack) -> Trial:
    def trial(dice: random.Random) -> str:
        said = mutate(dice, dice.choice(COMMANDS)).replace(b"\0", b"")
        return command(server, said, "lab", "short.toml", "--json", f"--say={said.decode(errors='surrogateescape')}")

    (server.folder / "short.toml").write_bytes(SHORT_SCENARIO)
    return trial


def diff_trial(server: Server, stack: ExitStack) -> Trial:
    """The command sends the file to a server, which only compares it."""
    server.start(toml_table("subscriptions.acme", topics=["events"]))
    server.ok("POST", "/v1/topics/events/events", b"waiting")
    return file_trial("customers.toml", ["diff"], server, stack)


def secrets_trial(server: Server, _stack: ExitStack) -> Trial:
    def trial(dice: random.Random) -> str:
        name = dice.choice([*files, "forebay.toml"])
        (server.folder / name).write_bytes(text := mutate(dice, files[name]))
        try:
            return command(server, text, "check")
        finally:
            (server.folder / name).write_bytes(files[name])

    files = SECRET_FILES | {"forebay.toml": (SAMPLES / "secrets.toml").read_bytes()}
    for name, text in files.items():
        (server.folder / name).write_bytes(text)
    return trial


def otel_trial(server: Server, stack: ExitStack) -> Trial:
    """A variable that is wrong may cost the spans. The server must still start, take a publish and stop."""

    def trial(dice: random.Random) -> str:
        name = dice.choice(list(good))
        variables = good | {name: mutate_text(dice, good[name]).replace("\0", "")}
        if name == "EXPORTER_OTLP_ENDPOINT":
            # With no spans, nothing is sent to it.
            variables["TRACES_SAMPLER"] = "always_off"
        server.env = {f"OTEL_{name}": value for name, value in variables.items()}
        (server.folder / "server.log").unlink(missing_ok=True)
        try:
            server.start().ok("POST", "/v1/topics/t/events", b"")
            assert server.stop() == 0 and "panicked" not in server.log(), server.log()
        except (AssertionError, OSError, subprocess.TimeoutExpired) as error:
            server.close()
            raise Misbehaved(f"OTEL_{name}={variables[name][:200]!r}: {str(error)[-600:]}") from None
        return "refused" if "no spans are exported" in server.log() else "taken"

    collector = stack.enter_context(closing(wire.serve(lambda *_: 200)))
    good = OTEL_VARIABLES | {"EXPORTER_OTLP_ENDPOINT": wire.url(collector).replace("//", "//user:pass@")}
    return trial
