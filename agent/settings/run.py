"""The settings of `run`. Flags, variables, file keys and docs/settings.md all come from the one list in `Settings`.

A flag outranks a FIELDMODEL_* variable, which outranks the configuration file. Each value is read from its text by its
`Kind`, and msgspec then checks it. A wrong value in the file is refused even where a flag overrides it.
"""

import os
import re
import socket as sockets
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from agent.errors import UsageError
from agent.host import conventions
from agent.settings import paths
from agent.settings.access import Access
from agent.settings.address import Address
from model_contracts import validation
from model_contracts.channel import DEFAULT_CHANNEL
from model_contracts.config import Name
from model_contracts.engines import AUTO, ENGINE_SETTINGS, Delegate, EngineOptions, excluded_by
from model_contracts.errors import ContractError, suggest
from model_contracts.text import parse_toml

FORMAT = 1
# Unless they are set, these are the files of the same names that `LoadCredential` passed.
PASSED_BY_SYSTEMD = ("credentials", "reports_credentials")
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 1 << 10, "mi": 1 << 20, "gi": 1 << 30}
_SWITCH_WORDS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)
_YEAR = 365 * 24 * 3600


@dataclass(frozen=True)
class Kind:
    """How a value is written, and which values are valid."""

    metavar: str
    # The type that msgspec checks the value against, which also says in words what it must be.
    schema: Any
    # Turns the text of a flag, a variable or a key into the value. Raises ValueError.
    read: Callable[[str], Any] = str
    # For a list: what separates its items in an environment variable.
    separator: str | None = None
    # A URL may hold a password or a token, so no message repeats it.
    may_be_secret: bool = False

    @property
    def expected(self) -> str:
        return validation.expected(self.schema)


def _read_path(text: str) -> Path:
    return Path(text).expanduser().absolute()


def _read_size(text: str) -> int:
    found = re.fullmatch(r"([\d.]+) *([kmg]i?|)b?", text.lower())
    if not found:
        raise ValueError
    return int(float(found[1]) * _UNITS[found[2]])


def _read_switch(text: str) -> bool | None:
    return _SWITCH_WORDS.get(text.lower())


def _described(base: type, description: str, **limits: Any) -> Any:
    return Annotated[base, msgspec.Meta(description=description, **limits)]


def _one_of(*choices: str) -> Kind:
    return Kind("|".join(choices), Literal[choices])


TEXT = Kind("TEXT", _described(str, "text"), may_be_secret=True)
PLACE = Kind("STORE", _described(str, "a path or URL"), may_be_secret=True)
PATH = Kind("PATH", _described(Path, "a path"), _read_path)
SECONDS = Kind("SECONDS", _described(float, "a number of seconds, 0 or more", ge=0, le=_YEAR), float)
INTERVAL = Kind("SECONDS", _described(float, "a number of seconds, 0.01 or more", ge=0.01, le=_YEAR), float)
HEARTBEAT = Kind("SECONDS", _described(float, "a number of seconds from 0.1 to 86400", ge=0.1, le=86400), float)
SHARE = Kind("SHARE", _described(float, "a number from 0 to 1", ge=0, le=1), float)
FACTOR = Kind("TIMES", _described(float, "a number above 1", ge=1.01), float)
COUNT = Kind("N", _described(int, "a whole number from 1 to 1024", ge=1, le=1024), int)
SIZE = Kind("SIZE", _described(int, "a number of bytes, such as 500k or 2GiB", ge=1), _read_size)
SWITCH = Kind("", bool, _read_switch)
LABEL = Kind("NAME", Name)
LABELS = Kind("NAME", Name, separator=",")
ADDRESS = Kind("HOST:PORT", _described(Address, "HOST:PORT or unix:PATH"), Address.parse)
ENGINE = replace(_one_of(*ENGINE_SETTINGS), metavar="NAME")
CRONS = Kind("CRON", _described(str, "crontab times"), separator=";")
LIBRARY = Kind("LIBRARY", _described(str, "a library's name or its absolute path", pattern=r"\A((\w:)?/.+|[^/]+)\Z"))
PAIRS = Kind("KEY=VALUE", _described(str, "KEY=VALUE", pattern="\\A[^=]+="), separator=";")
DEVICES = Kind("PATH", _described(str, "an absolute path, which may have *", pattern="\\A/[^/*]"), separator=",")


def _setting(kind: Kind, default: Any, text: str, shown: str | None = None) -> Any:
    """A field of `Settings`. `shown` words the default, where its value would not tell the reader."""
    metadata = {"kind": kind, "help": text, "shown": shown}
    if callable(default):
        return field(default_factory=default, metadata=metadata)
    return field(default=default, metadata=metadata, repr=not kind.may_be_secret)


def _machine_id() -> str:
    with suppress(OSError):
        if known := conventions.machine_id():
            return known
    return sockets.gethostname()


@dataclass(frozen=True)
class Settings:
    """The daemon's parts share one of these. Only a reload changes it, and only `configuration.RELOADABLE`."""

    store: str | None = _setting(PLACE, None, "The store to follow: a folder or a URL.")
    root: Path | None = _setting(PATH, None, "The store's root.json, from `store init`.")
    model: Path | None = _setting(PATH, None, "Serve this unsigned model folder instead, and reload it on changes.")
    state: Path = _setting(
        PATH, paths.default_state, "The folder for downloads and builds.", "/var/lib/fieldmodel for root"
    )
    socket: Path = _setting(PATH, paths.own_socket, "Where to listen.", "/run/fieldmodel/fieldmodel.sock for root")
    http: Address | None = _setting(ADDRESS, None, "Also serve REST, health and metrics here, or at unix:PATH.", "off")
    grpc: Address | None = _setting(ADDRESS, None, "Also serve gRPC here, or at unix:PATH.", "off")
    allow_remote: bool = _setting(SWITCH, False, "Let http and grpc listen beyond loopback, with no authentication.")
    allow_host: tuple[str, ...] = _setting(LABELS, (), "A name by which HTTP clients know this device. Repeatable.")
    version_label: tuple[str, ...] = _setting(
        LABELS, ("live", "stable"), "A TensorFlow Serving label for the live version. Repeatable.", "live, stable"
    )
    channel: str = _setting(LABEL, DEFAULT_CHANNEL, "The channel to follow.")
    follow: tuple[str, ...] = _setting(LABELS, (), "Follow only this model. Repeat it for more.", "every model")
    poll: float | None = _setting(INTERVAL, None, "Time between polls, give or take 20%.", "60, or 1 with model")
    device_id: str = _setting(TEXT, _machine_id, "Decides the device's place in a staged rollout.", "the machine id")
    probation: float = _setting(SECONDS, 600, "How long a new version must run before it is good.")
    max_slowdown: float = _setting(FACTOR, 3, "Roll back a version on probation that is this much slower.")
    hang_timeout: float = _setting(INTERVAL, 20, "Replace a worker that spends this long on one batch.")
    engine: str = _setting(ENGINE, AUTO, "Serve on this engine, instead of the fastest correct one.")
    threads: int | None = _setting(COUNT, None, "Threads for each worker's engine.", "the fastest count, up to 8")
    gpu: str = _setting(_one_of("auto", "off"), "auto", "With off, no engine is tried on a GPU.")
    fp16: bool = _setting(SWITCH, False, "Also try engines in half precision, which have a wider tolerance.")
    winograd: str = _setting(_one_of("auto", "off"), "auto", "With off, LiteRT uses only its own convolutions.")
    delegate: str | None = _setting(LIBRARY, None, "Also try LiteRT with this accelerator's delegate.")
    delegate_option: tuple[str, ...] = _setting(PAIRS, (), "An option for the delegate. Repeatable.")
    delegate_device: tuple[str, ...] = _setting(DEVICES, (), "A device file that the delegate needs. Repeatable.")
    prefer_prebuilt: bool = _setting(SWITCH, False, "Take a release's prebuilt export, and build only if that fails.")
    max_request: int | None = _setting(
        SIZE, None, "The most tensor bytes in one request.", "a sixteenth of the memory, up to 256MiB"
    )
    max_streams: int = _setting(COUNT, 256, "The most streams that may be open on one model.")
    stream_timeout: float = _setting(INTERVAL, 600, "Forget the state of a stream that is unused for this long.")
    swap: str = _setting(
        _one_of("overlap", "stop-first"), "overlap", "With stop-first, one worker runs at a time and requests wait."
    )
    build_timeout: float = _setting(INTERVAL, 3600, "The most CPU time that a build may use.")
    build_stall: float = _setting(INTERVAL, 30, "How long one step of a build may be blocked.")
    build_memory: int | None = _setting(SIZE, None, "The most memory that a build may use.", "what is free")
    confinement: str = _setting(
        _one_of("auto", "require", "off"), "auto", "With require, refuse to run without Landlock and seccomp."
    )
    rate_limit: int | None = _setting(SIZE, None, "The most bytes to download in a second.")
    window: tuple[str, ...] = _setting(CRONS, (), "Update only at these crontab times. Repeatable.", "always")
    credentials: Path | None = _setting(PATH, None, "A file of NAME=value lines for the store.", "the environment")
    anonymous: bool = _setting(SWITCH, False, "Read a public bucket with no credentials.")
    instance_identity: bool = _setting(SWITCH, False, "Get credentials from the cloud's metadata service.")
    ca_file: Path | None = _setting(PATH, None, "Also trust the certificate authorities in this PEM file.")
    proxy: str | None = _setting(TEXT, None, "Reach the store through this proxy.", "https_proxy, http_proxy, no_proxy")
    reports: str | None = _setting(
        PLACE, None, "Write status reports here: a folder or a bucket, not the store.", "off"
    )
    reports_credentials: Path | None = _setting(PATH, None, "The same, for the reports location.", "the environment")
    heartbeat: float = _setting(HEARTBEAT, 3600, "The longest time between reports when nothing changes.")
    capture: bool = _setting(SWITCH, False, "Upload inputs that are worth labelling, and any truth that they get.")
    capture_share: float = _setting(SHARE, 0.1, "The share of requests to consider for capture.")
    capture_below: float = _setting(SHARE, 0.6, "Confidence is low if the top label's probability is below this.")
    capture_limit: int = _setting(SIZE, 10**7, "The most bytes to capture in a day, and to keep unsent.", "10M")
    verbose: bool = _setting(SWITCH, False, "Log everything, including what builders and workers print.")

    @property
    def poll_seconds(self) -> float:
        return self.poll or (1 if self.model else 60)

    @property
    def confined(self) -> bool:
        return self.confinement != "off"

    @property
    def engine_options(self) -> EngineOptions:
        excluded = excluded_by(winograd=self.winograd)
        pairs = (option.partition("=") for option in self.delegate_option)
        options = tuple((key, value) for key, _, value in pairs)
        delegate = Delegate(self.delegate, options, self.delegate_device) if self.delegate else None
        gpu = self.gpu != "off"
        return EngineOptions(self.engine, self.threads, self.fp16, gpu, excluded=excluded, delegate=delegate)

    @property
    def access(self) -> Access:
        return Access(**{name: getattr(self, name) for name in ACCESS})


KINDS: dict[str, Kind] = {item.name: item.metadata["kind"] for item in fields(Settings)}
ACCESS = [item.name for item in fields(Access)]


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def load(
    flags: Mapping[str, Any], config: Path | None, *, content: bytes | None = None, may_idle: bool = False
) -> Settings:
    """The daemon's settings. `content` stands for the file's. With `may_idle`, they need name no store or model."""
    values = gather(flags, config, content)
    _use_systemd_credentials(values)
    # A source on the command line replaces the other kind of source in a file or a variable.
    if flags.get("store") and not flags.get("model"):
        values.pop("model", None)
    elif flags.get("model") and not flags.get("store"):
        values.pop("store", None)
    settings = Settings(**values)
    file = config_file(config)
    if file and settings.store and not settings.root and not flags.get("store"):
        raise UsageError(f"{file} names no root file. Set `root` to the root.json that `fieldmodel store init` wrote.")
    _check_together(settings, may_idle)
    return settings


def _use_systemd_credentials(values: dict[str, Any]) -> None:
    folder = os.environ.get("CREDENTIALS_DIRECTORY")
    if not folder:
        return
    for name in PASSED_BY_SYSTEMD:
        # The file that systemd copies is root's alone, so naming it means the copy.
        is_unset = values.get(name) in (None, paths.SERVICE_CONFIG.with_name(name))
        if is_unset and os.access(Path(folder, name), os.R_OK):
            values[name] = Path(folder, name)


def _check_together(settings: Settings, may_idle: bool) -> None:
    has_both_sources = settings.store and settings.model
    has_no_source = not settings.store and not settings.model
    if has_both_sources or (has_no_source and not may_idle):
        raise UsageError("Give either --store STORE with --root FILE, or --model MODEL_DIR.")
    if settings.store and not settings.root:
        raise UsageError("--store needs --root FILE: the root.json that `fieldmodel store init` wrote beside the keys.")
    if settings.capture and not settings.reports:
        raise UsageError("--capture needs --reports LOCATION, which is where captures go.")
    for name, address in (("http", settings.http), ("grpc", settings.grpc)):
        if address and not address.is_local and not settings.allow_remote:
            raise UsageError(
                f"--{name} {address} can be reached from other machines, and callers are not authenticated. "
                "Use 127.0.0.1 or unix:PATH, or add --allow-remote."
            )


def config_file(given: Path | None) -> Path | None:
    named = given or os.environ.get("FIELDMODEL_CONFIG")
    return Path(named) if named else None


def read_config(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read the configuration file {path}: {error.strerror}.") from None


def from_environment(name: str) -> Any:
    """One setting, or None, for a command that reads no others."""
    variable = f"FIELDMODEL_{name.upper()}"
    text = os.environ.get(variable)
    return _parse(KINDS[name], text, variable) if text else None


def gather(flags: Mapping[str, Any], config: Path | None = None, content: bytes | None = None) -> dict[str, Any]:
    """The settings that are given anywhere, parsed."""
    values = {}
    if path := config_file(config):
        values = _parse_file(path, read_config(path) if content is None else content)
    for name in KINDS:
        value = _from_flag(name, flags.get(name))
        if value is None:
            value = from_environment(name)
        if value is not None:
            values[name] = value
    return values


def gather_access(flags: Mapping[str, Any]) -> Access:
    """For a command that reaches a store, and has no use for the other settings."""
    return Access(**{name: value for name, value in gather(flags).items() if name in ACCESS})


def set_in_vain(file: Path, content: bytes, settings: Settings) -> list[str]:
    """The settings in a service's file that have no effect, because its units override them."""
    given = _parse_file(file, content)
    return [name for name in ("state", "socket") if name in given and given[name] != getattr(settings, name)]


def _from_flag(name: str, given: Any) -> Any:
    if given in (None, [], ()):
        return None
    kind = KINDS[name]
    if isinstance(given, list) and not kind.separator:
        if len(given) > 1:
            raise UsageError(f"Give {flag_of(name)} once. For several models, publish them to one store.")
        given = given[0]
    return _parse(kind, given, flag_of(name))


def _parse_file(path: Path, content: bytes) -> dict[str, Any]:
    places = [name for name, kind in KINDS.items() if kind in (PATH, PLACE)]
    try:
        table = parse_toml(content, str(path), [*places, *(name.replace("_", "-") for name in places)])
    except ContractError as error:
        raise UsageError(str(error)) from None
    if str(table.pop("format", FORMAT)) != str(FORMAT):
        raise UsageError(f"{path} is not in format {FORMAT}, the only one that this agent reads. Upgrade fieldmodel.")
    values = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        if name not in KINDS:
            raise UsageError(f"{path}: {key!r} is not a setting. {suggest(name, KINDS)}")
        if name in values:
            raise UsageError(f"{path} sets {name} twice, once with '-' in its name. Drop one.")
        kind = KINDS[name]
        items = value if isinstance(value, list) else [value]
        if kind in (TEXT, LABEL, LABELS) and float in map(type, items):
            # 1.10 would become "1.1".
            raise UsageError(f"{path}: {key} is a name, so write it in quotes.")
        values[name] = _parse(kind, _relative_to(path, kind, value), f"{path}: {key}")
    return values


def _relative_to(file: Path, kind: Kind, value: Any) -> Any:
    """A relative path in a file starts from that file's folder."""
    if not isinstance(value, str):
        return value
    if kind in (PATH, PLACE) and value and "://" not in value:
        return _beside(file, value)
    if kind is ADDRESS and (found := re.fullmatch(r"unix:(?://)?(.+)", value)):
        return f"unix:{_beside(file, found[1])}"
    return value


def _beside(file: Path, relative: str) -> str:
    return str(file.absolute().parent / os.path.expanduser(relative))  # noqa: PTH111  It never raises.


def _parse(kind: Kind, given: Any, where: str) -> Any:
    """A file's values are read as text too, so that a value means the same wherever it is given."""
    try:
        if kind.separator:
            items = given if isinstance(given, list | tuple) else [given]
            return tuple(_validated(kind, part) for item in items for part in str(item).split(kind.separator))
        if isinstance(given, list | dict) or not str(given).strip():
            raise ValueError
        return _validated(kind, str(given))
    # A size may overflow, and `expanduser` raises RuntimeError for an unknown user.
    except (msgspec.ValidationError, ValueError, OverflowError, RuntimeError):
        if kind.may_be_secret:
            raise UsageError(f"{where} must be {kind.expected}.") from None
        raise UsageError(validation.wrong_value(where, given, kind.schema)) from None


def _validated(kind: Kind, text: str) -> Any:
    return msgspec.convert(kind.read(text.strip()), kind.schema)
