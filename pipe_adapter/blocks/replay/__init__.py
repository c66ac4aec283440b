"""Cut any model into stages for separate processes, each of which runs the model's own forward.

::

    forward:   embed   block 0   x + y   block 1   block 2   norm   head
    stage 0:   run     run       run     stop
    stage 1:   replay  replay    replay  run       stop
    stage 2:   replay  replay    replay  replay    run       run    run

A stage writes down what each call returned. The next stage answers the same calls from that
transcript, which brings its forward to the same line with the same variables, and goes on from
there. Only the tensors that later stages use travel; the others are placeholders.
"""

from pipe_adapter.blocks.replay.model import ReplayedModel

__all__ = ["ReplayedModel"]
