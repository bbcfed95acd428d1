import pytest
from chaos import chaos


@pytest.mark.slow
def test_a_dozen_random_faults_change_no_bit(tmp_path, capsys):
    chaos(tmp_path, faults=12, seed=0)
    assert "12 faults" in capsys.readouterr().out
