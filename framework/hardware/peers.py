"""Letting only the job's own hosts connect to a worker, whose server would run any operation for anyone."""

import contextlib
import ctypes
import ipaddress
import os
import socket
import struct
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from unittest import mock

from ..base.errors import InputError
from ..base.stopping import heartbeat

Network = ipaddress.IPv4Network | ipaddress.IPv6Network
Instruction = tuple[int, int, int, int]

# Linux's names for classic BPF, from linux/filter.h and asm-generic/socket.h.
SO_ATTACH_FILTER, SO_ATTACH_REUSEPORT_CBPF, SKF_NET_OFF = 26, 51, 2**32 - 0x100000
LOAD_WORD, AND, JUMP_IF_EQUAL, RETURN = 0x20, 0x54, 0x15, 0x06
RETURN_0, ACCEPT = (RETURN, 0, 0, 0), (RETURN, 0, 0, 2**32 - 1)


def allowed_networks(addresses: Sequence[str], timeout: float) -> list[Network]:
    """The workers' addresses, those from which this host would call them, and the networks of STILLHOUSE_PEERS."""
    try:
        entries = os.environ.get("STILLHOUSE_PEERS", "").replace(",", " ").split()
        listed = [ipaddress.ip_network(each, strict=False) for each in entries]
    except ValueError as error:
        raise InputError(f"STILLHOUSE_PEERS cannot be used: {error}. List networks, as in 10.1.0.0/16.") from None
    found, deadline = set(), time.monotonic() + timeout
    for host in {address.rpartition(":")[0].strip("[]") for address in addresses}:
        for family, *_, place in _resolved(host, deadline):
            found.add(place[0])
            with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
                probe.connect(place)  # This only looks up the route.
                found.add(probe.getsockname()[0])
    return [ipaddress.ip_network(each.partition("%")[0]) for each in sorted(found)] + listed


@contextlib.contextmanager
def listening_only_to(networks: Sequence[Network], port: int) -> Iterator[None]:
    """A block that starts a server on `port`. Until its sockets are filtered, a deaf one takes all that comes."""
    is_dual = socket.has_dualstack_ipv6()
    with socket.socket(socket.AF_INET6 if is_dual else socket.AF_INET) as deaf:
        if is_dual:
            deaf.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        for option in (socket.SO_REUSEADDR, socket.SO_REUSEPORT):
            deaf.setsockopt(socket.SOL_SOCKET, option, 1)
        _attach(deaf, SO_ATTACH_FILTER, [RETURN_0])
        deaf.bind(("", port))
        deaf.listen()
        _attach(deaf, SO_ATTACH_REUSEPORT_CBPF, [RETURN_0])  # Of the sockets that share the port, always the first.
        with mock.patch.dict(os.environ, TF_GRPC_REUSE_PORT="true"):
            yield
        program, filtered = [*(step for each in networks for step in _accepting(each)), RETURN_0], 0
        for own in _sockets_on(port, besides=deaf.fileno()):
            _attach(own, SO_ATTACH_FILTER, program)
            filtered += 1
    if not filtered:
        raise InputError(f"the worker's socket on port {port} was not found, so it cannot be closed to other hosts.")


def _resolved(host: str, deadline: float) -> list:
    """A host that is still starting may have no name yet."""
    while True:
        try:
            return socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)
        except socket.gaierror as error:
            if time.monotonic() > deadline:
                raise InputError(f"the worker {host} has no address: {error.strerror}. Correct its name.") from None
        heartbeat()
        time.sleep(0.5)


def _accepting(network: Network) -> list[Instruction]:
    """Accepts a packet of this IP version and source, and otherwise goes on behind its last instruction."""
    start, words = (12, "!I") if network.version == 4 else (8, "!4I")
    masks, values = (struct.unpack(words, each.packed) for each in (network.netmask, network.network_address))
    tests = [(0, 0xF << 28, network.version << 28), *zip(range(start, 24, 4), masks, values, strict=False)]
    program = [ACCEPT]
    for offset, mask, value in reversed(tests):
        load = LOAD_WORD, 0, 0, SKF_NET_OFF + offset
        program = [load, (AND, 0, 0, mask), (JUMP_IF_EQUAL, 0, len(program), value), *program]
    return program


def _attach(own: socket.socket, option: int, program: list[Instruction]) -> None:
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))
    try:
        own.setsockopt(socket.SOL_SOCKET, option, struct.pack("HP", len(program), ctypes.addressof(code)))
    except OSError as error:
        raise InputError(f"the worker's port cannot be closed to other hosts: {error.strerror}.") from None


def _sockets_on(port: int, besides: int) -> Iterator[socket.socket]:
    """Copies of this process's descriptors."""
    for entry in list(Path("/proc/self/fd").iterdir()):
        with contextlib.suppress(OSError):
            if int(entry.name) != besides and entry.is_socket():
                with socket.socket(fileno=os.dup(int(entry.name))) as own:
                    if own.family in (socket.AF_INET, socket.AF_INET6) and own.getsockname()[1] == port:
                        yield own
