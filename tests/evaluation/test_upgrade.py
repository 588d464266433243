"""Reports and journals as earlier releases wrote them."""

import contextlib
import hashlib
import json
import sqlite3
import tarfile
from pathlib import Path

import numpy as np
import pytest

import robust_vit_jax as rv
from robust_vit_jax.evaluation.journal import JOURNAL, check_none_unfinished
from robust_vit_jax.evaluation.journal_upgrade import upgrade
from robust_vit_jax.evaluation.markdown import to_markdown
from robust_vit_jax.evaluation.report import parse_report
from robust_vit_jax.evaluation.sections import sections
from tests.toys import distances, linear_problem

MODEL, IMAGES, LABELS = linear_problem()


def stored_report(fixture):
    with tarfile.open(Path(__file__).parents[1] / f"fixtures/{fixture}.tar.gz") as archive:
        return json.load(archive.extractfile("run/report.json"))


def parsed(report):
    return parse_report(json.dumps(report).encode())


def test_a_report_of_bare_accuracies_gets_the_intervals_that_a_later_release_gave_them():
    first, later = parsed(stored_report("format_1")), stored_report("format_2")
    assert first["accuracy"] == later["accuracy"]
    for name, bounds in later["intervals"].items():
        assert first["intervals"][name] == pytest.approx(bounds)
    assert "no sign of a masked" not in to_markdown(sections(first))  # Nothing looked for one.


def test_a_released_report_keeps_its_figures_and_what_it_implied():
    stored = stored_report("release_0_1_0")
    stored["curve"] = [{"eps": 0.1, "accuracy": 12.5, "interval": [5, 20]}]
    report = parsed(stored)
    for field in ("accuracy", "intervals", "worst_case", "stages", "per_class", "warnings"):
        assert report[field] == stored[field]
    assert report["curve"][0]["attacks"] == {"autoattack_fast": 12.5}
    assert "12.50" in to_markdown(sections(report))
    assert not report["training"]["unfinished"]
    stored["warnings"] = ["Training is unfinished: 4 of 5 epochs are complete."]
    assert parsed(stored)["training"]["unfinished"]
    assert parsed(report) == report


@contextlib.contextmanager
def as_of_release(folder, version, **identity):
    """Rewrites a journal as an unfinished one of that format, and yields it for further changes."""
    with contextlib.closing(sqlite3.connect(folder / JOURNAL)) as database, database:
        database.execute(f"PRAGMA user_version = {version}")
        for (key,) in database.execute("SELECT DISTINCT stage FROM verdicts").fetchall():
            old = {name: x for name, x in json.loads(key).items() if name != "only_if_misled"}
            database.execute(
                "UPDATE verdicts SET stage = ? WHERE stage = ?", (json.dumps(old), key)
            )
        database.execute("INSERT INTO unfinished SELECT DISTINCT stage FROM verdicts")
        database.execute(
            "UPDATE subject SET identity = json_patch(identity, ?)", [json.dumps(identity)]
        )
        yield database


def test_a_journal_with_old_keys_and_an_old_digest_resumes_on_its_own_images(tmp_path, attacked):
    def evaluate(labels):
        return rv.evaluate(MODEL, IMAGES, labels, eps=0.01, attacks="pgd20", workdir=tmp_path)

    expected = evaluate(LABELS)
    parts = (np.asarray(IMAGES, np.float32), np.asarray(LABELS, np.int32))
    digest = "".join(hashlib.sha256(part.tobytes()).hexdigest() for part in parts)
    with as_of_release(tmp_path, 2, images=digest) as database:
        database.execute("DELETE FROM verdicts WHERE place = 1")
        database.commit()
        before = list(database.iterdump())
        with pytest.raises(ZeroDivisionError):  # Reading the images fails in the last step.
            upgrade(database, "", (1 / 0 for _ in "x"))
        assert list(database.iterdump()) == before
    attacked.clear()
    with pytest.raises(rv.UserError, match="differs in its test images"):
        evaluate(np.roll(LABELS, 1))
    assert (evaluate(LABELS), attacked) == (expected, [("pgd20", 1)])
    check_none_unfinished(tmp_path)


def test_the_first_releases_targeted_apgd_on_three_classes_is_not_trusted(tmp_path):
    model, images, labels = linear_problem(classes=3, count=60)
    settings = {"eps": 0.02, "attacks": "apgd_t", "workdir": tmp_path}
    rv.evaluate(model, images, labels, **settings)
    with as_of_release(tmp_path, 1, release="0.1.0") as database:
        database.execute("UPDATE verdicts SET broken = 0")
    exact = 100 * np.mean(distances(model, images, labels, "linf") > 0.02)
    report = rv.evaluate(model, images, labels, **settings)
    assert report["accuracy"]["apgd_t"] == pytest.approx(exact)
