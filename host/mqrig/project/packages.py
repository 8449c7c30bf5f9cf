"""The mip packages that a project names in mip.txt: fetched here, and pinned in mip.lock."""

import hashlib
import logging
import re
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, Field, ValidationError

from mqrig.errors import RigError, UsageError
from mqrig.project import board_json
from mqrig.util.download import DownloadFailed, download
from mqrig.util.files import write_bytes, write_text
from mqrig.util.paths import cache_dir
from mqrig.util.text import without_mark

log = logging.getLogger(__name__)

LIST, LOCK = "mip.txt", "mip.lock"
MAX_FILE_BYTES = 1024 * 1024
MAX_DOWNLOADS = 500
_DEFAULT_INDEX = "https://micropython.org/pi/v2"
_FORGES = {
    "github": "https://raw.githubusercontent.com/{repository}/{version}/{path}",
    "gitlab": "https://gitlab.com/{repository}/-/raw/{version}/{path}",
    "codeberg": "https://codeberg.org/api/v1/repos/{repository}/raw/{path}?ref={version}",
}
_LINE = re.compile(r"(?P<name>[a-z]+:[^\s@]+|[\w.-]+)(@(?P<version>[\w.+/-]+))?")


def _inside_lib(path: str) -> str:
    if {"", ".", ".."} & set(path.split("/")) or not path.isprintable() or "\\" in path:
        raise ValueError("not a path inside lib/")
    return path


_Target = Annotated[str, AfterValidator(_inside_lib)]


class _Description(BaseModel, defer_build=True, coerce_numbers_to_str=True):
    """A package.json, or a package's entry in an index."""

    version: object = ""
    hashes: list[tuple[_Target, Annotated[str, Field(pattern="^[0-9a-f]{8,64}$")]]] = []
    urls: list[tuple[_Target, str]] = []
    deps: list[tuple[str, str | None]] = []


class _File(BaseModel, defer_build=True):
    url: str
    sha256: Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


class _Pinned(BaseModel, defer_build=True):
    version: str
    files: dict[_Target, _File]
    """With those of the packages that it needs."""


class _Lock(BaseModel, defer_build=True):
    format: Literal[1] = 1
    index: str = ""
    packages: dict[str, _Pinned] = {}


def fetch_packages(folder: Path) -> dict[str, Path]:
    """Each file's copy in the cache, by its path in the app. Only what is new is fetched."""
    if not (folder / LIST).is_file():
        return {}
    index, wanted = _read_list(folder / LIST)
    before = _read_lock(folder / LOCK)
    known = before.packages if before.index == index else {}
    pinned = {line: known.get(line) or _Resolver(index).pin(line) for line in wanted}
    files: dict[str, _File] = {}
    for name, file in (item for package in pinned.values() for item in package.files.items()):
        if files.setdefault(name, file).sha256 != file.sha256:
            raise UsageError(
                f"{folder / LIST}: its packages bring two versions of {name}; leave one out, or"
                f" delete {LOCK} to pin them all anew"
            )
    if (lock := _Lock(index=index, packages=pinned)) != before:
        write_text(folder / LOCK, lock.model_dump_json(indent=2) + "\n")
    return {f"lib/{name}": _cached(file) for name, file in files.items()}


def _read_list(file: Path) -> tuple[str, list[str]]:
    index, wanted = "", []
    text = without_mark(file.read_bytes()).decode(errors="replace")
    for number, line in enumerate(text.splitlines(), 1):
        line = line.partition("#")[0].strip()
        if option := re.fullmatch(r"--index[ =]\s*(https?://\S+)", line):
            index = option[1].rstrip("/")
        elif _LINE.fullmatch(line):
            wanted.append(line)
        elif line:
            raise UsageError(
                f"{file}:{number}: write NAME, NAME@VERSION, github:OWNER/REPOSITORY, a URL or"
                " `--index URL`, one on each line"
            )
    return index, wanted


def _read_lock(file: Path) -> _Lock:
    try:
        return _Lock.model_validate_json(file.read_bytes()) if file.exists() else _Lock()
    except ValidationError:
        raise UsageError(f"{file} is damaged or from a newer mqrig; restore or delete it") from None


class _Resolver:
    """Follows mip's rules, but takes sources, which suit every board."""

    def __init__(self, index: str) -> None:
        self._index = index or _DEFAULT_INDEX
        self._files: dict[str, _File] = {}
        self._seen: set[str] = set()
        self._downloads = 0

    def pin(self, line: str) -> _Pinned:
        name, _, version = line.partition("@")
        found = self._add(name, version)
        log.info("Pinned %s %s in %s", name, found, LOCK)
        return _Pinned(version=found, files=self._files)

    def _add(self, name: str, version: str | None) -> str:
        if name in self._seen:
            return ""
        self._seen.add(name)
        _expand(name, version)  # Before package.json could pass for a repository.
        if ":" in name and name.endswith((".py", ".mpy")):
            self._add_file(name.rpartition("/")[2], _expand(name, version))
            return version or ""
        if ":" not in name:
            place = f"{self._index}/package/py/{name}/{version or 'latest'}.json"
        else:
            place = name if name.endswith(".json") else f"{name.rstrip('/')}/package.json"
        package = _describe(place, self._get(_expand(place, version)).read_bytes())
        for path, start in package.hashes:
            self._add_file(path, f"{self._index}/file/{start[:2]}/{start}", start)
        for path, url in package.urls:
            url = url if ":" in url else f"{place.rpartition('/')[0]}/{url}"
            self._add_file(path, _expand(url, version))
        for dependency in package.deps:
            self._add(*dependency)
        return str(package.version)

    def _add_file(self, path: str, url: str, hash_start: str = "") -> None:
        try:
            _inside_lib(path)
        except ValueError as error:
            raise RigError(f"{url}: {error}") from None
        self._files[path] = _File(url=url, sha256=self._get(url, hash_start).name)

    def _get(self, url: str, hash_start: str = "") -> Path:
        self._downloads += 1
        if self._downloads > MAX_DOWNLOADS:
            raise UsageError(f"a package with over {MAX_DOWNLOADS} files is too much for a board")
        return _download(url, hash_start)


def _expand(url: str, version: str | None) -> str:
    """For `github:` and its kind."""
    forge, _, rest = url.partition(":")
    if forge not in _FORGES or not rest:
        return url
    if not (found := re.fullmatch(r"(?P<repository>[^/]+/[^/]+)/?(?P<path>.*)", rest)):
        raise UsageError(f"{url} names no package; write it as {forge}:OWNER/REPOSITORY")
    return _FORGES[forge].format(**found.groupdict(), version=version or "HEAD")


def _describe(place: str, content: bytes) -> _Description:
    try:
        package = _Description.model_validate(board_json.loads(content.decode("utf-8-sig")))
    except ValidationError as error:
        raise RigError(f"{place} is not a mip package: {error.errors()[0]['msg']}") from None
    except ValueError as error:
        raise RigError(f"{place} is not a mip package: {error}") from None
    if not (package.hashes or package.urls or package.deps):  # Or that would be pinned.
        raise RigError(f"{place} is not a mip package: it names no file")
    return package


def _cached(file: _File) -> Path:
    copy = cache_dir() / "mip" / file.sha256
    is_whole = copy.exists() and hashlib.sha256(copy.read_bytes()).hexdigest() == file.sha256
    return copy if is_whole else _download(file.url, file.sha256)


def _download(url: str, hash_start: str) -> Path:
    """Into the cache, where a file's name is its hash."""
    try:
        content = download(url, MAX_FILE_BYTES, hash_start)
    except DownloadFailed as error:
        if error.status == 404:
            raise UsageError(f"there is no {url}; check the name and version in {LIST}") from None
        remedy = f"; to take what is there now, delete {LOCK}" if "sha256" in str(error) else ""
        raise RigError(f"{LIST}: {error}{remedy}") from None
    write_bytes(copy := cache_dir() / "mip" / hashlib.sha256(content).hexdigest(), content)
    return copy
