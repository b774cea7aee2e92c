"""Loopback ports that stay free until the test uses them."""

import collections
import random
import socket

_BELOW_EPHEMERAL = range(10000, 32000)  # the kernel never gives these to outgoing connections
_reservations = collections.deque()


def free_port(also=()):
    """Returns an unused TCP port. `also` lists offsets that must be free too, such as 10000 for a Cluster bus."""
    while True:
        port = random.SystemRandom().choice(_BELOW_EPHEMERAL)
        if all(_reserve(port + offset) for offset in (0, *also)):
            return port


def _reserve(port):
    # Holding the UDP port of the same number keeps other test processes off it.
    reservation = socket.socket(type=socket.SOCK_DGRAM)
    try:
        reservation.bind(("127.0.0.1", port))
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
    except OSError:
        reservation.close()
        return False
    _reservations.append(reservation)
    if len(_reservations) > 300:
        _reservations.popleft().close()
    return True
