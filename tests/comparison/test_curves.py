import json

import numpy as np

from robust_vit_jax.comparison.curves import make_figure
from robust_vit_jax.comparison.rows import make_rows
from robust_vit_jax.comparison.runs import read_run


def panel(figure, title):
    [axes] = [axes for axes in figure.axes if axes.get_title().startswith(title)]
    return axes


def test_each_seed_is_drawn_as_far_as_it_can_be_read_under_its_name_as_written(make_run):
    whole, broken, other = make_run(), make_run(seed=1), make_run(threat__eps=0.1)
    (broken / "metrics.jsonl").write_bytes(
        b'{"step": 1, "grad_norm": 3}\n{"step": 2, "grad_norm": null}\n\xff\0\n[]\n\n'
        b'{"step": 3, "grad_norm": Infinity}\n{"step": 4, "grad_norm": 900}\n'
        b'{"step": 4, "holdout_natural": 70, "holdout_pgd10": 30}\n{"step": 5, "grad_n'
    )
    names = ["_first", "", r"$\no{math$"]
    runs = list(map(read_run, map(str, (whole, broken, other)), names))
    figure = make_figure(make_rows(runs))
    figure.legends[0].get_window_extent()  # Bad mathtext would raise here.

    first, second, third = panel(figure, "Gradient norm").lines
    np.testing.assert_array_equal(first.get_data(), [[5, 10, 15, 20], [2, 2, 2, 2]])
    np.testing.assert_array_equal(second.get_data(), [[1, 2, 3, 4], [3, np.nan, np.nan, 900]])
    assert second.get_markevery().tolist() == [True, False, False, True]
    assert first.get_color() == second.get_color() != third.get_color()
    for title, value in (("Natural", 70), ("Robust", 30)):
        assert panel(figure, title).lines[0].get_xydata().tolist() == [[4, value]]
    assert [text.get_text() for text in figure.legends[0].get_texts()] == [
        "_first (linf at ε = 8/255)",
        r"$\no{math$ (linf at ε = 0.1)",
    ]
    assert runs[1].notes == [f"The curves of {broken} leave out unreadable lines: 2."]


def test_a_long_run_is_averaged_but_for_the_spikes_of_its_gradient(make_run):
    run, steps = make_run(), range(1, 1001)
    lines = ({"step": s, "accuracy": 100 * (s % 2), "grad_norm": 1 + 99 * (s == 77)} for s in steps)
    (run / "metrics.jsonl").write_text("\n".join(map(json.dumps, lines)))
    figure = make_figure(make_rows([read_run(str(run))]))
    assert set(panel(figure, "Training accuracy").lines[0].get_ydata()) == {50}
    assert panel(figure, "Gradient norm").lines[0].get_ydata().max() == 100
    assert len(figure.axes) == 4
