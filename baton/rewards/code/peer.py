"""Calls between the tests' process and the solution's, one JSON line each.

Plain values are copied. Any other object stays where it is, and the other side gets a `Remote` that stands for it.
A side that waits for an answer serves the other's requests meanwhile, so a solution can call a test's callback.
"""

from __future__ import annotations

import builtins
import io
import json
import operator
import os
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any, NoReturn

from baton.rewards.code.values import decode, encode

TESTS_MODULE = "test_solution"
_MAX_LINE = 64 << 20
_UNARY = (len, bool, str, repr, iter, next, abs, hash)
_WITH_KEY = ("getitem", "setitem", "delitem")
_BETWEEN_OBJECTS = ("eq", "lt", "le", "gt", "ge", "add", "sub", "mul", "truediv", "matmul", "and", "or")
_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{function.__name__: function for function in (*_UNARY, getattr, setattr, isinstance)},
    **{name: getattr(operator, f"__{name}__") for name in (*_WITH_KEY, *_BETWEEN_OBJECTS, "neg", "call")},
}


class Gone(BaseException):
    """The other side has ended or sent nonsense. It is no Exception, so a test that expects one does not pass by it."""


class Remote:
    """An object in the other process. It never equals a plain value, so it is never shown an expected answer."""

    _peer: Peer
    _number: int

    def __init__(self, peer: Peer, number: int) -> None:
        vars(self).update(_peer=peer, _number=number)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") and name.endswith("_") and name != "__name__":
            raise AttributeError(name)  # libraries probe for hooks such as __array__, and would obey them
        return self._peer.ask("getattr", self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._peer.ask("setattr", self, name, value)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._peer.ask("call", self, *args, **kwargs)

    def __instancecheck__(self, value: Any) -> bool:
        return isinstance(value, Remote) and bool(self._peer.ask("isinstance", value, self))

    def __enter__(self) -> Any:
        return self._peer.ask("getattr", self, "__enter__")()

    def __exit__(self, kind: type | None, *_: object) -> None:
        """The object is not told of an error, and cannot suppress a failed assertion."""
        self._peer.ask("getattr", self, "__exit__")(None, None, None)


def _forward(name: str) -> Callable[..., Any]:
    def method(self: Remote, *args: Any) -> Any:
        if name in _BETWEEN_OBJECTS and not isinstance(args[0], Remote):
            return NotImplemented
        return self._peer.ask(name, self, *args)

    return method


for _name in (*(function.__name__ for function in _UNARY), *_WITH_KEY, *_BETWEEN_OBJECTS, "neg"):
    setattr(Remote, f"__{_name}__", _forward(_name))


class Peer:
    """One end of the connection. The tests' end is `guarded`: it lets the other reach only what a test handed over."""

    def __init__(self, guarded: bool) -> None:
        descriptor = int(os.environ["CHANNEL_FD"])
        self._reader = open(descriptor, "rb")  # noqa: SIM115
        self._writer = open(descriptor, "wb", closefd=False)  # noqa: SIM115
        self._guarded = guarded
        self._objects: dict[int, Any] = {}  # those that the other side has a Remote for
        self._numbers: dict[int, int] = {}  # by id
        self._remotes: dict[int, Any] = {}
        self.is_gone = False

    def ask(self, operation: str, /, *args: Any, **kwargs: Any) -> Any:
        sent = [*args, *kwargs.values()]
        self._send("ask", operation, args, kwargs)
        kind, *fields = self.receive()
        try:
            value, changes, printed = fields
            print(printed, end="")  # for a test that captures it
            for place, changed in changes.items():
                _overwrite(sent[place], changed)
            if kind == "raised":
                error_type, error_args = value
                # One that escapes from a call inside `map` would quietly end a test's loop.
                is_stray_stop = issubclass(error_type, StopIteration) and operation != "next"
                value = RuntimeError("StopIteration") if is_stray_stop else error_type(*error_args)
                assert isinstance(value, Exception)
        except Exception:
            self._give_up()
        if kind == "raised":
            raise value
        return value

    def offer(self, value: Any) -> None:
        """Sends the first message, which the other side gets from `receive`."""
        self._send("offer", value)

    def receive(self) -> list[Any]:
        """Serves requests until something else arrives."""
        while not self.is_gone:
            try:
                message = list(decode(json.loads(self._reader.readline(_MAX_LINE)), self._decode_object))
                if message[0] != "ask":
                    return message
                _, operation, args, kwargs = message
                self._serve(operation, args, kwargs)
            except Exception:
                break
        self._give_up()

    def _serve(self, operation: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._guarded and not self._may(operation, args):
            self._send("raised", (AttributeError, ("A solution cannot reach this.",)), {}, "")
            return
        given = [*args, *kwargs.values()]
        before = {place: self._encode(value) for place, value in enumerate(given) if _is_mutable(value)}
        printed = io.StringIO()
        try:
            with redirect_stdout(sys.stdout if self._guarded else printed):  # what the tests print stays with them
                kind, value = "returned", _OPERATIONS[operation](*args, **kwargs)
        except Exception as error:
            # Some of the built-in errors take fixed arguments, so they travel as their base.
            error_type = UnicodeError if isinstance(error, UnicodeError) else type(error)
            is_plain = error_type is type(error) and not isinstance(error, OSError)
            kind, value = "raised", (error_type, error.args if is_plain and len(error.args) < 2 else (str(error),))
        changes = {place: given[place] for place in before if self._encode(given[place]) != before[place]}
        self._send(kind, value, changes, printed.getvalue())

    def _may(self, operation: str, args: tuple[Any, ...]) -> bool:
        """A generator's attributes lead to the tests' variables, so only the tests' own classes show theirs."""
        if id(args[0]) not in self._numbers:
            return False
        if operation in ("getattr", "setattr"):
            return type(args[0]).__module__ == TESTS_MODULE and not args[1].startswith("_")
        return True

    def _send(self, *message: Any) -> None:
        line = json.dumps(self._encode(message)).encode() + b"\n"
        try:
            self._writer.write(line)
            self._writer.flush()
        except OSError:
            self._give_up()

    def _give_up(self) -> NoReturn:
        self.is_gone = True
        raise Gone

    def _encode(self, value: Any) -> Any:
        return encode(value, self._encode_object)

    def _encode_object(self, value: Any) -> list[Any]:
        if isinstance(value, Remote):
            return ["yours", value._number]
        if isinstance(value, type) and (issubclass(value, Exception) or value in _PLAIN_TYPES.values()):
            if value.__module__ == "builtins":
                return ["builtin", value.__name__]
            for number, remote in self._remotes.items():
                if remote is value:
                    return ["yours", number]
            base = next(base for base in value.__mro__[1:] if issubclass(base, Exception))
            return ["error", self._keep(value), value.__name__, self._encode(base)]
        return ["mine", self._keep(value)]

    def _keep(self, value: Any) -> int:
        number = self._numbers.setdefault(id(value), len(self._numbers))
        self._objects[number] = value
        return number

    def _decode_object(self, data: list[Any]) -> Any:
        match data:
            case ["yours", number]:
                return self._objects[number]
            case ["mine", int(number)]:
                return self._remotes.setdefault(number, Remote(self, number))
            case ["builtin", name] if name in _PLAIN_TYPES or issubclass(getattr(builtins, name), Exception):
                return getattr(builtins, name)
            case ["error", int(number), str(name), base]:  # `except` needs a real class, so it gets an empty twin
                base = self._decode_object(base)
                if issubclass(base, Exception):
                    return self._remotes.setdefault(number, type(name, (base,), {}))
        raise ValueError("Not an encoded value.")


_PLAIN_TYPES = {kind.__name__: kind for kind in (bool, int, float, complex, str, bytes, list, tuple, set, dict)}


def _is_mutable(value: Any) -> bool:
    return isinstance(value, list | dict | set | bytearray)


def _overwrite(original: Any, changed: Any) -> None:
    """Repeats on this side what a call did to its argument, as a sort in place does."""
    if not _is_mutable(original):
        raise ValueError("Not an argument that can change.")
    original.clear()
    (original.update if isinstance(original, dict | set) else original.extend)(changed)
