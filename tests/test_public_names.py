"""Whatever is public stays for good. To make a name public, add it to public_names.txt."""

import importlib
import pkgutil
from dataclasses import fields, is_dataclass
from pathlib import Path

import pytest

import tilegrad as tg

OBJECTS = {
    "Tensor": lambda: tg.Tensor,
    "Module": lambda: tg.nn.Module,
    "Optimizer": lambda: tg.optim.Optimizer,
    "a ragged batch": lambda: type(tg.ragged([[1]])),
    "a compiled function": lambda: type(tg.compile(print)),
    "a plan": lambda: type(tg.compile(tg.relu).plan(tg.ones(2))),
    "a launch": lambda: type(tg.compile(tg.relu).plan(tg.ones(2)).launches[0]),
    "fit's result": lambda: importlib.import_module("tilegrad._training.fit").Result,
}
SECTIONS = Path(__file__).with_name("public_names.txt").read_text().split("[")[1:]
PINNED = {title: set(names.split()) for title, names in (each.split("]") for each in SECTIONS)}


def public_names(title):
    if title not in OBJECTS:
        module = importlib.import_module(title)
        return {name for name in module.__all__ if hasattr(module, name)}
    kind = OBJECTS[title]()
    names = [each.name for each in fields(kind)] if is_dataclass(kind) else dir(kind)
    return {name for name in names if not name.startswith("_")}


def test_every_public_module_is_pinned():
    modules = {each.name for each in pkgutil.walk_packages(tg.__path__, "tilegrad.")}
    assert {"tilegrad", *(name for name in modules if "._" not in name), *OBJECTS} == PINNED.keys()


@pytest.mark.parametrize("title", PINNED)
def test_the_names_are_those_pinned(title):
    assert public_names(title) == PINNED[title]
