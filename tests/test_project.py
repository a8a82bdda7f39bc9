"""The shape of the project: its packages, and which part may import which."""

import ast
from collections import defaultdict

import pytest

import lanewise as lw
from support.paths import ROOT

PARTS = ["specs", "ptx", "sim", "verify", "lang", "backend"]


def dotted(folder):
    return ("lanewise", *folder.relative_to(ROOT).parts)


def imported(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (tuple(alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = dotted(path.parent)
            base = package[: len(package) - node.level + 1] if node.level else ()
            yield from ((*base, *(node.module or "").split("."), alias.name) for alias in node.names)


@pytest.mark.parametrize("part", PARTS)
def test_a_part_imports_only_from_the_parts_before_it(part):
    allowed = PARTS[: PARTS.index(part) + 1]
    for path in (ROOT / part).rglob("*.py"):
        for name in imported(path):
            words = [word for word in name if word]
            assert words[0] != "lanewise" or (len(words) > 1 and words[1] in allowed), f"{path} imports {name}"


@pytest.mark.parametrize("part", [*PARTS, "src/lanewise"])
def test_no_two_classes_of_a_part_share_a_name(part):
    places = defaultdict(list)
    for path in (ROOT / part).rglob("*.py"):
        if path.resolve().is_relative_to((ROOT / part).resolve()):  # src/lanewise links to the other parts
            for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
                if isinstance(node, ast.ClassDef):
                    places[node.name].append(f"{path.relative_to(ROOT)}:{node.lineno}")
    assert places
    assert {name: found for name, found in places.items() if len(found) > 1} == {}


def test_every_public_name_resolves():
    assert all(getattr(lw, name) is not None for name in lw.__all__)
    with pytest.raises(AttributeError):
        _ = lw.no_such_name
