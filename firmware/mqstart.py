"""Starts a deployed app as MicroPython starts a board's own files: boot.py, then main.py."""

import gc
import sys

import uos  # A name with the u is not looked for on flash first.

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

settings_folder = ""
"""Where node.json and the certificates are, with a final slash."""
app_failed = False
app_has_rtc = False
"""It writes to RTC memory itself, so mqnode keeps out of that."""
info: "dict[str, object]" = {}
"""For the node's topic of that name."""

_heap_anchor: object = None


def prepare(
    app: str,
    entries: "tuple[str, ...]",
    path: "tuple[str, ...]" = (),
    settings: str = "",
    placed: str = "",
    node: bool = False,
    tap: bool = False,
    loan: bool = False,
    rtc: bool = False,
    built_in: "tuple[str, ...]" = (),
    own: "tuple[str, ...]" = (),
    roots: "tuple[str, ...]" = (),
    version: str = "",
) -> "Callable[[], object]":
    """Returns what starts the app, so that this code is off the heap by then.

    `path` has the app's further folders of modules; `placed` names its set of data files.
    `built_in` are modules that the app takes from the image, and `own` those that it replaces.
    `roots` are the certificates of a node that uses TLS.
    """
    global settings_folder, app_has_rtc, _heap_anchor
    app_has_rtc = rtc
    ours = uos.listdir("mqrig")
    if version:
        info["version"] = version
        if "update.json" in ours and __import__("mqtrial").boot(info, ours):
            return bool  # Does nothing.
    root = uos.getcwd().rstrip("/") + "/"
    app = root + app
    settings_folder = root + settings + "/"
    library = sys.path[0] = root + sys.path[0]
    boards_own = ["", "/lib"]
    image = [folder for folder in sys.path[1:] if folder not in boards_own]
    if loan:
        __import__("mqloan").hide_own_files()
    obstacle = None
    try:
        _place_data(placed, uos.listdir("mqrig") if loan else ours)
    except OSError as error:  # As the app's crash, it is reported, and an update can still come.
        obstacle = error
    del ours
    if roots and sys.platform == "esp32":  # Now, since loading mqnode may make the heap double.
        sys.path[:] = [library + "/mqnode"] + image
        _heap_anchor = __import__("heap").shape([settings_folder + name for name in roots])
        del sys.modules["heap"]
    sys.path[:] = image
    _import_from_image(built_in)
    first = [library, app] if node or tap else [app]  # Each entry makes every import dearer.
    sys.path[:] = first + image + [app + "/" + folder for folder in path] + boards_own
    if tap:
        if node:
            __import__("mqnode")  # It takes the real `socket`.
        __import__("mqtap").install(settings_folder)
    run = _runner(app, list(entries), own, obstacle)
    launch = __import__("mqnode").launch if node else _run_as_a_board_does
    # Now, or a stale word on the stack, under the app's frames, may keep 8 kB of that import.
    gc.collect()
    for name in list(globals()):
        if callable(globals()[name]) and name != "_run_sources":
            del globals()[name]
    return lambda: launch(run)


def _run_as_a_board_does(run: "Callable[[], None]") -> None:
    """Left to MicroPython, a traceback would start in a main.py that is not the user's."""
    global app_failed
    print("mqrig: starting the app")  # All that a deploy will hear of a quiet one.
    try:
        run()
    except (Exception, KeyboardInterrupt) as error:
        app_failed = True
        text = __import__("uio").StringIO()
        sys.print_exception(error, text)
        lines = text.getvalue().split("\n")[:-1]
        ours = '(  File "mqstart.py)(  File "mqloan.py")(  File "mqmarks.py)'
        print("\n".join(line for line in lines if "(%s)" % line[:18] not in ours))


def _import_from_image(names: "tuple[str, ...]") -> None:
    """Spares the app a search of the flash for each, unless a file on the board may extend one."""
    files = [name.split(".")[0] for name in uos.listdir()] if names else []
    for name in names:
        if name not in files and "lib" not in files:
            sys.modules[name] = __import__(name)


def _place_data(placed: str, ours: "list[str]") -> None:
    records = [name for name in ours if name.startswith("placed-")]
    if records != ([placed] if placed else []):
        __import__("mqplace").place(placed)
        del sys.modules["mqplace"]


def _runner(folder: str, entries: "list[str]", own: "tuple[str, ...]", obstacle: "Any") -> "Any":
    """It runs files as `__main__`, each with the names that the one before it left."""
    posers = [_Poser(folder, entries) for each in entries if each.endswith(".mpy")]

    def run() -> None:
        if obstacle:
            raise obstacle
        for name in list(sys.modules):  # The library or a trial has imported the image's.
            if name.split(".")[0] in own:
                del sys.modules[name]
        repl = __import__("__main__").__dict__
        try:
            while posers:
                uos.mount(posers.pop(), folder)
                sys.path.insert(0, folder)
                __import__("mqmain")  # The file's own name may be taken, or have a dot in it.
            _run_sources(folder, entries)
        finally:
            repl.update(__import__("__main__").__dict__)

    return run


class _Poser:
    """Only `import` runs bytecode, and in a new module.

    That module exists by the time its file is opened, so this object poses as the app's folder
    until then, and fills the module in.
    """

    def __init__(self, folder: str, entries: "list[str]") -> None:
        self.folder, self.entries = folder, entries

    def mount(self, *_: bool) -> None:
        pass

    umount = mount

    def stat(self, path: str) -> "tuple[int, ...]":
        if not path.endswith(".mpy"):
            raise OSError
        return (0x8000,) + (0,) * 9

    def open(self, path: str, mode: str) -> "Any":
        uos.umount(self.folder)
        sys.path.pop(0)
        sys.modules["mqmain"].__dict__.update(__import__("__main__").__dict__)
        sys.modules["__main__"] = sys.modules.pop("mqmain")
        _run_sources(self.folder, self.entries)
        return open(self.folder + "/" + self.entries.pop(0), mode)


def _run_sources(folder: str, entries: "list[str]") -> None:
    names = __import__("__main__").__dict__
    while entries and entries[0].endswith(".py"):
        names["__file__"] = folder + "/" + entries[0]
        with open(names["__file__"], "rb") as file:
            code = compile(file.read(), entries.pop(0), "exec")
        exec(code, names)
