"""The main job: the demo's transformer trains on real text over four GPUs."""

import copy

import torch
from torch.testing import assert_close

from examples import demo
from pipe_adapter import NoChunk, Pipe, convert_to_balance, generate_square_subsequent_mask
from tests import simgpu

STEPS = 8


def test_training_follows_the_plain_model():
    text, model = demo.load_text(), demo.make_model()
    mask, plain = generate_square_subsequent_mask(demo.LENGTH), copy.deepcopy(model)
    pipe = Pipe(convert_to_balance(model, [2, 1, 1, 2], [0, 1, 2, 3]), chunks=8)
    batches = [demo.batch(text) for _ in range(STEPS)]

    def train(parameters, forward, steps):
        optimizer = torch.optim.SGD(parameters, lr=0.3)
        for x, y in steps:
            optimizer.zero_grad()
            loss = demo.loss_of(forward(x), y)
            loss.backward()
            optimizer.step()
            yield loss.detach()

    expected = list(train(plain.parameters(), lambda x: demo.run_plain(plain, x, mask), batches))
    on_gpus = [(x, y.to("sim:3")) for x, y in batches]
    steps = train(pipe.parameters(), lambda x: pipe(x, src_mask=NoChunk(mask)), on_gpus)
    losses = [next(steps)]
    with simgpu.measure() as report:
        losses += steps

    assert (report.syncs, report.races, report.touched) == ([], [], {0, 1, 2, 3})
    assert expected[-1] < 0.8 * expected[0]
    close = {"check_device": False, "rtol": 1e-4, "atol": 1e-4}
    assert_close(losses, expected, **close)
    assert_close(list(pipe.parameters()), list(plain.parameters()), **close)


def test_the_script_takes_four_gpus(capsys):
    demo.main(steps=1, balance="2,1,1,2", devices="0,1,2,3")
    printed = capsys.readouterr().out
    assert "stage 3 on sim:3" in printed
    assert all(float(line.split()[-1]) < 1e-4 for line in printed.splitlines()[-2:])
