"""What a reader of `report.html` or `report.md` sees, according to a parser of each."""

import base64
import io
import re
from html.parser import HTMLParser

import numpy as np
import pytest
from markdown_it import MarkdownIt
from PIL import Image

from robust_vit_jax.evaluation.answer import plain_answer
from robust_vit_jax.evaluation.markdown import to_markdown
from robust_vit_jax.evaluation.pictures import Picture
from robust_vit_jax.evaluation.sections import Illustrations, sections
from robust_vit_jax.evaluation.webpage import to_page
from robust_vit_jax.text import printable, verbatim
from tests.evaluation.made_up import searched

LEVEL = 1 / 255
CLEAN = np.random.default_rng(0).integers(1, 255, (4, 4, 3)) * np.float32(LEVEL)
JARGON = re.compile("ε|∞|linf|l2|l1|PGD|AutoAttack|radius|adversarial")


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text, self.rows, self.in_cell = [], "", [], False
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        if tag == "tr":
            self.rows.append([])
        if tag in ("td", "th"):
            self.rows[-1].append("")
            self.in_cell = True

    def handle_endtag(self, tag):
        self.in_cell = self.in_cell and tag not in ("td", "th")

    def handle_data(self, data):
        if self.tags and self.tags[-1][0] != "style":
            self.text += data
        if self.in_cell:
            self.rows[-1][-1] += data


@pytest.fixture(params=["html", "markdown"])
def read(request):
    def read(report, pictures=()):
        parts = sections(report, Illustrations(pictures) if pictures else None)
        if request.param == "html":
            return Page(to_page(parts))
        return Page(MarkdownIt().enable(["table", "strikethrough"]).render(to_markdown(parts)))

    return read


def robust(**changes):
    return searched(np.linspace(3, 20, 200) * LEVEL, np.arange(200) % 4) | changes


def origins(text):
    return {
        "checkpoint": {"kind": "pretrained"},
        "model": {"name": text, "parameters": 0, "pretrained": text, "digest": ""},
        "data": dict.fromkeys(("name", "dir", "subset"), text)
        | {"extra_images": False, "test_examples": 200, "preprocessing": "a resize"},
        "failures": [{"file": text, "class": "a", "prediction": "b", "attack": ""}],
        "warnings": [f"It has {verbatim(text)} in it."],
        "source": text,
    }


@pytest.mark.parametrize("norm", ["linf", "l2", "l1"])
def test_it_starts_with_the_answer_in_plain_words(read, norm):
    report = searched(np.array([0, 0.1, 0.2, 0.3, 0.4, 9]) * LEVEL, [0, 1] * 3, norm=norm)
    answer = read(report).text.partition("Classes, weakest first")[0]
    for text in answer, " ".join(plain_answer(report).split()):
        assert re.search(
            r"not robust.*Of 6 test.* 5 correct.*half of those.* 0\.3 .*4 levels.* 1 correct",
            text,
            re.S,
        )
        assert not JARGON.search(text)
    assert all(words in answer for words in ("upper bounds", "32×32", "8-bit"))
    assert "holds" not in answer


def test_the_answer_explains_a_high_figure_that_only_a_large_class_holds_up():
    text = plain_answer(searched([0.1] * 180 + [LEVEL] * 20, [0] * 180 + [1, 2] * 10))
    assert re.search(r"not robust.*\(90\.0%\).*equally\sthat\sis\s33\.3%.*33\.3%", text, re.S)


@pytest.mark.parametrize(
    ("low", "start"), [(4.2, "now withstands changes 4.6 times"), (0.9, "is not")]
)
def test_a_clear_gain_leads_the_answer_if_the_model_breaks_at_the_tested_size(low, start):
    report = searched([2 * LEVEL] * 200, np.arange(200) % 4)
    changes = {"median_radius": {"value": 4.6, "interval": [low, 9]}}
    text = plain_answer(report | {"before": report | {"changes": changes}})
    assert text.startswith(f"The model {start}")


CAUTIONS = {
    "wrong labels": searched([0] * 150 + [0.1] * 50, np.arange(200) % 4),
    "masked gradient": robust(flags=["square"]),
    "only an upper bound": robust(flags=["no_gradient"]),
    "unfinished": robust(training={"unfinished": True}),
    "seen 3 of": robust(tested_training_images=3),
    "could be luck": searched([LEVEL] * 146 + [0.1] * 54, np.arange(200) % 4),
    "only 20 test images": searched([0.1] * 20, np.arange(20) % 4),
    "Check the units": robust(threat={"norm": "linf", "eps": 1e-5}),
    "weak attacks": robust(accuracy={"natural": 100, "pgd20": 94}),
    "chosen answers": robust(target_success={"radius": 5}),
    "another model": robust(source="other"),
    "single class": searched([0.1] * 200, [0] * 200),
    "1 warning": robust(warnings=["Beware."]),
}


@pytest.mark.parametrize("caution", [*CAUTIONS, None])
def test_a_caution_precedes_the_headline_figures_if_it_applies(read, caution):
    top = read(CAUTIONS.get(caution, robust())).text.partition("correct without an attack")[0]
    assert [words for words in CAUTIONS if words in top] == ([caution] if caution else [])
    assert not JARGON.search(top)


@pytest.mark.parametrize(
    "name",
    [
        "<script>alert(1)</script>\"'><img src=x>&amp;",
        "a|b `$\\frac{$` **c** ![d](e) ~~f~~\n# 猫 قطة\udce9",
        "``",
    ],
)
def test_users_names_stay_text(read, name):
    def page(name):
        report = searched([0.1, 0.2, 0.3, 0], [0, 0, 1, 2], names=[name] * 3) | origins(name)
        report["failures"][0] |= {"class": name, "attack": name}
        report["warnings"].append(f"It has {name} with no quotes.".replace("`", ""))
        for field in "accuracy", "intervals", "passes":
            report[field][name] = report[field]["radius"]
        # Without `radii` there is no chart, which is slow to draw.
        plain = {field: value for field, value in report.items() if field != "radii"}
        return read(report), read(plain, [Picture(CLEAN, CLEAN + LEVEL, name, name, name)])

    for odd, usual in zip(page(name), page("NA.ME"), strict=True):
        assert [tag for tag, _ in odd.tags] == [tag for tag, _ in usual.tags]
        expected = usual.text.replace("NA.ME with", f"{printable(name).replace('`', '')} with")
        assert odd.text == expected.replace("NA.ME", printable(name))


@pytest.mark.parametrize(
    "folder", ["/home/ward 7/x", "~/ward7", "../../ward7", "gs://ward7", "C:\\ward7"]
)
def test_it_does_not_tell_where_the_users_files_are(read, folder):
    report = robust(**origins(f"{folder}/last"))
    report["warnings"].append("At 8/255, /home/ward7/a.py (see /ward7/b.py) is odd.")
    del report["radii"]
    text = read(report, [Picture(CLEAN, CLEAN + LEVEL, "a", "b", f"{folder}/last")]).text
    assert "ward" not in text.replace("Forward", "").replace("Backward", "")
    assert "It has …/last in it" in text
    assert "At 8/255, …/a.py (see …/b.py) is odd." in text
    assert "0 parameters" not in text


def test_the_page_holds_its_images_says_so_and_asks_for_nothing():
    picture = Picture(CLEAN, CLEAN + LEVEL, "cat", "dog", "cat/1.png")
    page = Page(to_page(sections(robust(), Illustrations([picture]))))
    assert "holds 1 of the test images and the names of test files" in page.text[:200]
    assert "cat/1.png, changed by 1 grey level" in page.text
    assert not {"script", "link", "a", "iframe"} & {tag for tag, _ in page.tags}
    sources = [each["src"] for _, each in page.tags if "src" in each]
    assert all(source.startswith("data:image/") for source in sources)
    chart, clean, _, changed = (
        np.asarray(Image.open(io.BytesIO(base64.b64decode(x.partition(",")[2])))) for x in sources
    )
    assert chart.std() > 10
    for shown, given in (clean, CLEAN), (changed, CLEAN + LEVEL):
        np.testing.assert_array_equal(shown[::32, ::32], np.round(255 * given))


def test_classes_come_weakest_first_and_no_column_is_constant(read):
    radii = np.random.default_rng(0).permutation(np.arange(-237, 763).clip(0) * LEVEL / 1000)
    page = read(searched(radii, np.arange(1000)))
    assert "In 238 of the 1,000 classes, no image is correct" in page.text
    assert "accuracy under attack is 0.0%" in page.text
    assert page.rows[0] == ["Class", "Median radius"]
    rows = [row for row in page.rows if len(row) == 2 and row[1].startswith("0.")]
    weakest = np.argsort(radii)[238:338]
    assert rows == [[str(label), f"{255 * radii[label]:.3g}"] for label in weakest]
