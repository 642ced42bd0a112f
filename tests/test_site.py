"""The built site: its links, pictures and anchors, its search, and what its pages must hold."""

import json
import re
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from sphinx.search.en import SearchEnglish

from parl_algos.run.recipes.base import offered_settings
from parl_algos.run.recipes.registry import recipes

ROOT = Path(__file__).parent.parent
SITE = ROOT / "docs" / "_build" / "html"
ALGORITHMS = [path.stem for path in sorted(ROOT.glob("docs/algorithms/*.md"))]

pytestmark = [
    pytest.mark.slow,  # They need the site's build, which takes a minute.
    pytest.mark.skipif(not SITE.exists(), reason="make docs builds the site"),
]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.anchors, self.targets = set(), set()
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        named = dict(attributes)
        self.anchors.add(named.get("id"))
        self.targets.update(named[name] for name in ("href", "src") if name in named)


def broken_links(site):
    pages = {path.resolve(): Page(path) for path in site.rglob("*.html")}
    broken = []
    for path, page in pages.items():
        for link in map(urlsplit, page.targets):
            if link.scheme:
                continue
            target = (path.parent / unquote(link.path)).resolve() if link.path else path
            has_anchor = target in pages and unquote(link.fragment) in pages[target].anchors
            if not target.exists() or (link.fragment and not has_anchor):
                broken.append(f"{path.name}: {link.geturl()}")
    return sorted(broken)


def test_every_link_picture_and_anchor_is_there():
    assert broken_links(SITE) == []


def test_that_check_finds_each_kind_of_fault(tmp_path):
    (tmp_path / "a.html").write_text('<p id="x"><a href="#x"><a href="a.html#y"><img src="b.gif">')
    assert broken_links(tmp_path) == ["a.html: a.html#y", "a.html: b.gif"]


@pytest.mark.parametrize("page", [*ROOT.glob("*.md"), ROOT / "examples" / "README.md"], ids=str)
def test_the_links_of_the_pages_outside_the_site_lead_somewhere(page):
    for link in re.findall(r'(?:\]\(|src=")([^)"]+)', page.read_text(encoding="utf-8")):
        path, _, anchor = link.partition("#")
        text = (page.parent / path).read_bytes().decode(errors="replace")
        titles = re.findall(r"^#+ (.*)", text, re.MULTILINE)
        slugs = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
        assert not anchor or anchor in slugs, link


@pytest.mark.parametrize(
    ("query", "page"),
    [
        ("hyperparameter tuning", "experiments"),
        ("custom environment", "own-environment"),
        ("custom network", "networks"),
        ("feature extractor", "networks"),
        ("recurrent policy", "networks"),
        ("multi-agent", "multi-agent"),
        ("vectorised", "batched"),
        ("fine-tune", "training"),
        ("checkpoint", "training"),
        ("tensorboard", "training"),
        ("self-play", "games"),
        ("offline RL", "logs"),
        ("online learning", "live"),
        ("action masking", "actions"),
        ("sparse reward", "hindsight"),
        ("replay buffer", "building-blocks"),
        ("onnx", "export"),
        ("deployment", "export"),
        ("distributed", "cluster"),
        ("gpu", "devices"),
        ("windows", "install"),
    ],
)
def test_the_fields_terms_find_their_pages_by_a_title(query, page):
    """The search puts a page that has the words in a title above those that only mention them."""
    script = (SITE / "searchindex.js").read_text(encoding="utf-8")
    index = json.loads(script.removeprefix("Search.setIndex(").removesuffix(")"))
    stem = SearchEnglish({}).stem
    for word in re.findall(r"\w+", query.lower()):
        found = index["titleterms"].get(stem(word), [])
        assert index["docnames"].index(page) in ([found] if isinstance(found, int) else found)


def test_every_algorithm_has_a_page():
    built_in = [
        name for name, each in recipes().items() if each.__module__.startswith("parl_algos")
    ]
    assert sorted(built_in) == ALGORITHMS


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_an_algorithms_page_has_its_class_its_results_and_its_settings(algo):
    page = (SITE / "algorithms" / f"{algo}.html").read_text(encoding="utf-8")
    general = (SITE / "command-line.html").read_text(encoding="utf-8")
    assert re.search(r'href="../reference/algorithms.html#parl_algos.algorithms.\w+"', page)
    assert "has the method and the curves" in page or "no finished run" in page
    for field in offered_settings(recipes()[algo]):
        assert f'"pre">{field.name}<' in page + general


def entries(page):
    """Yield the name, the arguments, and the described arguments of each class or function."""
    text = (SITE / "reference" / f"{page}.html").read_text(encoding="utf-8")
    for entry in re.split(r'<dl class="py (?:class|function)">', text)[1:]:
        signature, _, rest = entry.partition("</dt>")
        taken = re.findall(r'<em class="sig-param">.*?"n"><span class="pre">(\w+)', signature)
        own_text = rest.partition('<dl class="py ')[0]
        parameters = own_text.partition(">Parameters<")[2].partition("</dd>")[0]
        described = re.findall(r"<strong>\**(\w+)</strong>", parameters)
        yield re.search(r'id="([\w.]+)"', signature)[1], taken, described


@pytest.mark.parametrize("page", ["top", "algorithms", "agents", "core", "run"])
def test_the_reference_describes_all_of_an_entrys_arguments_in_place(page):
    listed = {name: (taken, described) for name, taken, described in entries(page) if described}
    assert len(listed) >= 3
    for name, (taken, described) in listed.items():
        assert set(taken) - {"settings"} <= set(described), name
    text = (SITE / "reference" / f"{page}.html").read_text(encoding="utf-8")
    assert not re.search(r"rguments( and( the)? errors)?\s+are\s+those\s+of", text)


def test_the_reference_shows_types_inherited_members_and_recipes():
    algorithms = (SITE / "reference" / "algorithms.html").read_text(encoding="utf-8")
    assert 'id="parl_algos.algorithms.TD3.sync_target"' in algorithms
    assert '<span class="pre">float</span>' in algorithms
    described = {name: described for name, _, described in entries("run")}
    assert {"policy_freq", "gamma", "steps"} <= set(described["parl_algos.run.TD3Recipe"])
