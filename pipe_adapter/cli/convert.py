"""``pipe-adapter convert OLD NEW``: rewrite the keys of the weights in a checkpoint file."""

import argparse
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from pipe_adapter._utils.files import replacing
from pipe_adapter.cli.main import CommandError
from pipe_adapter.fairseq import command as fairseq
from pipe_adapter.keys.renaming import some
from pipe_adapter.keys.slots import PIPE_KEY
from pipe_adapter.model.balance import parse_balance
from pipe_adapter.state.checksums import check_archive
from pipe_adapter.state.convert import LAYOUTS, Conversion, convert
from pipe_adapter.state.safetensors_file import is_safetensors, read_safetensors, write_safetensors
from pipe_adapter.state.source import Hints
from pipe_adapter.state.torch_file import NeedsTrustError, write_torch

USUAL_KEYS = ("model", "state_dict", "model_state_dict")

# The keys that lead from the top of a checkpoint to a state dict. It is empty for a bare one.
Place = tuple[str, ...]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("old", metavar="OLD", type=Path, help="a file from torch.save, or a safetensors file")
    add("new", metavar="NEW", type=Path, help="the file to write; .safetensors picks that format")
    add("--to", choices=LAYOUTS, default="plain", help="the layout to write (default: plain)")
    add("--balance", help="the balance to write for, such as 2,2 (default: that of OLD)")
    add("--from-balance", help="the balance of OLD, if the file does not tell")
    add("--from", dest="source", choices=LAYOUTS[1:], help="the layout of OLD, likewise")
    add(
        "--key",
        action="append",
        help="the entry with the weights, such as ema or trainer.net; may be repeated "
        f"(default: {', '.join(USUAL_KEYS)})",
    )
    add("--force", action="store_true", help="replace NEW if it exists")
    add("--trust", action="store_true", help="unpickle any object in OLD, which can run code")


def main(args: argparse.Namespace) -> int:
    try:
        _parse_balances(args)
        _check_paths(args)
        checkpoint, notes = _read(args)
        checkpoint, places, report = _convert(checkpoint, args)
        report += _write(checkpoint, places, notes, args)
    except NeedsTrustError as error:
        raise CommandError(f"{error} If you trust the file, add --trust.") from error
    except (OSError, TypeError, ValueError) as error:
        raise CommandError(" ".join(str(error).splitlines())) from error
    print(*report, sep="\n")
    return 0


def _parse_balances(args: argparse.Namespace) -> None:
    for option in ("balance", "from_balance"):
        if (text := getattr(args, option)) is not None:
            setattr(args, option, parse_balance(text))


def _check_paths(args: argparse.Namespace) -> None:
    if args.old.is_dir():
        raise CommandError(
            f"{args.old} is a folder, and convert reads one file. A folder from save_checkpoint "
            "needs no conversion: load_checkpoint loads it with any balance."
        )
    if not args.old.exists():
        raise CommandError(f"there is no file {args.old}.")
    if args.new.is_dir():
        raise CommandError(f"{args.new} is a folder. Name the file to write.")
    if args.new.exists() and not args.new.is_file():
        raise CommandError(f"{args.new} is not a regular file. Name the file to write.")
    if args.new.exists() and not args.force:
        raise CommandError(f"{args.new} exists. Add --force to replace it.")


def _read(args: argparse.Namespace) -> tuple[Any, dict[str, str]]:
    if is_safetensors(args.old):
        return read_safetensors(args.old)
    check_archive(args.old)
    return fairseq.read(args.old, trust=args.trust), {}


def _convert(checkpoint: Any, args: argparse.Namespace) -> tuple[Any, list[Place], list[str]]:
    """Return the new checkpoint, the places of its weights, and lines that say what changed."""
    if fairseq.is_checkpoint(checkpoint) and not args.key:
        checkpoint, lines = fairseq.convert(checkpoint, args.to, args.balance)
        # Its other entries have changed too, so the weights stand apart only for safetensors.
        return checkpoint, [("model",)] if args.new.suffix.lower() == ".safetensors" else [], lines
    hints = Hints(
        args.from_balance, args.source, "--from-balance", "--from fairscale or --from torch"
    )
    places = _find_weights(checkpoint, args)
    report: list[str] = []
    for place in places:
        old = _at(checkpoint, place)
        conversion = convert(old, args.to, args.balance, None, hints)
        if place:
            _at(checkpoint, place[:-1])[place[-1]] = conversion.state_dict
        else:
            checkpoint = conversion.state_dict
        report += _describe(conversion, old, place, args.to)
    report += [
        f'"{".".join(place)}" also has the keys of a pipe, and stays as it is. --key converts it.'
        for place in _state_dicts(checkpoint)
        if place not in places and any(map(PIPE_KEY.match, _at(checkpoint, place)))
    ]
    return checkpoint, places, report


def _write(
    checkpoint: Any, places: list[Place], notes: dict[str, str], args: argparse.Namespace
) -> list[str]:
    as_safetensors = args.new.suffix.lower() == ".safetensors"
    if as_safetensors and len(places) > 1:
        raise CommandError("a safetensors file holds one state dict. Choose it with one --key.")
    try:
        with replacing(args.new) as draft:
            if as_safetensors:
                write_safetensors(draft, _at(checkpoint, places[0]), notes)
            else:
                write_torch(draft, checkpoint)
    except OSError as error:
        reason = f"cannot write {args.new}: {error.strerror}" if error.strerror else str(error)
        raise CommandError(f"{reason}.") from error

    rest = list(
        dict.fromkeys(name for place in places for name in _beside(checkpoint, place, places))
    )
    report = []
    if rest and as_safetensors:
        report.append(f"Left out {some(rest, 20)}: safetensors holds only the weights.")
    elif rest:
        report.append(f"Kept {some(rest, 20)} unchanged.")
    return [*report, f"Wrote {args.new}."]


def _beside(checkpoint: Any, place: Place, places: list[Place]) -> Iterator[str]:
    """Name the entries along the way to ``place`` that lead to none of ``places``."""
    for depth in range(len(place)):
        for key in _at(checkpoint, place[:depth]):
            other = (*place[:depth], key)
            if all(taken[: depth + 1] != other for taken in places):
                yield ".".join(map(str, other))


def _at(checkpoint: Any, place: Place) -> Any:
    for key in place:
        checkpoint = checkpoint[key]
    return checkpoint


def _is_state_dict(value: Any) -> bool:
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        return False
    # Only a layer's extra state is not a tensor, and its key has the layer's path.
    loose = [key for key, item in value.items() if not isinstance(item, Tensor)]
    return len(loose) < len(value) and all("." in key or key == "_extra_state" for key in loose)


def _state_dicts(value: Any, place: Place = ()) -> Iterator[Place]:
    if _is_state_dict(value):
        yield place
    elif isinstance(value, Mapping) and len(place) < 4:
        for key, item in value.items():
            if isinstance(key, str):
                yield from _state_dicts(item, (*place, key))


def _find_weights(checkpoint: Any, args: argparse.Namespace) -> list[Place]:
    found = {".".join(place): place for place in _state_dicts(checkpoint)}
    if args.key:
        missing = [key for key in args.key if key not in found]
        if not missing:
            return [found[key] for key in dict.fromkeys(args.key)]
        problem = f"{args.old} has no state dict under {some(missing)}."
    elif usual := [found[key] for key in ("", *USUAL_KEYS) if key in found]:
        return usual
    else:
        problem = f"found no state dict in {args.old}, at its top or under {some(USUAL_KEYS)}."

    values = checkpoint.values() if isinstance(checkpoint, Mapping) else [checkpoint]
    if "" in found:
        advice = "The whole file is one, so leave --key out."
    elif found:
        advice = f"Choose from {some(found)} with --key."
    elif any(isinstance(value, nn.Module) for value in values):
        advice = "It holds a whole pickled module: load that, and save its state_dict()."
    elif isinstance(checkpoint, Mapping):
        advice = f"Its entries are {some(map(str, checkpoint)) or 'none'}."
    else:
        advice = f"It holds a {type(checkpoint).__name__}."
    raise CommandError(f"{problem} {advice}")


def _describe(done: Conversion, old: Mapping[str, Any], place: Place, to: str) -> Iterator[str]:
    def with_balance(layout: str, balance: list[int] | None) -> str:
        return layout if balance is None else f"{layout} {balance}"

    where = f' in "{".".join(place)}"' if place else ""
    sources = " and ".join(
        with_balance(source.layout, source.balance) + (f' (at "{prefix[:-1]}")' if prefix else "")
        for prefix, source in done.sources.items()
    )
    target = with_balance(to, done.balance)
    yield f"Converted {len(done.state_dict)} entries{where} from {sources} to {target}."
    if to != "torch" and any(source.layout == "torch" for source in done.sources.values()):
        yield (
            "torch's layout keeps no names, so the layers are numbered from 0. If your model names "
            "or nests them, use pipe_adapter.convert_state_dict(..., model=...)."
        )
    if done.wrapper:
        yield f'{"Removed" if to == "plain" else "Kept"} the prefix "{done.wrapper}".'
    if dropped := len(old) - len(done.state_dict):
        yield f"Dropped {dropped} scratch buffers of deferred batch norm (sum, sum_squares)."
