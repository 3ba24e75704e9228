"""One kernel's code, run on other buffers."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tilegrad._lang import ir

Renamed = Mapping[ir.Buffer, ir.Buffer]


def rebound(kernel: ir.Kernel, renamed: Renamed) -> ir.Kernel:
    """The kernel on other buffers. It has no statements of its own until `body_of` is asked."""
    arguments = dict.fromkeys(_argument(each, renamed) for each in kernel.arguments)
    written = {renamed[each] for each in kernel.written}
    origin = kernel.origin or kernel
    return replace(kernel, body=[], arguments=arguments, written=written, origin=origin)


def body_of(kernel: ir.Kernel) -> list[ir.Statement]:
    if kernel.origin is None:
        return kernel.body
    renamed = dict(zip(kernel.origin.buffers, kernel.buffers, strict=True))
    return _statements(kernel.origin.body, renamed)


def _argument(argument: Any, renamed: Renamed) -> Any:
    """Of a kernel or of an instruction."""
    if isinstance(argument, ir.Register):
        return argument
    if isinstance(argument, ir.Buffer):
        return renamed.get(argument, argument)
    if isinstance(argument, tuple):
        return _argument(argument[0], renamed), argument[1]
    return argument.over(renamed[argument.buffer])


def _statements(body: list[ir.Statement], renamed: Renamed) -> list[ir.Statement]:
    return [_statement(each, renamed) for each in body]


def _statement(statement: ir.Statement, renamed: Renamed) -> ir.Statement:
    match statement:
        case ir.Load() | ir.Store() | ir.Prefetch():
            return replace(statement, buffer=_argument(statement.buffer, renamed))
        case ir.Assembly():
            return replace(statement, inputs=tuple(_argument(x, renamed) for x in statement.inputs))
        case ir.Loop():
            return replace(statement, body=_statements(statement.body, renamed))
        case ir.Branch(condition, body, otherwise):
            return ir.Branch(condition, _statements(body, renamed), _statements(otherwise, renamed))
    return statement
