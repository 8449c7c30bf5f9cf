"""Getting MicroPython, umqtt, Mosquitto and pip, from archives that the tests make."""

import functools
import hashlib
import http.server
import importlib.metadata
import importlib.util
import io
import shutil
import subprocess
import sys
import tarfile
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate
from pathlib import Path

import certifi
import pytest
from packaging.specifiers import SpecifierSet

from mqrig.errors import RigError
from mqrig.util import debian, paths, programs

CHECKOUT = paths.FIRMWARE.parent


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return paths.cache_dir()


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


@pytest.fixture
def served(tmp_path):
    """A folder, and its URL on loopback."""
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "www")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield tmp_path / "www", f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def sign(release, keyring):
    with tempfile.TemporaryDirectory() as home:
        gpg = ["gpg", "--homedir", home, "--batch", "--passphrase", ""]
        try:
            for step in (
                ["--quick-generate-key", "mirror", "ed25519"],
                ["--output", release.with_name("InRelease"), "--clearsign", release],
                ["--output", keyring, "--export"],
            ):
                subprocess.run([*gpg, *step], check=True, capture_output=True)
        finally:
            subprocess.run(["gpgconf", "--homedir", home, "--kill", "all"], check=True)


@pytest.fixture
def mirror(tmp_path, served, monkeypatch):
    """A signed archive with one package, `hello`, as the machine's only apt source."""
    if not (debian.available() and shutil.which("gpg")):
        pytest.skip("needs Debian's apt, and gpg")
    root, url = served
    control = "Package: hello\nVersion: 1\nArchitecture: all\nMaintainer: none\nDescription: x\n"
    put(tmp_path / "hello/DEBIAN/control", control).parent.chmod(0o755)
    put(tmp_path / "hello/usr/share/hello", "hi")
    package = put(root / "hello.deb", "")
    subprocess.run(["dpkg-deb", "--build", tmp_path / "hello", package], check=True)
    where = f"Filename: hello.deb\nSize: {package.stat().st_size}\nSHA256: {sha256(package)}\n"
    index = put(root / "dists/trixie/main/binary-armhf/Packages", control + where)
    listed = f" {sha256(index)} {index.stat().st_size} main/binary-armhf/Packages\n"
    header = f"Codename: trixie\nArchitectures: armhf\nDate: {formatdate(0, usegmt=True)}\n"
    with tempfile.TemporaryDirectory() as public:
        Path(public).chmod(0o755)  # Under root, apt checks signatures as another user.
        keyring = Path(public, "keyring.gpg")
        sign(put(root / "dists/trixie/Release", f"{header}SHA256:\n{listed}"), keyring)
        sources = put(tmp_path / "sources.list", f"deb {url} bookworm main\n")
        options = (
            f'Dir::Etc::SourceList "{sources}"; Dir::Etc::Parts "-"; Dir::Etc::SourceParts "-";'
        )
        monkeypatch.setenv("APT_CONFIG", str(put(tmp_path / "apt.conf", options)))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(debian, "KEYRING", str(keyring))
        yield root


def test_packages_come_from_the_newer_suite_of_the_machines_mirror(mirror, cache):
    debian.unpack(["hello"], "armhf", cache / "hello")
    assert (cache / "hello/usr/share/hello").read_text() == "hi"
    assert [entry.name for entry in cache.iterdir()] == ["hello"]


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [("hello.deb", b"debian-binary", b"debian-BINARY"), ("dists/trixie/InRelease", b"Thu", b"Fri")],
)
def test_an_altered_archive_is_refused_and_leaves_nothing(mirror, cache, name, old, new):
    put(mirror / name, (mirror / name).read_bytes().replace(old, new))
    with pytest.raises(RigError, match=r"apt-get failed"):
        debian.unpack(["hello"], "armhf", cache / "hello")
    assert not list(cache.iterdir())


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a program that prints one line on a machine that has nothing else."""
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{tmp_path}/brew/bin")

    def program(name, says=""):
        path = put(tmp_path / name, f"#!/bin/sh\necho '{says}'\n")
        path.chmod(0o755)
        return (str(path),)

    return program


def test_the_first_program_that_is_new_enough_is_used(install):
    install("bin/micropython", "version 1.9.4")
    newer = install("brew/bin/micropython", "version 1.23.0")
    assert programs.micropython.__wrapped__() == newer
    server = install("brew/sbin/mosquitto", "mosquitto version 2.1.0")
    assert programs.mosquitto.__wrapped__() == server


@pytest.mark.parametrize(
    ("tool", "says", "advice"),
    [
        ("dnf", "", "run: sudo dnf install micropython"),
        ("brew", "", "run: brew install micropython$"),
        ("apt-cache", "Candidate: 1.24.1+ds-1", "run: sudo apt install micropython"),
        ("apt-cache", "Candidate: 1.22.1+ds-1build2", r"brew install micropython \(after"),
    ],
)
def test_the_advice_leads_to_a_version_that_is_taken(install, tool, says, advice):
    install("bin/micropython", "ImportError: no module named tls")
    install(f"bin/{tool}", says)
    with pytest.raises(RigError, match=f"micropython 1.23 or newer is needed; .*{advice}"):
        programs.micropython.__wrapped__()


def test_a_mosquitto_that_apparmor_confines_runs_as_a_copy(install, cache, monkeypatch):
    (system_wide,) = install("sbin/mosquitto", "mosquitto version 2.0.22")
    monkeypatch.setattr(programs, "SYSTEM_MOSQUITTO", system_wide)
    monkeypatch.setattr(programs, "APPARMOR_PROFILES", [__file__])
    copy = programs.mosquitto.__wrapped__()
    assert Path(copy[0]).parent == cache
    assert programs.version("mosquitto", copy) == "2.0.22"


def test_windows_is_sent_to_wsl_but_finds_its_own_mosquitto(install, tmp_path, monkeypatch):
    monkeypatch.setattr(programs.system, "WINDOWS", True)
    monkeypatch.setenv("PROGRAMFILES", str(tmp_path / "Program Files"))
    with pytest.raises(RigError, match="WSL"):
        programs.micropython.__wrapped__()
    with pytest.raises(RigError, match="winget install"):
        programs.mosquitto.__wrapped__()
    server = install("Program Files/mosquitto/mosquitto", "mosquitto version 2.0.22")
    assert programs.mosquitto.__wrapped__() == server


def test_a_cache_entry_is_filled_once_however_many_ask():
    fills = []

    def fill(target):
        fills.append(target)
        threading.Event().wait(0.05)
        target.mkdir()

    with ThreadPoolExecutor(4) as pool:
        found = set(pool.map(lambda _: programs.cached("thing", fill), range(4)))
    assert list(found) == fills


def test_umqtt_is_taken_only_with_the_pinned_hash(served, cache, monkeypatch):
    root, url = served
    name = "micropython-umqtt.simple-1.3.4"
    put(root / "micropython-umqtt-simple/index.html", f'<a href="/{name}.tar.gz">{name}.tar.gz</a>')
    with tarfile.open(root / f"{name}.tar.gz", "w:gz") as archive:
        member = tarfile.TarInfo(f"{name}/umqtt/simple.py")
        member.size = 4
        archive.addfile(member, io.BytesIO(b"pass"))
    monkeypatch.setenv("PIP_INDEX_URL", url)
    with pytest.raises(RigError, match=r"cannot download .*sha256"):
        programs.umqtt()
    assert not (cache / "umqtt-1.3.4").exists()
    monkeypatch.setitem(
        programs.PROGRAMS["umqtt"], "simple", ("1.3.4", sha256(root / f"{name}.tar.gz"))
    )
    assert (programs.umqtt() / "umqtt/simple.py").read_text() == "pass"


def test_the_bootstrap_needs_only_the_standard_library():
    command = [sys.executable, "-S", "-c", "import runpy; runpy.run_path('../.ci/bootstrap.py')"]
    assert subprocess.run(command, cwd=CHECKOUT / "host", check=False).returncode == 0


def test_an_environment_gets_pip_without_ensurepip_or_system_roots(tmp_path, monkeypatch):
    spec = importlib.util.spec_from_file_location("bootstrap", CHECKOUT / ".ci/bootstrap.py")
    spec.loader.exec_module(bootstrap := importlib.util.module_from_spec(spec))
    bundled = Path(pytest.importorskip("ensurepip").__file__).with_name("_bundled")
    wheels = [*bundled.glob("pip-*.whl"), *Path("/usr/share/python-wheels").glob("pip-*.whl")]

    def unpack(packages, architecture, root):
        put(root / "usr/share/python-wheels" / wheels[0].name, wheels[0].read_bytes())
        put(root / "usr/share/ca-certificates/mozilla/roots.crt", certifi.contents())

    monkeypatch.setitem(sys.modules, "ensurepip", None)
    monkeypatch.setattr(bootstrap, "SYSTEM_ROOTS", tmp_path / "absent")
    monkeypatch.setattr(debian, "available", lambda: False)
    with pytest.raises(RigError, match="python3-venv"):
        bootstrap.create(tmp_path / "venv")
    monkeypatch.setattr(debian, "available", lambda: True)
    monkeypatch.setattr(debian, "native_architecture", lambda: "arm64")
    monkeypatch.setattr(debian, "unpack", unpack)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_COMPILE", "0")
    monkeypatch.setenv("PIP_FIND_LINKS", str(wheels[0].parent))
    bootstrap.create(tmp_path / "venv")
    version = subprocess.check_output([tmp_path / "venv/bin/python", "-m", "pip", "--version"])
    assert str(tmp_path / "venv") in version.decode()


@pytest.mark.parametrize("python", ["3.11.2", "3.13.5"], ids=["Debian 12", "Debian 13"])
def test_every_pin_admits_debians_python(python):
    pins = (CHECKOUT / "constraints.txt").read_text().splitlines()
    needs = {
        each.name: each.metadata.get("Requires-Python", "")
        for each in importlib.metadata.distributions()
        if f"{each.name}=={each.version}" in pins
    }
    assert "paho-mqtt" in needs
    assert not [name for name, need in needs.items() if python not in SpecifierSet(need)]


@pytest.mark.skipif(not shutil.which("dpkg"), reason="needs Debian")
def test_a_cached_program_is_found_without_asking_apt(cache, monkeypatch):
    root = cache / f"mosquitto-{debian.SUITE}-{debian.native_architecture()}"
    loader = put(root / "usr/lib/any/ld-linux.so.1", "")
    monkeypatch.setattr(debian, "available", lambda: pytest.fail("apt takes half a second"))
    assert programs.debian_mosquitto()[0] == str(loader)
