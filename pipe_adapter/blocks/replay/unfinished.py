"""Make up for the rest of the forward, which a stage before the last never runs.

What later stages set on the model and then clear is put back here too. What they leave for the
next call becomes a placeholder, so that reading it is an error and not an old value.
"""

import torch
from torch import Tensor

from pipe_adapter._utils.undo import Undo
from pipe_adapter.blocks.replay.arguments import contents, refill
from pipe_adapter.blocks.replay.module_state import Place
from pipe_adapter.blocks.replay.needs import Needs
from pipe_adapter.blocks.replay.ownership import Ownership
from pipe_adapter.blocks.replay.placeholder import Placeholder


def allow_for_later_stages(undo: Undo, ownership: Ownership, needs: Needs, stage: int) -> None:
    later = {place for other, places in needs.changed.items() if other > stage for place in places}
    own = needs.changed.get(stage, ())
    lasting = {place._replace(key=None) for place in needs.lasting}
    for place in sorted(later, key=repr):
        state = vars(ownership.modules[place.path])
        items = contents(state.get(place.name))
        if place.path not in ownership.between:
            # A module that several stages share may keep a cache on each rank.
            if place.key is None and place in lasting and place not in own:
                undo.bind([(state, place.name, _stale(place))])
        elif place._replace(key=None) not in lasting:
            if items is not None:
                undo.later(refill, state[place.name], items)
            if place.name in state:
                undo.bind([(state, place.name, state[place.name])])
            else:
                undo.later(state.pop, place.name, None)
        elif place.key is None:
            undo.bind([(state, place.name, _stale(place))])
        elif place in needs.lasting and items is not None:
            refill(state[place.name], items | {place.key[0]: _stale(place)})


def _stale(place: Place) -> Tensor:
    what = f"the value that an earlier call left in {place}"
    return Placeholder(what, (), torch.float32, torch.device("cpu"))
