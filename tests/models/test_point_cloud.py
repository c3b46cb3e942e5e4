import re

import pytest

pytest.importorskip("torch")
pytestmark = pytest.mark.frameworks


def test_the_file_classifies_raw_points(script, capsys):
    script("point_cloud").main()
    assert int(re.search(r"names (\d+) of 100", capsys.readouterr().out)[1]) >= 95
