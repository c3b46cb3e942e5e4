import re

import pytest

pytest.importorskip("torch")
pytestmark = pytest.mark.frameworks


def test_energy_is_conserved(script, capsys):
    script("molecular_dynamics").main()
    kinetic, total = map(float, re.findall(r"moved by (\S+)", capsys.readouterr().out))
    assert kinetic > 1 and total < 1e-3 * kinetic
