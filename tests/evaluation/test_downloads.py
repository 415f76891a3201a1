import random

import pytest

from himamba_cli.errors import HimambaError
from himamba_cli.evaluation.downloads import cached_path, download

BODY = b"PK" + random.Random(0).randbytes(9998)


@pytest.fixture
def url(site):
    site.files["/set.zip"] = BODY
    return f"{site.url}/set.zip"


def break_off(site, url):
    site.breaks_at = 4000
    with pytest.raises(HimambaError, match="broke at 40%"):
        download(url)
    assert not cached_path(url).exists()
    site.breaks_at = None


def test_the_size_comes_first_and_a_second_call_asks_nothing(site, url):
    heard = []
    assert download(url, lambda total: heard.append(total) or heard.append).read_bytes() == BODY
    assert heard[0] == sum(heard[1:]) == 10000
    assert download(url).read_bytes() == BODY
    assert site.starts == [0]


@pytest.mark.parametrize(("ranges", "start"), [(True, 3999), (False, 0)])
def test_a_broken_download_goes_on_if_the_server_can(site, url, ranges, start):
    break_off(site, url)
    site.ranges = ranges
    assert download(url).read_bytes() == BODY
    assert site.starts == [0, start]


def test_a_file_that_changed_meanwhile_is_not_spliced(site, url):
    break_off(site, url)
    site.files["/set.zip"] = b"another file"
    assert download(url).read_bytes() == b"another file"


def test_ctrl_c_after_the_last_byte_loses_nothing(site, url):
    heard = []

    def interrupt(more):
        heard.append(more)
        if sum(heard) == len(BODY):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        download(url, lambda total: interrupt)
    assert download(url).read_bytes() == BODY
    assert site.starts == [0, 9999]


@pytest.mark.parametrize(("name", "cause"), [("missing.zip", "404"), ("login.zip", "web page")])
def test_a_failure_names_the_address_and_caches_nothing(site, name, cause):
    site.files["/login.zip"] = b"<html>Sign in to the hotel's network"
    with pytest.raises(HimambaError, match=f"{name}: .*{cause}.*; use --data$"):
        download(f"{site.url}/{name}", advice="use --data")
    assert not cached_path(f"{site.url}/{name}").exists()
