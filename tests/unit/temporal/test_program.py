"""Finding Temporal's command-line program."""

import pytest

import perdure
from perdure.temporal import program


def test_with_no_way_to_get_temporal_the_error_says_how_to_install_it(tmp_path, monkeypatch):
    def offline(scratch):
        raise RuntimeError("no network")

    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(program, "_from_temporal", offline)
    with pytest.raises(perdure.Unavailable, match=r"no network\. Install it"):
        program.find_temporal(None)
    with pytest.raises(perdure.Refused, match="PERDURE_TEMPORAL_CLI"):
        program.find_temporal(tmp_path / "nosuch")
