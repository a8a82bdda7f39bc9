"""What `lanewise exec` tells each process of its command. Every Python process reads this, so it imports little."""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass

VARIABLE = "LANEWISE_EXEC"


@dataclass(frozen=True)
class Settings:
    arch: str
    check: bool = False
    diff: bool = False
    save: str | None = None  # a folder
    max_instructions: int | None = None
    journal: str | None = None  # the file in which the processes say what happened

    def as_environment(self) -> dict[str, str]:
        return {VARIABLE: json.dumps(asdict(self))}

    @staticmethod
    def inherited() -> Settings | None:
        return Settings(**json.loads(os.environ[VARIABLE])) if VARIABLE in os.environ else None
