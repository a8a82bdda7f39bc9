"""What came of a program's launches: counted, printed as it comes, and written for CI."""

from __future__ import annotations

import re
import sys
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from .accepted import Accepted
from .events import LaunchEvent, What
from .settings import Settings

# What differs between two examples of one cause: offsets, sizes, threads, streams, and the copies that unrolling makes.
_PARTICULARS = re.compile(r"\+\d+|\([\d,]+ bytes|by CTA.*|stream \d+|\(PTX line.*")
_RULES_SHOWN = 8


@dataclass
class Entry:
    """The first of the events with one cause."""

    event: LaunchEvent
    is_accepted: bool
    count: int = 0


class Summary:
    """It is true if there is nothing to report, so `assert summary` means what it says."""

    def __init__(self, settings: Settings, accepted: Sequence[Accepted] = ()) -> None:
        self.settings, self.accepted = settings, accepted
        self.counts: Counter[What] = Counter()
        self.entries: dict[Hashable, Entry] = {}
        self.inferred: set[str] = set()  # the spellings and special registers whose results are

    def add(self, event: LaunchEvent, quietly: bool = False) -> None:
        self.counts[event.what] += 1
        if event.what == "inferred":
            self.inferred.add(event.message)
        if not event.message or event.what == "inferred":
            return
        in_source = event.places and all(file for file, _ in event.places)
        # Without source lines only the host's line tells two kernels of one name apart.
        cause = (
            frozenset(map(frozenset, (event.places, *event.alike)))
            if in_source
            else (event.kernel, event.places, event.host)
        )
        key = event.what, event.kind, cause, _PARTICULARS.sub("", event.message) if event.spans_launches else ""
        if key not in self.entries:
            pairs = (event.places, *event.alike)
            is_accepted = all(any(line.covers(event.kind, places) for line in self.accepted) for places in pairs)
            self.entries[key] = Entry(event, is_accepted)
            if not (quietly or self.entries[key].is_accepted):
                print(event, file=sys.stderr, flush=True)
        self.entries[key].count += 1

    def open(self, what: What) -> list[LaunchEvent]:
        return [entry.event for entry in self.entries.values() if entry.event.what == what and not entry.is_accepted]

    @property
    def findings(self) -> list[LaunchEvent]:
        return self.open("finding")

    @property
    def exit_code(self) -> int:
        return 1 if self.findings or self.open("difference") else 3 if self.open("incomplete") else 0

    def __bool__(self) -> bool:
        return self.exit_code == 0

    def __repr__(self) -> str:
        counts, settings = self.counts, self.settings
        launches = _counted(counts["launched"] + counts["repeated"], "launch", "launches")
        parts = [f"{launches} on a simulated {settings.arch}"]
        if counts["repeated"]:
            parts.append(f"{counts['repeated']:,} known from an earlier one")
        if settings.check or counts["checked"]:
            accepted = sum(entry.is_accepted for entry in self.entries.values())
            found = _counted(len(self.findings), "finding", "findings") + f" and {accepted} accepted" * bool(accepted)
            parts.append(f"{counts['checked']:,} checked, with {found}")
        if settings.diff or counts["compared"]:
            parts.append(f"{counts['compared']:,} compared with the card, of which {counts['difference']:,} differed")
        if settings.save:
            parts.append(f"{counts['saved']:,} saved in {settings.save}")
        if counts["incomplete"]:
            parts.append(f"{counts['incomplete']:,} incomplete")
        events = (entry.event for entry in self.entries.values())
        found_at = [(event.kind, places) for event in events for places in (event.places, *event.alike)]
        unused = [line for line in self.accepted if not any(line.covers(*each) for each in found_at)]
        lines = [f"nothing matched {line}" for line in unused]
        if rules := sorted(self.inferred):
            more = f" and {len(rules) - _RULES_SHOWN} more, which --json lists" * (len(rules) > _RULES_SHOWN)
            lines.append(f"used inferred rules for {', '.join(rules[:_RULES_SHOWN])}{more}")
        return "\n".join(f"lanewise: {line}" for line in (*lines, "; ".join(parts)))


def _counted(count: int, one: str, many: str) -> str:
    return f"{count:,} {one if count == 1 else many}" if count else f"no {many}"
