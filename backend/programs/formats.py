"""A summary as JSON, and as SARIF 2.1.0 for code scanning."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import Any
from urllib.parse import quote

from .summary import Entry, Summary


def as_json(summary: Summary, command_exit_code: int) -> dict[str, Any]:
    def listed(what: str) -> list[dict[str, Any]]:
        entries = (entry for entry in summary.entries.values() if entry.event.what == what)
        return [asdict(entry.event) | {"accepted": entry.is_accepted, "launches": entry.count} for entry in entries]

    return {
        "arch": summary.settings.arch,
        "command_exit_code": command_exit_code,
        **{what: summary.counts[what] for what in ("launched", "repeated", "checked", "compared", "saved")},
        "findings": listed("finding"),
        "differences": listed("difference"),
        "incomplete": listed("incomplete"),
        "inferred": sorted(summary.inferred),
    }


def as_sarif(summary: Summary, command_exit_code: int) -> dict[str, Any]:
    results = [_result(entry) for entry in summary.entries.values()]
    rules = [{"id": name} for name in sorted({result["ruleId"] for result in results})]
    invocation = {"executionSuccessful": command_exit_code == 0, "exitCode": command_exit_code}
    run = {"tool": {"driver": {"name": "lanewise", "rules": rules}}, "invocations": [invocation], "results": results}
    return {"version": "2.1.0", "runs": [run]}


def _result(entry: Entry) -> dict[str, Any]:
    event = entry.event
    places = [(file, line) for file, line in reversed(event.places) if file] + ([event.host] if event.host else [])
    locations = [_location(*place) for place in dict.fromkeys(places)]
    return {
        "ruleId": event.kind or event.what,
        "level": "warning" if event.what == "incomplete" else "error",
        "message": {"text": str(event).replace("{", "{{").replace("}", "}}")},  # braces would be placeholders
        "locations": locations[:1],
        "relatedLocations": locations[1:],
        "suppressions": [{"kind": "external"}] if entry.is_accepted else [],
    }


def _location(file: str, line: int) -> dict[str, Any]:
    """Relative to the working directory where possible, which code scanning takes for the repository."""
    path = Path(file).absolute()
    uri = quote(path.relative_to(Path.cwd()).as_posix()) if path.is_relative_to(Path.cwd()) else path.as_uri()
    return {"physicalLocation": {"artifactLocation": {"uri": uri}, "region": {"startLine": max(line, 1)}}}
