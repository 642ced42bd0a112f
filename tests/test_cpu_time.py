"""The picture of score against CPU time."""

import json

from numpy.testing import assert_allclose

from benchmarks import cpu_time, results


def write_run(folder, scores):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps({"warmup_steps": 6000}))
    rows = [f"{6000 * (i + 1)},{i},{score},0\n" for i, score in enumerate(scores)]
    (folder / "evaluations.csv").write_text("step,seconds,mean_return,std_return\n" + "".join(rows))


def test_a_curve_has_the_median_score_at_the_minutes_that_its_updates_take(tmp_path, monkeypatch):
    for seed, scores in enumerate([(0, 10, 90), (0, 50, 20), (0, 20, 30)]):
        write_run(tmp_path / f"sac-halfcheetah-{seed}", scores)
    monkeypatch.setattr(results, "RUNS", tmp_path)
    (curve,) = cpu_time.draw({"sac": 50}).axes[0].lines
    assert curve.get_label() == "sac"
    assert_allclose(curve.get_xydata(), [[2, 20], [4, 30]])
