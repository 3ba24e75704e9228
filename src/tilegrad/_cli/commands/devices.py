"""`tilegrad devices`."""

from typing import Any

from tilegrad._backends import registry
from tilegrad._backends.interface import DeviceError
from tilegrad._cli import options
from tilegrad._cli.output import say, say_json, say_table


def devices(json: options.Json = False) -> None:
    """List the devices, and say why a kind is missing."""
    found: list[dict[str, Any]] = []
    for kind in registry.KINDS:
        try:
            described, available = registry.describe(kind), True
        except DeviceError as error:
            described, available = {kind: str(error)}, False
        for name, text in described.items():
            found.append({"name": name, "available": available, "description": text})
    best = registry.device("auto").name
    if json:
        say_json([{**each, "auto": each["name"] == best} for each in found])
        return
    states = {True: "ready", False: "missing"}
    rows = ((each["name"], states[each["available"]], each["description"]) for each in found)
    say_table(["Device", "State", "Details"], [], rows)
    say(f"\nauto chooses {best}")
