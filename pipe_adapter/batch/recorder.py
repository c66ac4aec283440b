"""The recorder's former place, until nothing imports it from here."""

from pipe_adapter.batch.recording.recorder import LossRecorder as LossRecorder
