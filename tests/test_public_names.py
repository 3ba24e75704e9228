"""Whatever is public stays for good. To make a name public, add it to public_names.txt."""

import importlib
import inspect
import pkgutil
from dataclasses import fields, is_dataclass
from pathlib import Path

import pytest
import typer

import tilegrad as tg
from tilegrad._cli import app

OBJECTS = {
    "Tensor": lambda: tg.Tensor,
    "Module": lambda: tg.nn.Module,
    "Optimizer": lambda: tg.optim.Optimizer([tg.nn.Parameter(tg.ones(1))], {}),
    "a ragged batch": lambda: type(tg.ragged([[1]])),
    "a compiled function": lambda: type(tg.compile(print)),
    "a plan": lambda: type(tg.compile(tg.relu).plan(tg.ones(2))),
    "a launch": lambda: type(tg.compile(tg.relu).plan(tg.ones(2)).launches[0]),
    "fit's result": lambda: importlib.import_module("tilegrad._training.fit").Result,
    "images": lambda: tg.data.Images,
    "rows": lambda: importlib.import_module("tilegrad.data._tables.rows").Rows,
}
COMMAND = typer.main.get_command(app)
COMMANDS = {"$ tilegrad": COMMAND} | {f"$ tilegrad {k}": x for k, x in COMMAND.commands.items()}
FUNCTIONS = {"fit()": tg.fit, "data.load()": tg.data.load, "models.build()": tg.models.build}
SECTIONS = Path(__file__).with_name("public_names.txt").read_text().split("[")[1:]
PINNED = {title: set(names.split()) for title, names in (each.split("]") for each in SECTIONS)}


def public_names(title):
    if title in COMMANDS:
        spellings = (name for x in COMMANDS[title].params for name in x.opts + x.secondary_opts)
        return {name for name in spellings if name.startswith("-")}
    if title in FUNCTIONS:
        return set(inspect.signature(FUNCTIONS[title]).parameters)
    if title not in OBJECTS:
        module = importlib.import_module(title)
        return {name for name in module.__all__ if hasattr(module, name)}
    kind = OBJECTS[title]()
    names = dir(kind) + ([each.name for each in fields(kind)] if is_dataclass(kind) else [])
    return {name for name in names if not name.startswith("_")}


def test_every_public_module_is_pinned():
    modules = {each.name for each in pkgutil.walk_packages(tg.__path__, "tilegrad.")}
    modules = {"tilegrad", *(name for name in modules if "._" not in name)}
    assert {*modules, *OBJECTS, *COMMANDS, *FUNCTIONS} == PINNED.keys()


@pytest.mark.parametrize("title", PINNED)
def test_the_names_are_those_pinned(title):
    assert public_names(title) == PINNED[title]
