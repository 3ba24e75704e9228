"""`tilegrad check`."""

from dataclasses import asdict

from typer import Exit

from tilegrad._backends import registry
from tilegrad._cli import options
from tilegrad._cli.output import messages, note, say, say_json
from tilegrad._diagnostics import check as checking
from tilegrad._diagnostics.self_test import cases


def _line(result: checking.CaseResult) -> str:
    error = "-" if result.error is None else f"{result.error:.1e}"
    line = f"{result.family:32}{error:>8}{result.tolerance:9.0e}  "
    line += "ok" if result.passed else "FAILED"
    return f"{line}: {result.problem}" if result.problem else line


def check(device: options.Device = "auto", json: options.Json = False) -> None:
    """Verify each family of kernels on a device, and print a report for a bug tracker."""
    opened = registry.device(device)
    facts = checking.environment(opened)
    show = note if json else say  # Line by line, so that a driver's crash leaves what came before.
    for name, fact in facts.items():
        text = ", ".join(f"{k} {v}" for k, v in fact.items()) if isinstance(fact, dict) else fact
        show(f"{name.replace('_', ' ').capitalize() + ':':16}{text}")
    show(f"\n{'Family':32}{'Error':>8}{'Limit':>9}  Verdict")
    results = []
    pending = checking.check(opened, chosen := cases(opened))
    for _ in chosen:
        with messages.status("Compiling and running"):
            results.append(next(pending))
        show(_line(results[-1]))
    failed = sum(not each.passed for each in results)
    show(f"\n{len(results) - failed} of {len(results)} families passed")
    if json:
        say_json({**facts, "families": [asdict(each) for each in results], "passed": not failed})
    if failed:
        raise Exit(1)
