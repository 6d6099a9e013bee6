"""Records the values that a condition looked at, for the message of a wait that gives up."""

import inspect
import sys
import textwrap
from pathlib import Path

_LONGEST_VALUE = 8000
_COMPREHENSIONS = ("<genexpr>", "<listcomp>", "<setcomp>", "<dictcomp>")


class Trace:
    """While entered, watches what the frame `caller` calls: its variables, and the results of its calls."""

    def __init__(self, caller):
        self._caller, self._seen = caller, {}

    def __enter__(self):
        self._previous = sys.gettrace()
        sys.settrace(self._on_call)
        return self

    def __exit__(self, *_):
        sys.settrace(self._previous)

    def __str__(self):
        # A message of many lines is often both a call's result and a variable, and is shown once.
        lines = {value if "\n" in value else name: f"{name} {value}" for name, value in self._seen.items()}
        return textwrap.indent("\n".join(lines.values()), "  ")

    def _on_call(self, frame, *_):
        if frame.f_code.co_name in _COMPREHENSIONS:
            return None
        if self._is_condition(frame):
            return self._in_condition
        parent = frame.f_back
        while parent and parent.f_code.co_name in _COMPREHENSIONS:
            parent = parent.f_back
        return self._in_callee if parent and self._is_condition(parent) else None

    def _is_condition(self, frame):
        return frame.f_back is self._caller and frame.f_code.co_filename not in (__file__, inspect.__file__)

    def _in_condition(self, frame, event, argument):
        if event == "exception" and not issubclass(argument[0], StopIteration | StopAsyncIteration):
            self._seen["an exception:"] = _text(argument[1])
        elif event == "return":
            self._note_variables(frame.f_locals, frame.f_code)
        return self._in_condition

    def _in_callee(self, frame, event, argument):
        # A coroutine also "returns" at each suspension. Its real result comes last, and so stays.
        if event == "return" and argument is not None:
            self._seen[f"{frame.f_code.co_qualname} gave"] = _text(argument)
        return self._in_callee

    def _note_variables(self, variables, code):
        for name, value in variables.items():
            if inspect.isfunction(value):
                self._seen[f"{name} is"] = describe(value)
                for inner, closed_over in inspect.getclosurevars(value).nonlocals.items():
                    self._note(inner, closed_over, value.__code__)
            else:
                self._note(name, value, code)

    def _note(self, name, value, code):
        if type(value).__repr__ is not object.__repr__ or type(value).__str__ is not object.__str__:
            self._seen[f"{name} ="] = _text(value)
            return
        # An object that cannot print itself is shown by the attributes that the code names.
        for attribute, held in getattr(value, "__dict__", {}).items():
            if attribute in code.co_names:
                self._seen[f"{name}.{attribute} ="] = _text(held)


def describe(function):
    """A function's place and source."""
    try:
        lines, number = inspect.getsourcelines(function)
    except (OSError, TypeError):
        return repr(function)
    source = textwrap.indent(textwrap.dedent("".join(lines)).rstrip(), "    ")
    return f"{Path(inspect.getfile(function)).name}:{number}\n{source}"


def _text(value):
    text = repr(value).strip()
    half = _LONGEST_VALUE // 2
    return text if len(text) <= _LONGEST_VALUE else f"{text[:half]} … {text[-half:]}"
