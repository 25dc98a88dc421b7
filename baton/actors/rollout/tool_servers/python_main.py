"""Runs the file cell.py as a notebook runs a cell. This is the sandbox's main.py, so it cannot import Baton."""

import ast
import os
import sys
import types

FILE = "cell.py"


def main() -> None:
    module = types.ModuleType("__main__")  # so that the code's own functions can be pickled
    sys.modules["_cell"] = sys.modules["__main__"]
    sys.modules["__main__"] = module
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]  # what it printed survives a time-out
    os.dup2(1, 2)  # one stream keeps warnings and prints in their order
    try:
        with open(FILE, encoding="utf-8") as file:
            tree = compile(file.read(), FILE, "exec", ast.PyCF_ONLY_AST)
        assert isinstance(tree, ast.Module)
        last = tree.body[-1] if tree.body else None
        if isinstance(last, ast.Expr):
            tree.body.pop()
        exec(compile(tree, FILE, "exec"), vars(module))
        if isinstance(last, ast.Expr):
            sys.displayhook(eval(compile(ast.Expression(last.value), FILE, "eval"), vars(module)))
    except Exception as error:
        frames = error.__traceback__ and error.__traceback__.tb_next  # without this function's
        sys.stdout.flush()
        sys.__excepthook__(type(error), error.with_traceback(frames), frames)
        sys.exit(1)


if __name__ == "__main__":
    main()
