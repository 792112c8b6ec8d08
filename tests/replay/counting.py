"""Tell whether a compiled function's Python ran, by the one effect that a replay leaves out."""

import contextlib
import io

import regent


def counted(function, **options):
    """`function` compiled, with a list that grows whenever its body runs."""
    runs = []

    def body(*args, **kwargs):
        print("ran")
        return function(*args, **kwargs)

    compiled = regent.compile(body, **options)

    def call(*args, **kwargs):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            result = compiled(*args, **kwargs)
        runs.extend(printed.getvalue().split())
        return result

    call.explain = compiled.explain
    return call, runs
