"""The code of docs/run-files.md and docs/experiments.md runs as written."""

import manual


def test_the_manuals_code_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert manual.run("run-files")["saved"]["round"] == 3
    names = manual.run("experiments")
    assert names["history"].final["test/accuracy"] > 0.9
    assert len(names["results"].runs) == 8
