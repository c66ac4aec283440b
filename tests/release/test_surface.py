"""Later releases may add names, flags and optional parameters, and give a parameter a default."""

import subprocess
import sys
from importlib import import_module
from pkgutil import resolve_name

import pytest

from tests.release import RELEASES, stored, surface

NAMES = {release: stored(release, "names.json") for release in RELEASES}
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


@pytest.mark.parametrize("release", RELEASES)
def test_every_name_is_still_exported(release):
    for name in NAMES[release].keys() - surface.METHODS:
        module, _, attribute = name.partition(":")
        assert attribute in import_module(module).__all__
        assert resolve_name(name) is not None


@pytest.mark.parametrize(
    ("release", "name"),
    [(r, name) for r in RELEASES for name, old in NAMES[r].items() if old is not None],
)
def test_every_call_still_means_the_same(release, name):
    old, new = NAMES[release][name], surface.parameters(name)
    by_name = {parameter[0]: parameter for parameter in new}
    for position, (parameter, kind, *default) in enumerate(old):
        if kind.startswith("VAR_"):
            assert kind in [each[1] for each in new]
            continue
        assert by_name[parameter][1] in (kind, "POSITIONAL_OR_KEYWORD")
        assert kind not in POSITIONAL or new[position][0] == parameter
        assert not default or by_name[parameter][2:] == default
    known = {parameter[0] for parameter in old}
    for parameter, kind, *default in new:
        assert parameter in known or default or kind.startswith("VAR_")


@pytest.mark.parametrize("command", surface.COMMANDS)
@pytest.mark.parametrize("release", RELEASES)
def test_every_command_line_still_parses(release, command):
    flags = stored(release, "flags.json")
    old = {key.split()[1]: value for key, value in flags.items() if key.split()[0] == command}
    new = surface.flags(command)
    for flag, before in old.items():
        now = new[flag]
        assert (before["nargs"], now["nargs"]) in [(now["nargs"],) * 2, (None, "?"), ("+", "*")]
        assert not now["choices"] or set(before["choices"]) <= set(now["choices"])
    for flag, now in new.items():
        assert not now["required"] or old[flag]["required"]


@pytest.mark.slow
def test_every_old_import_is_still_served():
    served = [item for r in RELEASES for item in stored(r, "old-imports.json").items()]
    lines = [f"from {module} import {', '.join(names)}" for module, names in served]
    program = "\n".join(["import pipe_adapter", "pipe_adapter.install()", *lines])
    subprocess.run([sys.executable, "-c", program], check=True)
