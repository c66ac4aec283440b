"""A save from a signal handler, which may land anywhere in another save or in a load."""

import itertools
import shutil
import signal
import sys
from contextlib import contextmanager, suppress
from unittest import mock

import pytest
import torch.distributed as dist

from pipe_adapter import DistributedPipe, load_checkpoint, save_checkpoint
from pipe_adapter.state import checksums, folder
from tests.distributed.ranks import on_ranks
from tests.state.test_folder import filled, generations, value_in


@contextmanager
def on_sigterm(handler):
    previous = signal.signal(signal.SIGTERM, lambda *_: handler())
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


@contextmanager
def sigterm_at_line(count):
    """Send the signal once the code that handles the folder has reached so many different lines."""
    seen, previous = set(), sys.gettrace()

    def trace(frame, event, arg):
        if frame.f_lineno not in seen:
            seen.add(frame.f_lineno)
            if len(seen) == count:
                signal.raise_signal(signal.SIGTERM)
        return trace

    sys.settrace(lambda frame, *_: trace if frame.f_code.co_filename == folder.__file__ else None)
    try:
        yield
    finally:
        sys.settrace(previous)


def sigterm_in_checksum():
    of_file, signals = checksums.of_file, [signal.SIGTERM]

    def interrupted(path):
        if signals:
            signal.raise_signal(signals.pop())
        return of_file(path)

    return mock.patch.object(checksums, "of_file", interrupted)


@pytest.mark.slow
@pytest.mark.parametrize("exits", [False, True])
def test_a_save_at_any_line_of_another(tmp_path, exits):
    path, outer, inner, handled = tmp_path / "run", filled(2), filled(3), []

    def handler():
        save_checkpoint(path, inner)
        handled.append(shutil.copytree(path, tmp_path / "killed"))  # As os._exit would leave it.
        if exits:
            sys.exit()

    for count in itertools.count(1):
        save_checkpoint(path, filled(1))
        assert len(generations(path)) == 1
        with suppress(SystemExit), on_sigterm(handler), sigterm_at_line(count):
            save_checkpoint(path, outer)
        if not handled:
            break
        assert value_in(handled[0]) == 3
        assert value_in(path) in ([3] if exits else [2, 3])  # The last to finish stays.
        shutil.rmtree(handled.pop())
    assert count > 50


def test_a_save_that_fails_in_the_handler_leaves_the_outer_one(tmp_path):
    def handler():
        with mock.patch("torch.save", side_effect=OSError), pytest.raises(OSError):
            save_checkpoint(tmp_path, filled(3))
        assert len(generations(tmp_path)) == 1

    with on_sigterm(handler), sigterm_in_checksum():
        save_checkpoint(tmp_path, filled(2))
    assert value_in(tmp_path) == 2


@pytest.mark.parametrize("moment", ["before the first layer", "between layers"])
def test_a_handler_saves_the_model_once_it_is_loaded(tmp_path, moment):
    save_checkpoint(tmp_path, filled(1))
    model = filled(-1)
    interrupt = sigterm_in_checksum()
    if moment == "between layers":
        interrupt = model[0].register_load_state_dict_post_hook(
            lambda *_: signal.raise_signal(signal.SIGTERM)
        )

    def handler():
        save_checkpoint(tmp_path, model, extra="preempted")
        sys.exit()

    with on_sigterm(handler), interrupt:
        installed = signal.getsignal(signal.SIGTERM)
        with pytest.raises(SystemExit):
            load_checkpoint(tmp_path, model)
        assert signal.getsignal(signal.SIGTERM) is installed
    assert (value_in(tmp_path), load_checkpoint(tmp_path, filled(0))) == (1, "preempted")


def test_ctrl_c_does_not_wait_for_a_load(tmp_path):
    save_checkpoint(tmp_path, filled(1))
    model, signals = filled(-1), [signal.SIGINT]
    model[0].register_load_state_dict_post_hook(
        lambda *_: signal.raise_signal(signals.pop()) if signals else None
    )
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            load_checkpoint(tmp_path, model)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert all((parameter == -1).all() for parameter in model.parameters())


@pytest.mark.parametrize("has_lock_file", [True, False])
def test_a_save_from_a_hook_during_a_load(tmp_path, has_lock_file):
    save_checkpoint(tmp_path, filled(1), extra=filled(1)[0].bias)
    if not has_lock_file:
        (tmp_path / ".lock").unlink()
    model = filled(-1)
    model[0].register_load_state_dict_post_hook(lambda *_: save_checkpoint(tmp_path, filled(2)))
    assert (load_checkpoint(tmp_path, model) == 1).all()
    assert all((parameter == 1).all() for parameter in model.parameters())
    assert value_in(tmp_path) == 2


@on_ranks(2)
def test_ranks_that_get_the_signal_at_different_moments(tmp_path):
    pipe = DistributedPipe(filled(2), [1, 1])
    interrupt = sigterm_in_checksum()
    if dist.get_rank() == 0:
        interrupt = sigterm_at_line(10)
    with on_sigterm(lambda: save_checkpoint(tmp_path, pipe, extra="preempted")), interrupt:
        save_checkpoint(tmp_path, pipe)
    assert (value_in(tmp_path), load_checkpoint(tmp_path, pipe)) == (2, "preempted")
