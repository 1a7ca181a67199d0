import shutil

import pytest

import caba
from tests.store import world
from tests.store.conftest import home  # noqa: F401
from tests.store.world import head

HOSTILE = [
    '<script>document.title="run"</script><img src=x onerror=alert(1)>',
    "\x1b[2J\x1b]0;title\x07[bold red]",
    '=HYPERLINK("x","y")|`a`**b**[c](d)@team\n# e',
]


@pytest.fixture
def store():
    """Entry 3 stages part of an update, and entry 4 ships it."""
    store = caba.Store.init(head())
    store.add_anchors(world.anchors(), group="first")
    store.add_task("old", margin=0.15)
    assert 0 < store.propose(head(skill=1, drift=0.4), utility=world.examples(600, seed=5)).step < 1
    return store


@pytest.fixture
def hostile():
    """A language model's store in which every name, reason and anchor is markup, an escape or a formula."""
    language = pytest.importorskip("tests.retention.language")
    language.save_model(language.make_model(), "base")
    store = caba.Store.init("base")
    anchors = [{"id": text, "tag": text, "prompt": text, "completion": "ok"} for text in HOSTILE]
    store.add_anchors([*anchors, {"tag": "=1+1", "text": "plain"}], group="g")
    for text in HOSTILE:
        store.add_task(text, evidence="benchmark")
    lora = language.make_adapter("base", "=<img src=y>\x1b[31m")
    store.propose(lora, intends="=1+1", reason="".join(HOSTILE), trace=True)
    assert store.admit({name: {text: [1, 1] for text in HOSTILE} for name in ("staged", "v0")})
    store.rollback(reason="".join(HOSTILE))
    return store


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api", reason="no browser test: playwright is not installed")
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("no browser test: chromium is not installed, and `make test` could not install it")
    with api.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium)
