import shlex

import pytest

from robust_vit_jax.cli.flags import parse_flags
from robust_vit_jax.config.derived import eval_step_size
from robust_vit_jax.config.resolve import resolve

FOLDER = {"data__name": "folder", "data__dir": "images"}


def classes(cats):
    sizes = {"cat": cats, "dog": 100 - cats}
    results = {"accuracy": {}, "worst_case": 0}
    return {"per_class": [{"class": name, "examples": n, **results} for name, n in sizes.items()]}


@pytest.mark.parametrize(
    ("both", "second", "difference"),
    [
        ({}, {"threat__eps": "4/255"}, "8/255 in the first and linf at ε = 4/255"),
        ({}, {"threat__eps": 0.03137}, "0.03137 in the second"),
        # As after --mode=eval, which leaves config.json as it was.
        ({}, {"report": {"threat": {"norm": "l2", "eps": 8 / 255}}}, "l2 at"),
        ({}, {"report": {"examples": 50}}, "100 in the first and 50"),
        ({}, {"data": {"subset": "ids.txt"}}, "ids.txt"),
        ({}, {"attack__step_size": "1/255"}, "step size of PGD-20"),
        ({}, {"data__name": "cifar10"}, "digits in the first and cifar10"),
        ({}, {"data__split_seed": 1}, "data.split_seed"),
        ({}, {"data": {"test_examples": 200}}, "whole test set"),
        (FOLDER, {"data": {"dir": "foggy"}}, "images in the first and foggy"),
        (FOLDER | {"report": classes(50)}, {"report": classes(49)}, "class 'cat'"),
        ({"threat__norm": "l2", "threat__eps": 0.5}, {"data__image_size": 64}, "data.image_size"),
    ],
)
def test_a_mix_is_refused(make_run, refusal, both, second, difference):
    one, two = make_run(**both), make_run(method="mart", **both | second)
    message = refusal(one, two)
    assert f"{one} and {two}" in message
    assert difference in message


@pytest.mark.parametrize(
    ("both", "second"),
    [
        ({}, {"threat__eps": 0.03137255}),
        (
            {"attack__step_size": "2/255"},
            {"threat__eps": 0.1, "report": {"threat": {"norm": "linf", "eps": 8 / 255}}},
        ),
        ({}, {"threat__eps": 0.1, "accuracy": {"natural": 90}}),
        ({"accuracy": {"natural": 90, "autoattack": 40}}, {"attack__step_size": 0.001}),
        ({"data__name": "cifar10"}, {"data__dir": "/elsewhere"}),
        (FOLDER, {"data__dir": "./images/"}),
    ],
)
def test_what_bears_on_no_column_may_differ(make_run, compare, both, second):
    assert len(compare(make_run(**both), make_run(method="mart", **both | second)).rows) == 2


def test_a_run_that_agrees_with_two_does_not_hide_their_difference(make_run, refusal):
    first = make_run({"natural": 90, "square": 50, "fab": 50})
    assert "step size" in refusal(first, make_run(seed=1), make_run(attack__step_size=0.001))


def test_the_cure_is_a_command_that_settles_every_difference_at_once(make_run, refusal):
    example = make_run(report={"examples": 40}, data={"subset": "my ids.txt"})
    keys = {"threat__norm": "l2", "threat__eps": 0.5, "attack__step_size": 0.1}
    other = make_run(folder="it's here", **keys)
    flags = parse_flags(shlex.split(refusal(example, other).partition("robust-vit ")[2]))
    config = resolve({key.replace("__", "."): v for key, v in keys.items()}, flags.overrides)
    assert (flags.workdir, flags.mode) == (str(other), "eval")
    assert config.threat.to_dict() == {"norm": "linf", "eps": 8 / 255}
    assert (eval_step_size(config, 8 / 255), config.eval.attacks) == (2 / 255, "pgd20")
    assert (config.eval.limit, config.eval.subset) == (40, "my ids.txt")


@pytest.mark.parametrize("attack", ["apgd", "nfgsm"])
def test_the_cure_sets_the_step_of_a_run_that_did_not_train_with_pgd(make_run, refusal, attack):
    example = make_run(attack__step_size="3/255")
    keys = {"attack__name": attack, "attack__steps": 1, "attack__step_size": "3/255"}
    other = make_run(**keys, report={"step_size": 2 / 255})
    assert "--config.eval.step_size=3/255" in refusal(example, other)


def test_warnings_and_other_preprocessing_reach_the_reader(make_run, compare):
    masked = make_run(data__image_size=64, report={"warnings": ["The gradient is masked."]})
    text = (compare(make_run(), masked).out / "table.md").read_text("utf-8")
    assert "The gradient is masked." in text
    assert "64×64" in text


def test_a_warning_is_given_once_with_the_runs_that_have_it(make_run, compare):
    warnings = (["Short.", "Masked."], ["Short."], ["Masked.", "Short."])
    runs = [make_run(seed=seed, report={"warnings": w}) for seed, w in enumerate(warnings)]
    text = (compare(*runs).out / "table.md").read_text("utf-8").replace("\\", "")
    assert text.count("Short.") == text.count("Every evaluated run: Short.") == 1
    assert text.count("Masked.") == text.count(f"{runs[0]}, {runs[2]}: Masked.") == 1
