"""`mqrig deploy`"""

from mqrig.cli.options import App, Config
from mqrig.cli.provision import All, Csv, Ports, Timeout, provision


def command(
    port: Ports = None,
    app: App = None,
    config: Config = None,
    every: All = False,
    csv: Csv = None,
    timeout: Timeout = 60,
) -> None:
    """Copy what changed of library, app and settings to a board that runs MicroPython.

    The board keeps its old app until the new one is complete.

    Example: mqrig deploy --app greenhouse/
    """
    provision(port, every, app, config, None, csv, timeout)
