import copy
import functools
import hashlib
import os
import shutil
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from cytomine_cellularity.demo.standin import GENERATIONS
from cytomine_cellularity.methods.network import Network

from helpers import Project
from helpers.faults import FaultyStandIn


@pytest.fixture(autouse=True)
def no_real_server(monkeypatch):
    for name in ("CYTOMINE_HOST", "CYTOMINE_PUBLIC_KEY", "CYTOMINE_PRIVATE_KEY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture(scope="session", autouse=True)
def each_tile_once():
    """Hundreds of tests analyse the same few pictures, and the networks give the same pixels the same answer."""
    find_nuclei, known = Network.find_nuclei, {}

    @functools.wraps(find_nuclei)
    def remembered(network, rgb, window, slide_size, seams):
        if rgb.size > 3 * 1024**2:  # a real slide's tiles would only fill the memory
            return find_nuclei(network, rgb, window, slide_size, seams)
        key = hash(network), hashlib.sha256(rgb.tobytes()).digest(), window, *slide_size
        if key not in known:
            known[key] = find_nuclei(network, rgb, window, slide_size, seams)
        return copy.deepcopy(known[key])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Network, "find_nuclei", remembered)
        yield


@pytest.fixture(scope="session")
def data():
    if not os.environ.get("CELLULARITY_DATA"):
        pytest.skip("set CELLULARITY_DATA to the folder of labelled sets and slides")
    return Path(os.environ["CELLULARITY_DATA"])


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("no chromium is on the PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def make_project():
    with ExitStack() as stack:
        yield lambda generation, **options: stack.enter_context(
            closing(Project(stack.enter_context(FaultyStandIn(generation)), **options))
        )


@pytest.fixture(params=GENERATIONS)
def project(request, make_project):
    return make_project(request.param)


@pytest.fixture
def spring(make_project):
    return make_project("community")


@pytest.fixture
def legacy(make_project):
    return make_project("legacy")
