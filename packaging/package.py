"""Makes a Debian package and a tarball of each bundle in dist/."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import needs
import targets
from bundle import arguments, require, size_of
from needs import Needs
from wheels import HERE, PROJECT, REPO, run

_SUMMARIES = {
    "fieldmodel": "It holds TensorFlow, and builds each release on the device.",
    "fieldmodel-slim": "It holds no TensorFlow, and takes only releases published with --prebuild.",
}
_FILES = {
    "systemd/fieldmodel.service": "lib/systemd/system/fieldmodel.service",
    "systemd/fieldmodel.socket": "lib/systemd/system/fieldmodel.socket",
    "systemd/sysusers.conf": "lib/sysusers.d/fieldmodel.conf",
    "systemd/gpu.conf": "share/fieldmodel/gpu.conf",
    "packaging/setup": "share/fieldmodel/setup",
    "packaging/credentials": "share/fieldmodel/credentials",
} | {f"docs/{page.name}": f"share/fieldmodel/{page.name}" for page in REPO.glob("docs/*.md")}
_FILES |= {f"clients/c/{file.name}": f"share/fieldmodel/c/{file.name}" for file in REPO.glob("clients/c/*.*")}
_COMPLETIONS = {
    "bash": "bash-completion/completions/fieldmodel",
    "zsh": "zsh/site-functions/_fieldmodel",
    "fish": "fish/vendor_completions.d/fieldmodel.fish",
}


def _output(*command: object, **variables: str) -> str:
    return subprocess.run(list(map(str, command)), env=variables, check=True, stdout=subprocess.PIPE, text=True).stdout


def _put(path: Path, text: str, *, executable: bool = False) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755 if executable else 0o644)


def _copy(source: Path, target: Path) -> None:
    text = source.read_text()
    _put(target, text, executable=text.startswith("#!"))


def lay_out(bundle: Path, machine: str, usr: Path) -> None:
    shutil.copytree(bundle, usr / "lib/fieldmodel", symlinks=True, copy_function=os.link)
    (usr / "bin").mkdir()
    (usr / "bin/fieldmodel").symlink_to("../lib/fieldmodel/fieldmodel")
    for source, target in _FILES.items():
        _copy(REPO / source, usr / target)
    # Both from the bundle, so that they cannot be out of step with it.
    program = [*targets.named(machine).launcher(bundle), bundle / "fieldmodel"]
    _put(usr / "share/fieldmodel/fieldmodel.toml", _output(*program, "_settings"))
    for shell, target in _COMPLETIONS.items():
        _put(usr / "share" / target, _output(*program, _FIELDMODEL_COMPLETE=f"source_{shell}"))


def make_tarball(root: Path, needed: Needs, file: Path, level: int) -> None:
    _copy(HERE / "install", root / "install")
    _put(root / "needs", f"{needed}\n")
    # gzip, because every distribution can open it.
    packer = [f"--use-compress-program=gzip -{min(level, 9)}"] if level else []
    run("tar", "--create", *packer, "--owner=0", "--group=0", "--sort=name", "-f", file, "-C", root.parent, root.name)
    for name in ("install", "needs"):
        (root / name).unlink()


def make_deb(root: Path, name: str, version: str, needed: Needs, file: Path, level: int) -> None:
    # Debian's zsh looks here.
    (root / "usr/share/zsh/site-functions").rename(root / "usr/share/zsh/vendor-completions")
    notice = "What this package bundles has its licences in /usr/lib/fieldmodel/licences.\n"
    _put(root / "usr/share/doc" / name / "copyright", notice)
    (other,) = _SUMMARIES.keys() - {name}
    control = {
        "Package": name,
        "Version": version,
        "Architecture": targets.DEBIAN_NAMES[needed.machine],
        "Maintainer": os.environ.get("DEBEMAIL", "fieldmodel maintainers <root@localhost>"),
        "Installed-Size": size_of(root) // 1024,
        "Depends": ", ".join([*needed.debian_packages, "systemd (>= 247)", "ca-certificates"]),
        "Conflicts": other,
        "Replaces": other,
        "Section": "science",
        "Priority": "optional",
        "Description": f"keeps TensorFlow models fresh on a device, and serves them\n {_SUMMARIES[name]}",
    }
    _put(root / "DEBIAN/control", "".join(f"{key}: {value}\n" for key, value in control.items()))
    for script in (HERE / "debian").iterdir():
        _copy(script, root / "DEBIAN" / script.name)
    # xz, because dpkg reads zstd only from Debian 12.
    packer = ["-Zxz", f"-z{level}"] if level else ["-Znone"]
    run("dpkg-deb", "--root-owner-group", *packer, "--build", root, file, stdout=subprocess.DEVNULL)


def make(bundle: Path, version: str, kinds: list[str], level: int) -> None:
    if not bundle.is_dir():
        sys.exit(f"There is no {bundle}. Run `make bundle` first.")
    name = bundle.name
    needed = needs.of(bundle)
    with tempfile.TemporaryDirectory(dir=bundle.parent) as scratch:
        root = Path(scratch, f"{name}-{version}")
        lay_out(bundle, needed.machine, root / "usr")
        # Packing takes minutes, and what an interruption leaves must not look like a package.
        packed = Path(scratch, "packed")

        def deliver(file_name: str) -> None:
            file = packed.replace(bundle.with_name(file_name))
            print(f"{file}: {file.stat().st_size / 1e6:.0f} MB, for {needed}", flush=True)

        if "tar" in kinds:
            make_tarball(root, needed, packed, level)
            deliver(f"{root.name}-{needed.machine}.tar{'.gz' if level else ''}")
        if "deb" in kinds:
            make_deb(root, name, version, needed, packed, level)
            deliver(f"{name}_{version}_{targets.DEBIAN_NAMES[needed.machine]}.deb")


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--only", choices=["deb", "tar"])
    parser.add_argument("--compression", type=int, choices=range(10), default=3, help="0 is none")
    parser.add_argument("--revision", default="1", help="raise it to package the same version again")
    given = parser.parse_args()
    os.umask(0o022)
    if not re.fullmatch(r"[0-9A-Za-z+.~]+", given.revision):
        parser.error("a revision may hold only letters, digits and + . ~")
    require("binutils tar gzip", "readelf", "tar", "gzip")
    kinds = [given.only] if given.only else ["deb", "tar"]
    # The tarballs are of use on a machine that has no dpkg.
    lacks_dpkg = "deb" in kinds and not shutil.which("dpkg-deb")
    if lacks_dpkg:
        kinds.remove("deb")
    if kinds:
        for each in given.names:
            make(given.dist / each, f"{PROJECT['version']}-{given.revision}", kinds, given.compression)
    if lacks_dpkg:
        sys.exit("No .deb was made, since that needs dpkg-deb. Install dpkg.")
