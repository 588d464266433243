import numpy as np
import pytest

from robust_vit_jax.attacks.pool import Pool


@pytest.fixture
def attacked(monkeypatch):
    """Each stage and image that gets its verdict. Interrupts once `attacked.limit` have."""
    attack = Pool.attack

    class Log(list):
        limit = np.inf

    def logged(self, stage, *arguments):
        for verdicts in attack(self, stage, *arguments):
            if len(log) >= log.limit:
                log.limit = np.inf
                raise KeyboardInterrupt
            log.extend((stage.name, verdict.place) for verdict in verdicts)
            yield verdicts

    log = Log()
    monkeypatch.setattr(Pool, "attack", logged)
    return log
