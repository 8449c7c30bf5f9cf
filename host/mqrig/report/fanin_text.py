"""A fan-in run in plain words, for the terminal and the page alike."""

from mqrig.backend.load.fanin import STOCK_QUEUE, FaninReport
from mqrig.backend.load.scenarios import Account
from mqrig.report.wording import Wording

_WORDS = Wording("report/fanin.toml")


def lines(name: str, report: FaninReport) -> list[str]:
    """One of the texts in fanin.toml."""
    remedies = _WORDS.table["remedies"]
    return _WORDS.lines(name, report=report, remedies=remedies, stock_queue=STOCK_QUEUE)


def account_lines(account: Account) -> list[str]:
    return _WORDS.lines("account", **dict(account))
