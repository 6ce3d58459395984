"""The addresses and API keys of attached servers."""

import os
import re
from urllib.parse import urlsplit

from relay_protocol.errors import SettingsError
from relay_protocol.settings import MAX_WORKERS

API_KEY_VARIABLE = "KVRELAY_ATTACH_API_KEY"


def checked_urls(text: str) -> list[str]:
    """Check the comma-separated URLs of `--attach`, and return each without `/v1` at its end."""
    urls = [_checked_url(each) for each in text.replace(",", " ").split()]
    if not 1 <= len(urls) <= MAX_WORKERS:
        raise SettingsError(f"--attach takes 1 to {MAX_WORKERS} URLs")
    if repeated := next((url for url in urls if urls.count(url) > 1), None):
        raise SettingsError(f"--attach names {repeated} twice")
    return urls


def api_key_for(worker: str) -> str | None:
    """The server of attached-1 has its own key if a variable that ends in `_1` is set."""
    for variable in f"{API_KEY_VARIABLE}_{worker.rpartition('-')[2]}", API_KEY_VARIABLE:
        if key := os.environ.get(variable, "").strip():
            if not re.fullmatch("[!-~]+", key):
                raise SettingsError(f"{variable} must be printable ASCII, with no spaces")
            return key
    return None


def _checked_url(url: str) -> str:
    if re.search("[@?#]", url):  # The error does not quote it, as it may hold a password.
        raise SettingsError(
            f"an --attach URL cannot have a user or a query: put its key in {API_KEY_VARIABLE}"
        )
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            path = parts.path.rstrip("/").removesuffix("/v1")
            return f"{parts.scheme}://{parts.netloc.lower()}{path}"
    except ValueError:
        pass
    raise SettingsError(f"--attach cannot be {url!r:.80}: use a URL such as http://HOST:PORT")
