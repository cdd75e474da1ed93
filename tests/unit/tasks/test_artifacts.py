"""Artifacts outside Perdure."""

from pathlib import Path

import pytest

import perdure
from perdure import Artifact


def test_outside_perdure_an_artifact_works_and_names_no_other_file(tmp_path, monkeypatch):
    monkeypatch.setenv("PERDURE_ARTIFACT_DIR", str(tmp_path / "files"))
    made = Artifact.put(Path(__file__))
    assert (made.name, made.read()) == (Path(__file__).name, Path(__file__).read_bytes())
    with pytest.raises(perdure.BadValue, match="missing"):
        Artifact(name="x", size=1, sha256=made.sha256, owner=f"../files/{made.owner}").read()
