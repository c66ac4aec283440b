from itertools import accumulate

from hypothesis import given
from hypothesis import strategies as st

from pipe_adapter.schedules import Action, forward_only, one_forward_one_backward

sizes = given(st.integers(1, 9), st.integers(1, 20))


@sizes
def test_every_action_comes_once_and_after_what_it_needs(stages, count):
    for build, kinds in ((forward_only, 1), (one_forward_one_backward, 2)):
        done = set()
        for action in build(stages, count):
            assert action.needs in done or action.needs.stage in (-1, stages)
            assert action.kind == "forward" or Action("forward", *action[1:]) in done
            done.add(action)
        assert len(done) == len(build(stages, count)) == kinds * stages * count


@sizes
def test_1f1b_bounds_what_a_stage_holds_and_is_an_ideal_pipeline(stages, count):
    schedule = one_forward_one_backward(stages, count)
    for stage in range(stages):
        steps = [1 if a.kind == "forward" else -1 for a in schedule if a.stage == stage]
        assert max(accumulate(steps)) == min(stages - stage, count)

    free, ended = [0] * stages, {}
    for action in schedule:
        start = max(free[action.stage], ended.get(action.needs, 0))
        free[action.stage] = ended[action] = start + (1 if action.kind == "forward" else 2)
    assert max(free) == 3 * (count + stages - 1)
