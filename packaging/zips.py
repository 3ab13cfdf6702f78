"""Packs each Windows bundle that bundle.py made, with the manual, as a zip beside it."""

import zipfile
from pathlib import Path

from bundle import arguments
from wheels import PROJECT, REPO


def pack(bundle: Path, compression: int) -> Path:
    files = {path.relative_to(bundle): path for path in bundle.rglob("*") if path.is_file()}
    files |= {Path("docs", page.name): page for page in REPO.glob("docs/*.md")}
    target = bundle.with_name(f"{bundle.name}-{PROJECT['version']}-windows-x64.zip")
    new = target.with_suffix(".new")
    with zipfile.ZipFile(new, "w", zipfile.ZIP_DEFLATED, compresslevel=compression) as archive:
        for name, path in sorted(files.items()):
            archive.write(path, bundle.name / name)
    return new.replace(target)


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--compression", type=int, choices=range(10), default=3)
    given = parser.parse_args()
    for name in given.names:
        made = pack(given.dist / name, given.compression)
        print(f"{made}: {made.stat().st_size / 1e6:.0f} MB")
