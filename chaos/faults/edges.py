"""Faults of the backend and the clients."""

from random import Random

from chaos.faults.stage import Stage


def backend_resets(stage: Stage, rng: Random) -> str:
    return _misbehave(stage, rng, "reset_before_acting", "reset_after_acting", "cut_answer", "bad_gateway")


def backend_slow(stage: Stage, rng: Random) -> str:
    return _misbehave(stage, rng, "late_answer")


def backend_down(stage: Stage, rng: Random) -> str:
    stage.call(stage.backend.stop())
    stage.sleep(rng.uniform(0.05, 0.6))
    stage.call(stage.backend.start())
    return "backend"


def clients_hang_up(stage: Stage, rng: Random) -> str:
    stage.traffic.hang_up_rate = 0.5
    stage.sleep(rng.uniform(0.3, 1.5))
    return "clients"


def _misbehave(stage: Stage, rng: Random, *mishaps: str) -> str:
    stage.backend.mishaps, stage.backend.mishap_rate = mishaps, 0.2
    stage.sleep(rng.uniform(0.3, 1.5))
    return "backend"


def mend(stage: Stage) -> None:
    stage.backend.behave()
    stage.traffic.behave()


FAULTS = (backend_resets, backend_slow, backend_down, clients_hang_up)
