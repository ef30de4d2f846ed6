from importlib import import_module

import vggnet
from docs import make_api


def test_the_page_is_up_to_date():
    assert make_api.PAGE.read_text("utf-8") == make_api.page(), "run python docs/make_api.py"


def test_the_page_lists_every_public_name_once():
    assert sorted(" ".join(make_api.TOPICS.values()).split()) == dir(vggnet)


def test_the_page_lists_every_plot():
    assert sorted(make_api.SUBMODULES["plots"].split()) == import_module("vggnet.plots").__all__
