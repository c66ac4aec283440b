"""``offload=True`` on simulated 4090s, against the same model resident on one of them.

    python -m tests.simgpu.offload

The model has 32 blocks of Llama-1B's width, and its tied head. accelerate's offloading keeps the
same blocks on the CPU, and runs them on one GPU.
"""

from dataclasses import replace

from pipe_adapter import apply_pipeline, explain
from tests import simgpu
from tests.simgpu import llama

FORWARD = llama.Case("1B-deep", "frozen", "forward", (16, 1024), "4090")
ROWS = {
    "forward": FORWARD,
    "short forward": replace(FORWARD, shape=(8, 512)),
    "LoRA step": replace(FORWARD, tune="lora", work="step", shape=(8, 1024)),
    "generate": replace(FORWARD, work="generate", shape=(8, 512), new_tokens=8),
}


def resident(case):
    model = llama.build(case).to_empty(device=simgpu.DEVICES[0])
    model.tie_weights()
    return model


def run_plain(model, case):
    return llama.run(model, replace(case, work="call") if case.work == "step" else case)


def run_accelerate(case):
    from accelerate import dispatch_model

    model = resident(case)
    model.model.layers.to_empty(device="cpu")
    beside = ["model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"]
    device_map = dict.fromkeys(beside, simgpu.DEVICES[0]) | {"model.layers": "cpu"}
    return run_plain(dispatch_model(model, device_map, skip_keys="past_key_values"), case)


def run_offloaded(case, gpus):
    """The second run, with default settings, and its number of micro-batches."""
    model = apply_pipeline(resident(case), devices=simgpu.DEVICES[:gpus], offload=True)
    llama.run(model, case)
    return llama.run(model, case), explain(model).chunks


def main():
    simgpu.install()
    for name, case in ROWS.items():
        with simgpu.use_hardware(simgpu.GPUS[case.gpu]):
            baseline = run_plain(resident(case), case)
            runs = {"accelerate": run_accelerate(case)}
            for gpus in (1, 4):
                run, chunks = run_offloaded(case, gpus)
                runs[f"{gpus} GPU(s), {chunks} micro-batch(es)"] = run
        print("{} of {}x{}, resident: {}".format(name, *case.shape, baseline))
        for label, run in runs.items():
            speed = baseline.report.makespan / run.report.makespan
            print(f"  {speed:.2f}x  {label}: {run}, {len(run.report.races)} races", flush=True)


if __name__ == "__main__":
    main()
