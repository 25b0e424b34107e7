"""Before a launch on several nodes: do they share the run folder, and agree on the run?

Each node writes a card (a JSON summary of its run) to the folder, and sends node 0 the card's
random token over the launcher's port. Only that and node 0's verdict cross the network.
"""

import json
import math
import socket
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from toolkit.launch.hangs import STARTUP_SECONDS
from toolkit.runs.changes import as_typed
from toolkit.runs.checkpoints import Checkpoint
from toolkit.runs.control import Control
from toolkit.runs.run import Run, library_versions
from toolkit.settings.common import Settings, with_unset
from toolkit.settings.spellings import flag
from toolkit.support import files, units
from toolkit.support.findings import Finding, UserError
from toolkit.support.redaction import with_references, with_secrets

_CARD = "card.json"
_CARD_SECONDS = 5  # For a network file system to show a new file.
_LINE_BYTES = 2**20
_NODES_OWN = (
    *("node_rank", "master_addr", "output_dir", "resume_from_checkpoint", "resume_with_changes"),
    "report_to",
)


def meet(
    run: Run[Settings], port: int, say: Callable[[str], None], agreed: Callable[[], None]
) -> Run[Settings]:
    """Returns once all agree and node 0 has called `agreed`. Else every node raises `UserError`."""
    patience = run.options.hang_timeout or math.inf
    deadline = time.monotonic() + max(patience, STARTUP_SECONDS)
    if run.settings.node_rank == 0:
        say(f"Waiting for {units.counted(run.settings.nnodes - 1, 'other node')} on port {port}")
        _host(run, port, deadline, agreed)
        return run
    say(f"Waiting for node 0 at {run.settings.master_addr}:{port}")
    resume = _visit(run, port, deadline)
    return replace(run, resume=resume and Checkpoint(resume["step"], Path(resume["path"])))


def _host(run: Run[Settings], port: int, deadline: float, agreed: Callable[[], None]) -> None:
    guests: dict[int, socket.socket] = {}
    problems: list[Finding] = []
    with ExitStack() as connections:
        # Close the listener before replying, so that the nodes' launchers cannot connect to it.
        with _listen(run.settings.master_addr, port) as listener:
            while missing := sorted(set(range(1, run.settings.nnodes)) - set(guests)):
                if time.monotonic() > deadline:
                    message = f"Node {', '.join(map(str, missing))} did not arrive."
                    problems.append(Finding("error", "nodes", message, _advice(run, port)))
                    break
                with suppress(OSError, ValueError, TypeError, KeyError):  # Timeout or stray client.
                    guest = connections.enter_context(listener.accept()[0])
                    guest.settimeout(5)
                    hello = _receive(guest)
                    node, token = int(hello["node"]), hello["token"]
                    guests[node] = guest
                    problems += _compare(run, node, token)
                    if problems:  # Wait briefly for the other nodes, so they get the error too.
                        deadline = min(deadline, time.monotonic() + 30)
        if not problems:
            agreed()
        resume = run.resume and {"step": run.resume.step, "path": str(run.resume.path)}
        for guest in guests.values():
            with suppress(OSError):
                _send(guest, {"problems": list(map(asdict, problems)), "resume": resume})
                guest.recv(1)  # Let the peer close first, or TIME_WAIT holds our port for a minute.
    if problems:
        raise UserError.of(problems)


def _visit(run: Run[Settings], port: int, deadline: float) -> Any:
    node, token = run.settings.node_rank, uuid.uuid4().hex
    card = {"token": token, **with_references(_card(run))}
    files.write_json(Control(run.folder, node).path / _CARD, card)
    while True:
        try:
            with socket.create_connection((run.settings.master_addr, port), timeout=5) as host:
                _send(host, {"node": node, "token": token})
                host.settimeout(min(max(1, deadline - time.monotonic()), 10**6))
                verdict = _receive(host)
            if problems := [Finding(**problem) for problem in verdict["problems"]]:
                raise UserError.of(problems)
            return verdict["resume"]
        except (OSError, ValueError, TypeError, KeyError) as error:
            if time.monotonic() > deadline:
                message = f"Node 0 did not answer at {run.settings.master_addr}:{port} ({error})."
                raise UserError(message, _advice(run, port), code="nodes") from None
        time.sleep(0.5)


def _card(run: Run[Settings]) -> dict[str, Any]:
    """The values that all nodes must agree on, keyed by their names in error messages."""
    values = with_unset(type(run.settings), run.settings.model_dump(mode="json"))
    shown = {flag(name): value for name, value in values.items() if name not in _NODES_OWN}
    return {
        "the recipe": run.recipe,
        "the toolkit's version": library_versions()["training-toolkit"],
        "the run folder's path": str(run.folder),
        "the wish to resume": "yes" if run.resume else "no",
        "the data's fingerprint": run.prepared.get("data_fingerprint"),
        "the inputs' digests": run.prepared.get("input_digests"),
        "what follows --": list(run.extra_args),
        **shown,
    }


def _compare(run: Run[Settings], node: int, token: str) -> Iterator[Finding]:
    theirs = _read_card(Control(run.folder, node).path / _CARD, token)
    if theirs is None:
        message = f"{run.folder} is not shared: node 0 does not see what node {node} wrote there."
        fix = "Give every node the same --output-dir, on storage that all of them mount."
        yield Finding("error", "not-shared", message, fix)
        return
    differences = [
        f"{name} is {as_typed(ours)} on node 0 and {as_typed(theirs.get(name))} on node {node}"
        for name, ours in _card(run).items()
        if ours != theirs.get(name)
    ]
    if differences:
        message = f"The nodes disagree: {'; '.join(differences)}."
        fix = (
            "Run the same command on each, but for --node-rank. "
            "Give as a flag any setting that the plan chose to suit each machine."
        )
        yield Finding("error", "nodes-disagree", message, fix)


def _read_card(path: Path, token: str) -> dict[str, Any] | None:
    deadline = time.monotonic() + _CARD_SECONDS
    while time.monotonic() < deadline:
        with suppress(OSError, ValueError):
            for folder in (path.parent.parent, path.parent):
                list(folder.iterdir())  # Refreshes NFS's cache of missing names.
            if (card := json.loads(path.read_bytes()))["token"] == token:
                return with_secrets(card)
        time.sleep(0.2)
    return None


def _listen(address: str, port: int) -> socket.socket:
    try:
        if address == "localhost" or address.startswith("127."):
            listener = socket.create_server((address, port))
        elif socket.has_dualstack_ipv6():
            listener = socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
        else:
            listener = socket.create_server(("", port))
    except OSError as error:
        message = f"Node 0 cannot listen on port {port}: {error.strerror}."
        raise UserError(message, "Choose another --master-port.", code="port") from None
    listener.settimeout(0.5)
    return listener


def _advice(run: Run[Settings], port: int) -> str:
    return (
        f"Start each of the {run.settings.nnodes} nodes, with its own --node-rank. "
        f"All must reach port {port} of --master-addr {run.settings.master_addr}."
    )


def _send(connection: socket.socket, message: object) -> None:
    connection.sendall(json.dumps(message).encode() + b"\n")


def _receive(connection: socket.socket) -> Any:
    with connection.makefile("rb") as stream:
        return json.loads(stream.readline(_LINE_BYTES))
