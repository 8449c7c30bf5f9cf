import pytest

from mqrig.project.app import read_app
from mqrig.project.bundle import Bundle
from support.desk_fixtures import desk, impatient, own_folders, terminal  # noqa: F401


@pytest.fixture
def stocked(desk):  # noqa: F811
    """A board that has only the library, as after a deploy that broke off. That is most files."""
    board = desk.board()
    for name, content in Bundle(read_app(desk.app)).files().items():
        if name.startswith("mqrig/library-"):
            (board.flash / name).parent.mkdir(parents=True, exist_ok=True)
            (board.flash / name).write_bytes(content)
    return board
