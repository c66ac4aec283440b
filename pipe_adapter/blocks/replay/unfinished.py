"""Make up for the rest of the forward, which a stage before the last never runs.

What later stages set on the model and then clear is put back here too. What they leave for the
next call becomes a placeholder, so that reading it is an error and not an old value. And what the
code between blocks changes for good, such as a counter, only a rank's last stage may keep.
"""

from collections import defaultdict
from collections.abc import Collection

from pipe_adapter._utils.undo import Undo
from pipe_adapter.blocks.replay.needs import ReplayState
from pipe_adapter.blocks.replay.placeholder import Placeholder
from pipe_adapter.blocks.replay.places import Place, put
from pipe_adapter.exact.reach import Place as Path
from pipe_adapter.exact.reach import Reach, Table


def allow_for_later_stages(undo: Undo, state: ReplayState, stage: int) -> None:
    needs = state.needs
    later = {place for other, places in needs.changed.items() if other > stage for place in places}
    again = {
        p for other in state.own_stages if other > stage for p in needs.replayed.get(other, ())
    }
    # A module that several stages share may keep a cache on each rank.
    own = {
        place for place in needs.changed.get(stage, ()) if state.ownership.is_in_unit(place.path)
    }
    tables = _tables(state, later | again)
    for place in sorted((later - needs.lasting) | again, key=repr):
        for table in tables[place.path]:
            undo.later(_restore, table, place.key)
    for place in sorted((later & needs.lasting) - own, key=repr):
        stale = Placeholder.for_value(f"the value that an earlier call left in {place}")
        put(undo, [table.live for table in tables[place.path]], place.key, stale)


def _tables(state: ReplayState, places: Collection[Place]) -> dict[str, list[Table]]:
    """The holders of ``places``, with what they hold now."""
    modules, paths = state.ownership.modules, {place.path for place in places}
    if paths <= modules.keys():  # Modules' own attributes need no search.
        found = [Table(Path(path, None), vars(modules[path])) for path in paths]
    else:
        found = Reach({"": modules[""]}, with_process=False).tables
    tables = defaultdict(list)
    for table in found:
        tables[table.place.path].append(table)
    return tables


def _restore(table: Table, key: object) -> None:
    """Put back one name; or all of a container, whose keys may differ from call to call."""
    if not (isinstance(key, str) and key.isidentifier() and hasattr(table.live, "keys")):
        table.restore()
    elif key in table.saved:
        table.live[key] = table.saved[key]
    elif key in table.read():
        del table.live[key]
