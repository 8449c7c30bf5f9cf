"""Error numbers as an ESP32 has them. They are newlib's, where the unix port has the host's."""

import builtins
import errno

EBADF, EAGAIN, ENOMEM, ENODEV, EINVAL, ECONNRESET = 9, 11, 12, 19, 22, 104
ECONNABORTED, ETIMEDOUT, EHOSTUNREACH, EINPROGRESS = 113, 116, 118, 119
NUMBERS = {
    "EPERM": 1,
    "ENOENT": 2,
    "EIO": 5,
    "EBADF": EBADF,
    "EAGAIN": EAGAIN,
    "ENOMEM": ENOMEM,
    "EACCES": 13,
    "EEXIST": 17,
    "ENODEV": ENODEV,
    "EISDIR": 21,
    "EINVAL": EINVAL,
    "EOPNOTSUPP": 95,
    "ECONNRESET": ECONNRESET,
    "ENOBUFS": 105,
    "ECONNREFUSED": 111,
    "EADDRINUSE": 112,
    "ECONNABORTED": ECONNABORTED,
    "ETIMEDOUT": ETIMEDOUT,
    "EHOSTUNREACH": EHOSTUNREACH,
    "EINPROGRESS": EINPROGRESS,
    "EALREADY": 120,
    "ENOTCONN": 128,
}
NAMES = {number: name for name, number in NUMBERS.items()}

_BROKEN_PIPE = 32
_FROM_HOST = {getattr(errno, name): number for name, number in NUMBERS.items()}
_FROM_HOST[errno.ECONNREFUSED] = _FROM_HOST[_BROKEN_PIPE] = ECONNRESET  # As lwIP has them.


class OSError(builtins.OSError):
    """The built-in one would print the host's name for the number."""

    def __str__(self) -> str:
        return "[Errno %d] %s" % (self.args[0], NAMES[self.args[0]])


def error(number: int) -> builtins.OSError:
    name = NAMES.get(number)
    return (OSError if name and errno.errorcode.get(number) != name else builtins.OSError)(number)


def whole(value: int) -> int:
    """For an argument that a board takes in C."""
    if not isinstance(value, int):
        raise TypeError("can't convert %s to int" % type(value).__name__)
    return value


def from_host(failure: "builtins.OSError") -> builtins.OSError:
    return error(_FROM_HOST.get(failure.args[0], failure.args[0]))
