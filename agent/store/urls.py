"""A store's URL, which may hold a password or a token. It is parsed here once, and prints without them."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from urllib.parse import SplitResult, quote, unquote, urlsplit

from agent.errors import UsageError

_URL = re.compile(r"([a-z][a-z0-9+.-]+://)(.*)", re.IGNORECASE | re.DOTALL)
_DRIVE = re.compile(r"(\\\\\?\\)?[a-z]:[\\/]", re.IGNORECASE)
# Up to the end of a login and its host, or to the start of a query.
_SECRET_PART = re.compile(r".*?(:.*@[^/]*|\?[^/]*=[^/]*)", re.DOTALL)


@dataclass(frozen=True, repr=False)
class StoreUrl:
    parts: SplitResult
    shown: str

    def __repr__(self) -> str:
        return self.shown


def parse(location: str) -> StoreUrl | None:
    """None if it is a folder's path."""
    if re.match(r"(https?|s3|az|azure|gs):(?!//)", location, re.IGNORECASE):
        raise UsageError("A store's URL has two slashes after the colon, as in s3://bucket/path.")
    if not _URL.match(location):
        if _is_mistyped_url(location):
            raise UsageError("The store looks like a URL that lacks its scheme. Write it as scheme://host/path.")
        return None
    try:
        parts = urlsplit(location)
        if parts.scheme != "file" and (not parts.hostname or parts.port == 0):
            raise ValueError
    except ValueError:
        raise UsageError(
            f"{shown(location)} is not a valid URL. Write it as scheme://host/path. In a password, write / ? # [ ] as "
            "%2F %3F %23 %5B %5D."
        ) from None
    return StoreUrl(parts, shown(location))


def shown(location: str) -> str:
    """Without anything that may be a login or a query, even if the URL is not valid."""
    found = _URL.match(location)
    if not found:
        return "***" if _is_mistyped_url(location) else location
    scheme, rest = found.groups()
    if scheme.lower() == "file://":
        return location
    if scheme.lower() not in ("http://", "https://") and not re.search("[:?#]|^[^/]*@", rest):
        # A bucket's name and a path, in which an @ is only a character.
        return location
    # A password may hold any character, so the login is all that comes before the last @.
    login, _, rest = rest.rpartition("@")
    if re.search("[?#]", login):
        # Or that @ is in the query, and what follows it is the secret.
        return f"{scheme}***"
    if "/" in login:
        scheme += "***@"
    return scheme + re.sub("[?#].*", "?***", rest, flags=re.DOTALL)


def _is_mistyped_url(path: str) -> bool:
    """Some network shares are mounted under names that look like a login, but those exist."""
    if _DRIVE.match(path):
        return False
    found = _SECRET_PART.match(path)
    return "://" in path or bool(found and not os.path.lexists(found[0]))


def without_secrets_of(words: Iterable[str], message: str) -> str:
    """A message that may quote any of a command's words, or the value in a word such as --store=URL."""
    for word in words:
        value = word.partition("=")[2] if word.startswith("-") else word
        if shown(value) != value:
            for form in (value, repr(value)[1:-1]):
                message = message.replace(form, shown(value))
    return message


def redact(text: str, secrets: Iterable[str] = ()) -> str:
    """A library's message, without the login or query of any URL, and without `secrets` however they are quoted."""
    for secret in secrets:
        for form in {secret, quote(secret, safe=""), unquote(secret)}:
            # A shorter one would blot out ordinary words.
            if len(form) >= 6:
                text = text.replace(form, "***")
    without_login = re.sub(r"://\S*@", "://", text)
    return re.sub(r"(?<=[\w/])\?\S+", "?***", without_login)
