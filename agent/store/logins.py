"""Settles a cloud store's credentials and address, before obstore sees them.

obstore would look for credentials by itself, as far as the cloud's metadata address. So a location for which the user
has stated no way to authenticate is refused.

A login comes whole from one place: the URL, or else the credentials file, or else the environment. Halves of two logins
never work, and one could send a secret to the other's server. Only S3's region and endpoint, which belong to no login,
come from the environment where the file leaves them out.
"""

import json
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from agent.errors import UsageError
from agent.settings.access import Access
from agent.store.urls import StoreUrl

# For each of obstore's settings, the variables that may hold it.
_S3_LOGIN = {
    "access_key_id": ("AWS_ACCESS_KEY_ID",),
    "secret_access_key": ("AWS_SECRET_ACCESS_KEY",),
    "session_token": ("AWS_SESSION_TOKEN",),
}
_S3_PLACE = {
    "region": ("AWS_REGION", "AWS_DEFAULT_REGION", "REGION"),
    "endpoint": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
}
_AZURE = {
    "account_name": ("ACCOUNTNAME", "AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_ACCOUNT"),
    "account_key": ("ACCOUNTKEY", "AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_KEY"),
    "sas_key": ("SHAREDACCESSSIGNATURE", "AZURE_STORAGE_SAS_TOKEN", "AZURE_STORAGE_SAS_KEY"),
    "endpoint": ("BLOBENDPOINT", "AZURE_STORAGE_ENDPOINT"),
}
_GCS = {
    "service_account_key": ("GOOGLE_SERVICE_ACCOUNT_KEY",),
    "service_account": ("GOOGLE_SERVICE_ACCOUNT", "GOOGLE_APPLICATION_CREDENTIALS"),
}
_PUBLIC = (
    "region", "endpoint", "account_name", "bucket", "container_name", "service_account", "application_credentials",
)  # fmt: skip
# The variables from which obstore would take a login or an address of its own.
_READ_BY_OBSTORE = (
    "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_TOKEN", "AWS_ENDPOINT", "AZURE_STORAGE_",
    "GOOGLE_SERVICE_ACCOUNT", "GOOGLE_APPLICATION_CREDENTIALS", "SERVICE_ACCOUNT",
)  # fmt: skip
_environment = threading.Lock()


@dataclass(frozen=True)
class CloudLogin:
    # The name of a class in obstore.store.
    kind: str
    prefix: str | None
    config: dict[str, Any] = field(repr=False)
    # Where requests go, for choosing a proxy.
    endpoint: str
    # Whether any of it came from the URL or the credentials file.
    outranks_environment: bool

    def sas_url(self) -> str | None:
        sas = self.config.get("sas_key")
        if not sas:
            return None
        folder = quote(f"{self.config['container_name']}/{self.prefix or ''}")
        return f"{self.endpoint.rstrip('/')}/{folder}?{sas.lstrip('?')}"

    def secrets(self) -> list[str]:
        return [value for key, value in self.config.items() if key not in _PUBLIC and isinstance(value, str)]

    def token_hosts(self) -> list[str]:
        """Where a login may be exchanged for a token."""
        region = self.config.get("region", "us-east-1")
        return ["oauth2.googleapis.com", "login.microsoftonline.com", f"sts.{region}.amazonaws.com"]

    def without_tls(self) -> "CloudLogin":
        """For requests that a relay will encrypt."""
        endpoint = urlsplit(self.endpoint)._replace(scheme="http").geturl()
        setting = "base_url" if self.kind == "GCSStore" else "endpoint"
        return replace(self, config=self.config | {setting: endpoint}, endpoint=endpoint)

    @contextmanager
    def alone(self, unproxied: str) -> Iterator[None]:
        """Make obstore's store within this. It adds the environment to its settings, and cannot be told not to.

        Given no proxy, it also takes the environment's. That is kept from the hosts in `unproxied`.
        """
        with _environment:
            rivals = [name for name in os.environ if name.startswith(_READ_BY_OBSTORE)]
            hidden = {name: os.environ.pop(name) for name in rivals if self.outranks_environment}
            if "NO_PROXY" in os.environ:
                hidden["NO_PROXY"] = os.environ["NO_PROXY"]
            exempt = (os.environ.get("no_proxy"), os.environ.get("NO_PROXY"), unproxied)
            os.environ["NO_PROXY"] = ",".join(filter(None, exempt))
            try:
                yield
            finally:
                del os.environ["NO_PROXY"]
                os.environ.update(hidden)


def login(url: StoreUrl, access: Access) -> CloudLogin:
    parts = url.parts
    in_file = access.file_variables()
    with _environment:
        in_environment = {name.upper(): value for name, value in os.environ.items()}
    folders = [unquote(part) for part in parts.path.split("/") if part]
    if parts.scheme == "s3":
        own = _pick(_S3_LOGIN, in_file)
        config = own or _pick(_S3_LOGIN, in_environment)
        has_credentials = "access_key_id" in config and "secret_access_key" in config
        config = config | _pick(_S3_PLACE, in_environment) | _pick(_S3_PLACE, in_file) | {"bucket": parts.netloc}
        kind = "S3Store"
        default_endpoint = f"https://s3.{config.get('region', 'us-east-1')}.amazonaws.com"
        variable_names = "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
    elif parts.scheme == "gs":
        own = _google(in_file, access.credentials)
        config = own or _google(in_environment, None)
        has_credentials = bool(config)
        config = config | {"bucket": parts.netloc}
        kind = "GCSStore"
        default_endpoint = "https://storage.googleapis.com"
        variable_names = "GOOGLE_APPLICATION_CREDENTIALS"
    else:
        own = _azure_url(url, folders) or _azure_variables(in_file)
        config = _azure_container(url, own or _azure_variables(in_environment))
        has_credentials = "account_key" in config or "sas_key" in config
        kind = "AzureStore"
        default_endpoint = f"https://{config['account_name']}.blob.core.windows.net"
        variable_names = "AZURE_STORAGE_ACCOUNT_KEY, AZURE_STORAGE_SAS_TOKEN or AZURE_STORAGE_CONNECTION_STRING"
    if access.anonymous:
        config = {key: value for key, value in config.items() if key in _PUBLIC} | {"skip_signature": True}
    elif not has_credentials and not access.instance_identity:
        raise UsageError(
            f"No credentials for {url}. Set {variable_names}, all in the environment or all in a --credentials "
            "file; or give --anonymous for a public bucket, or --instance-identity on a cloud machine."
        )
    endpoint = config.get("endpoint", default_endpoint)
    return CloudLogin(kind, "/".join(folders) or None, config, endpoint, bool(in_file or parts.query))


def _pick(table: Mapping[str, tuple[str, ...]], variables: Mapping[str, str]) -> dict[str, Any]:
    found = {key: [variables[name] for name in names if variables.get(name)] for key, names in table.items()}
    return {key: values[0] for key, values in found.items() if values}


def _google(variables: Mapping[str, str], credentials_file: Path | None) -> dict[str, Any]:
    """A key wins over a key file. obstore takes what `gcloud auth application-default login` writes only as a file."""
    found = _pick(_GCS, variables)
    if key := found.get("service_account_key"):
        if credentials_file and _is_a_users_login(key):
            return {"application_credentials": str(credentials_file)}
        return {"service_account_key": key}
    if path := found.get("service_account"):
        # obstore says so if the file cannot be read.
        with suppress(OSError):
            if _is_a_users_login(Path(path).read_bytes()):
                return {"application_credentials": path}
    return found


def _is_a_users_login(text: str | bytes) -> bool:
    with suppress(ValueError, LookupError, TypeError):
        return bool(json.loads(text)["type"] == "authorized_user")
    return False


def _azure_url(url: StoreUrl, folders: list[str]) -> dict[str, Any]:
    """The login in a container's SAS URL, if it is one. Takes the account and the container off `folders`."""
    parts = url.parts
    if parts.scheme not in ("http", "https"):
        return {}
    account, in_host, _ = parts.netloc.partition(".blob.")
    if len(folders) < (1 if in_host else 2):
        raise UsageError(f"{url} names no container. Use a container's SAS URL.")
    account = account if in_host else folders.pop(0)
    endpoint = f"{parts.scheme}://{parts.netloc}" + ("" if in_host else f"/{account}")
    return {"account_name": account, "container_name": folders.pop(0), "endpoint": endpoint, "sas_key": parts.query}


def _azure_variables(variables: Mapping[str, str]) -> dict[str, Any]:
    """A connection string is a whole login, so it wins over separate variables."""
    pairs = (part.partition("=") for part in variables.get("AZURE_STORAGE_CONNECTION_STRING", "").split(";"))
    stated = {name.strip().upper(): value.strip() for name, _, value in pairs if value} or variables
    config = _pick(_AZURE, stated)
    if "endpoint" in config and "account_name" not in config:
        # The portal's connection strings with a SAS name the account only so. An emulator has it in the path.
        endpoint = urlsplit(config["endpoint"])
        config["account_name"] = endpoint.path.strip("/") or endpoint.netloc.partition(".")[0]
    if "ENDPOINTSUFFIX" in stated and "account_name" in config:
        protocol = stated.get("DEFAULTENDPOINTSPROTOCOL", "https")
        config.setdefault("endpoint", f"{protocol}://{config['account_name']}.blob.{stated['ENDPOINTSUFFIX']}")
    return config


def _azure_container(url: StoreUrl, config: dict[str, Any]) -> dict[str, Any]:
    if "account_name" not in config:
        raise UsageError(f"{url} needs the account's name. Set AZURE_STORAGE_ACCOUNT_NAME, where its key is set.")
    config = dict(config)
    config.setdefault("container_name", url.parts.netloc)
    if url.parts.query:
        config.pop("account_key", None)
        config["sas_key"] = url.parts.query
    return config
