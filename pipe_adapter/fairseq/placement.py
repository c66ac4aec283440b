"""Work out the stages of a pipeline transformer from fairseq's flags."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

from pipe_adapter.fairseq.settings import as_flag, flag_for
from pipe_adapter.model.balance import as_list, even_balance, whole_number


class Placement(NamedTuple):
    balance: list[int]
    devices: list[Any]

    def join(self, other: "Placement") -> "Placement":
        return Placement(self.balance + other.balance, self.devices + other.devices)

    def cut(self, at: int) -> tuple["Placement", "Placement"]:
        """The placements of the first ``at`` layers and of the rest."""
        stages = [stage for stage, size in enumerate(self.balance) for _ in range(size)]
        return self._of(stages[:at]), self._of(stages[at:])

    def _of(self, stages: Sequence[int]) -> "Placement":
        runs = [(stage, len(list(run))) for stage, run in groupby(stages)]
        return Placement([size for _, size in runs], [self.devices[stage] for stage, _ in runs])


def read_numbers(value: Any, flag: str) -> list[int] | None:
    """The value of a flag such as ``--pipeline-devices [0,1]``."""
    if value is None:
        return None
    items = [value] if isinstance(value, int) else as_list(value, flag, "[0,1]")
    numbers = [n for n in map(whole_number, items) if n is not None and n >= 0]
    if not numbers or len(numbers) != len(items):
        example = "[0,1]" if flag.endswith("devices") else "[4,4]"
        raise ValueError(
            f"{flag} takes a whole number for each stage, such as {example}, but it is {value!r}."
        )
    return numbers


def check_balance(
    balance: list[int] | None, flag: str, stages: int = 2, **stacks: int
) -> list[int]:
    """Check ``balance`` against ``stacks``, such as ``encoder=6, decoder=6``."""
    total = sum(layers + 2 for layers in stacks.values())
    if balance and sum(balance) == total and min(balance) > 0:
        return balance
    if not balance:
        problem = f"{flag} is needed, to share out the layers."
    elif min(balance) < 1:
        problem = f"{flag} {as_flag(balance)} has a stage with no layer."
    else:
        problem = f"{flag} {as_flag(balance)} covers {sum(balance)} layers."
    last = {"encoder": "final norm", "decoder": "output layer"}
    parts = " and ".join(
        f"the {half}'s embedding, {layers} layer{'s' * (layers != 1)} and {last[half]}"
        for half, layers in stacks.items()
    )
    example = even_balance(total, len(balance) if balance else stages)
    raise ValueError(
        f"{problem} The {next(iter(stacks)) if len(stacks) == 1 else 'model'} has {total} layers: "
        f"{parts}.\nMake it add up to {total}, for example {flag} {as_flag(example)}."
    )


def whole_placement(flags: Any, encoder_layers: int, decoder_layers: int) -> Placement:
    """From ``--pipeline-balance``, or failing that from the encoder's and the decoder's flags."""
    balance, devices = _read(flags, "pipeline")
    if balance is None and all(any(_read(flags, f"pipeline_{h}")) for h in ("encoder", "decoder")):
        encoder = half_placement(flags, "encoder", encoder_layers)
        return encoder.join(half_placement(flags, "decoder", decoder_layers))
    stages = len(devices) if devices else 2
    stacks = {"encoder": encoder_layers, "decoder": decoder_layers}
    balance = check_balance(balance, "--pipeline-balance", stages, **stacks)
    return _with_devices(balance, devices, "--pipeline")


def half_placement(flags: Any, half: str, layers: int, now: Placement | None = None) -> Placement:
    """The encoder's or decoder's placement. What its flags leave out stays as it is ``now``."""
    balance, devices = _read(flags, f"pipeline_{half}")
    if balance is None and devices is None and now is not None:
        return now
    balance = balance or even_balance(layers + 2, len(devices or ()))
    check_balance(balance, f"--pipeline-{half}-balance", **{half: layers})
    if devices is None and now is not None and len(now.devices) == len(balance):
        devices = now.devices
    return _with_devices(balance, devices, f"--pipeline-{half}")


def _read(flags: Any, prefix: str) -> tuple[list[int] | None, list[int] | None]:
    balance, devices = (
        read_numbers(getattr(flags, name, None), flag_for(name))
        for name in (f"{prefix}_balance", f"{prefix}_devices")
    )
    return balance, devices


def _with_devices(balance: list[int], devices: list[Any] | None, prefix: str) -> Placement:
    stages = range(len(balance))
    if devices is not None and len(devices) < len(balance):
        raise ValueError(
            f"{prefix}-balance {as_flag(balance)} has {len(balance)} stages, but {prefix}-devices "
            f"is {as_flag(devices)}.\nName a device for each stage (one may repeat), for example "
            f"{prefix}-devices {as_flag(stages)}."
        )
    return Placement(balance, list(devices or stages)[: len(balance)])
