"""mip packages, from an index on loopback."""

import hashlib
import json
import random
import shutil
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from mqrig.boards.virtual import VirtualBoard
from mqrig.errors import RigError, UsageError
from mqrig.project import board_json
from mqrig.project.app import read_app
from mqrig.project.bundle import Bundle
from mqrig.util import programs
from support.provision import write


class Index(HTTPServer):
    def __init__(self):
        self.files = files = {}

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                self.send_response(200 if self.path in files else 404)
                self.end_headers()
                self.wfile.write(files.get(self.path, "").encode())

        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"

    def publish(self, name, version, files, deps=()):
        hashes = {
            path: hashlib.sha256(text.encode()).hexdigest()[:8] for path, text in files.items()
        }
        self.files |= {f"/file/{start[:2]}/{start}": files[path] for path, start in hashes.items()}
        entry = json.dumps({"v": 1, "version": version, "hashes": [*hashes.items()], "deps": deps})
        self.files |= {f"/package/py/{name}/{each}.json": entry for each in (version, "latest")}


@pytest.fixture
def index(tmp_path, monkeypatch):
    (tmp_path / "cache").mkdir()
    monkeypatch.setattr("mqrig.project.packages.cache_dir", lambda: tmp_path / "cache")
    with Index() as index:
        threading.Thread(target=index.serve_forever, args=[0.01]).start()
        index.publish("bus", "1.0", {"bus/__init__.py": "N = 1"}, [["sensor", "latest"]])
        index.publish("sensor", "1.0", {"sensor.py": "from bus import N"}, [["bus", "latest"]])
        yield index
        index.shutdown()


def project(tmp_path, index, lines, main="import sensor"):
    listed = f"\ufeff--index {index.url}/\r\n\r\n{lines}  # why\r\n"
    return write(tmp_path / "app", {"main.py": main, "mip.txt": listed})


def test_packages_run_on_the_board(tmp_path, index):
    index.files["/own/package.json"] = json.dumps({"urls": [["own.py", "src/own.py"]]})
    index.files |= {"/own/src/own.py": "N = 2", "/one.py": "N = 3"}
    main = "import sensor, own, one\nprint('got', sensor.N, own.N, one.N)"
    app = read_app(project(tmp_path, index, f"sensor\n{index.url}/own\n{index.url}/one.py", main))
    assert not app.missing_imports
    with VirtualBoard() as board:
        Bundle(app).write_to(board.flash)
        board.restore_power()
        board.log.wait_for("got 1 2 3")


@pytest.mark.parametrize(
    "text",
    [
        '{"urls": [["a.py", "a.py"],], "version": "1.0",}',
        '{"urls" [["a.py" "a.py"]] "version": 1.0 "note": "two\nlines \\d, ]"}',
        '{"urls": [["a.py", "a.py"}], "deps": [["bus", 1.0]], "build": 007]',
    ],
)
def test_a_package_json_that_a_board_reads_is_taken(tmp_path, index, text):
    index.files |= {"/package.json": text, "/a.py": "N = 1"}
    assert read_app(project(tmp_path, index, f"{index.url}/")).files["lib/a.py"] == b"N = 1"


def test_json_is_read_as_micropython_reads_it():
    pieces = ["[", "]", "}", ",", ":", '{"k" 1]', '"a, ]"', r'"\q\n\""', "-01", "2.", "x"]
    draw = random.Random(1)
    texts = ["[" + " ".join(draw.choices(pieces, k=draw.randrange(7))) + "]" for _ in range(1500)]
    script = f"""
import json
for text in {texts!r}:
    try:
        print(json.dumps(json.loads(text)))
    except ValueError:
        print("null")
"""
    lines = subprocess.check_output([*programs.micropython(), "-c", script]).splitlines()
    read = {text: line for text, line in zip(texts, lines, strict=True) if line != b"null"}
    assert len(read) > 300
    for text, line in read.items():
        assert board_json.loads(text) == json.loads(line), text


def test_a_package_stays_as_it_was_pinned(tmp_path, index):
    folder = project(tmp_path, index, "sensor")
    pinned = read_app(folder).files
    index.publish("sensor", "2.0", {"sensor.py": "N = 2"})
    shutil.rmtree(tmp_path / "cache/mip")
    assert read_app(folder).files == pinned
    for copy in (tmp_path / "cache/mip").iterdir():
        copy.write_text("rotten")
    assert read_app(folder).files == pinned
    assert read_app(project(tmp_path, index, "sensor@2.0")).files["lib/sensor.py"] == b"N = 2"

    index.files.clear()  # The cache will do.
    assert read_app(folder).files["lib/sensor.py"] == b"N = 2"


def test_a_lock_of_a_newer_mqrig_is_refused_untouched(tmp_path, index):
    folder = write(project(tmp_path, index, "sensor"), {"mip.lock": '{"format": 2}'})
    with pytest.raises(UsageError, match="from a newer mqrig"):
        read_app(folder)
    assert (folder / "mip.lock").read_text() == '{"format": 2}'


def test_a_file_that_is_not_the_pinned_one_is_refused(tmp_path, index):
    index.files["/one.py"] = "N = 1"
    folder = project(tmp_path, index, f"{index.url}/one.py")
    read_app(folder)
    index.files["/one.py"] = "N = 666"
    shutil.rmtree(tmp_path / "cache/mip")
    with pytest.raises(RigError, match=r"not the pinned one.*delete mip\.lock"):
        read_app(folder)


@pytest.mark.parametrize(
    ("line", "error", "message"),
    [
        ("sensr", UsageError, "there is no .*sensr.*check the name"),
        ("sensor == 1", UsageError, "mip.txt:3: write NAME"),
        ("escape", RigError, "not a path inside lib/"),
        ("short", UsageError, "github:a names no package"),
        ("local", RigError, "cannot download file:"),
        ("garbled", RigError, "cannot download http:"),
        ("nameless", RigError, "not a path inside lib/"),
        ("other-kind", RigError, "not a mip package"),
        ("sensor\nother", UsageError, "two versions of sensor.py"),
    ],
)
def test_a_bad_list_is_refused_and_pins_nothing(tmp_path, index, line, error, message):
    odd = {
        "short": {"urls": [["a.py", "github:a"]]},
        "local": {"urls": [["a.py", "file:///etc/hostname"]]},
        "garbled": {"urls": [["a.py", "http://127.0.0.1..:1/a.py"]]},
        "nameless": {"deps": [[f"{index.url}/\0.py", None]]},
    }
    index.files |= {f"/package/py/{name}/latest.json": json.dumps(odd[name]) for name in odd}
    index.files |= {"/%00.py": "", "/package/py/other-kind/latest.json": '{"error": "try later"}'}
    index.publish("escape", "1", {"../main.py": ""})
    index.publish("other", "1", {"sensor.py": ""})
    with pytest.raises(error, match=message):
        read_app(project(tmp_path, index, line))
    assert not (tmp_path / "app/mip.lock").exists()
