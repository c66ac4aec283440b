"""The methods of ``Trainer`` that a pipeline has to change."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from accelerate.utils import convert_to_fp32
from accelerate.utils.memory import clear_device_cache
from torch import Tensor, nn
from transformers import Trainer, TrainingArguments
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINING_ARGS_NAME
from transformers.trainer_pt_utils import LengthGroupedSampler

from pipe_adapter._utils import torch_compat
from pipe_adapter._utils.files import replacing
from pipe_adapter.batch.loss import LossFn
from pipe_adapter.blocks.api import apply_pipeline, remove_pipeline, train_step
from pipe_adapter.blocks.pipeline import pipeline_of
from pipe_adapter.checkpoint import load_checkpoint
from pipe_adapter.distributed import DistributedPipe
from pipe_adapter.huggingface import base_model
from pipe_adapter.huggingface.empty import complete_empty_model
from pipe_adapter.huggingface.trainer import arguments
from pipe_adapter.huggingface.trainer.optimizer import ParameterNames
from pipe_adapter.huggingface.trainer.ranks import (
    GlobalAccelerator,
    GlobalModel,
    Inputs,
    broadcast,
    without_labels,
)


class PipelineTrainer(Trainer):
    """A ``transformers.Trainer`` that runs its model as a pipeline, with ``Trainer``'s numbers.

    Under ``python`` it uses :func:`apply_pipeline`, and under ``torchrun`` a
    :class:`DistributedPipe`::

        trainer = PipelineTrainer(model, args, train_dataset=rows, pipeline={"chunks": 8})
        trainer.train()
        trainer.save_model("tuned")

    Args:
        model: The plain model. One on the meta device is filled from ``config.name_or_path``.
        args: As for ``Trainer``, as are all other arguments. A device's batch is a replica's.
        pipeline: Keywords for ``apply_pipeline``, or for ``DistributedPipe`` under ``torchrun``.

    Attributes:
        pipe: The pipelined model or the ``DistributedPipe``, for ``generate`` and ``explain``.
    """

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        *others: Any,
        pipeline: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        arguments.check_model(model)
        args = TrainingArguments("tmp_trainer") if args is None else args
        self._on_ranks = on_ranks = arguments.runs_on_ranks(args)
        keywords = arguments.pipeline_keywords(pipeline, args, on_ranks=on_ranks)
        self._replicas: int = keywords.get("data_parallel", 1)
        arguments.check_arguments(args, on_ranks=on_ranks, replicas=self._replicas)
        if on_ranks and self._overrides_compute_loss():
            raise TypeError(
                f"{type(self).__name__} overrides compute_loss, which cannot run under torchrun, "
                "where no rank has the whole model.\nPass compute_loss_func instead."
            )
        folder = arguments.folder_to_fill_from(model)
        args._n_gpu = min(args.n_gpu, 1)  # With more, Trainer would use nn.DataParallel.
        super().__init__(model, args, *others, **kwargs)

        complete_empty_model(model)  # It may tie weights, which then count once.
        self._flops_per_token = super().floating_point_ops({self._main_input(): torch.empty(1)})
        rebinds = self.optimizer is not None and (on_ranks or folder is not None)
        self._names = ParameterNames(model, self.optimizer if rebinds else None)
        self.pipe: Any = self._build_pipe(keywords, is_default=pipeline is None)
        if folder is not None:
            load_checkpoint(folder, self.pipe)
        if rebinds:
            self._names.rebind(self.optimizer)

    def _build_pipe(self, keywords: dict[str, Any], *, is_default: bool) -> nn.Module:
        if not self._on_ranks:
            if pipeline_of(self.model) is not None:
                if is_default:
                    return self.model
                remove_pipeline(self.model)
            return apply_pipeline(self.model, **keywords)
        pipe = DistributedPipe(self.model, **keywords)
        # Trainer builds its accelerator itself, and offers no choice of its class.
        self.accelerator.__class__ = GlobalAccelerator
        self.accelerator.pipe = pipe
        self.model_wrapped = GlobalModel(
            self.model, pipe, self.accelerator, shifts_labels=self._loss_shifts_labels
        )
        return pipe

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """The pipeline places the model."""

    def _wrap_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        return self.model_wrapped if self._on_ranks else model

    # The step.

    def training_step(
        self, model: Any, inputs: Inputs, num_items_in_batch: Tensor | int | None = None
    ) -> Tensor:
        """Add one batch's gradients with the pipeline's ``train_step``, and return its loss."""
        if self._overrides_compute_loss():  # It needs the whole output, and then one backward.
            return super().training_step(model, inputs, num_items_in_batch)
        model.train()
        if callable(getattr(self.optimizer, "train", None)):
            self.optimizer.train()
        inputs = dict(self._prepare_inputs(inputs))
        loss_fn = self._loss_fn(inputs, num_items_in_batch)
        has_count = self.model_accepts_loss_kwargs and num_items_in_batch is not None
        if has_count:
            inputs["num_items_in_batch"] = num_items_in_batch
        is_scaled = self.loss_is_scaled_for_ga
        if is_scaled is None:
            is_scaled = has_count or self.compute_loss_func is not None
        scale = 1.0 if is_scaled else 1 / self.current_gradient_accumulation_steps

        with self.compute_loss_context_manager():
            if self._on_ranks:
                loss = model.train_step(inputs, loss_fn, scale)
            else:
                keywords, target = without_labels(inputs, loss_fn)
                scaler = self.accelerator.scaler
                factor = scaler.scale(torch.tensor(scale).to(self.args.device)) if scaler else scale
                loss = train_step(
                    model, **keywords, target=target, loss_fn=loss_fn, loss_scale=factor
                )
        every = self.args.torch_empty_cache_steps
        if every is not None and self.state.global_step % every == 0:
            clear_device_cache()
        return loss.to(self.args.device) * scale

    def _overrides_compute_loss(self) -> bool:
        return type(self).compute_loss is not Trainer.compute_loss

    def _loss_fn(self, inputs: Inputs, count: Tensor | int | None) -> LossFn | None:
        """``compute_loss_func`` or the label smoother. None stands for the model's own loss."""
        function = self.compute_loss_func
        if function is None:
            if self.label_smoother is None or "labels" not in inputs:
                return None
            name = base_model(self.model)._get_name()
            is_causal = name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
            function = partial(self.label_smoother, shift_labels=is_causal)
        return partial(_call_loss, function, count, self.accelerator.native_amp)

    def floating_point_ops(self, inputs: Inputs) -> float:
        """The whole model's, shared evenly between the ranks, since ``Trainer`` adds theirs up."""
        tokens = inputs[self._main_input()].numel() if self._main_input() in inputs else 0
        return self._flops_per_token * tokens / self.args.world_size

    def _main_input(self) -> str:
        return getattr(self.model, "main_input_name", "input_ids")

    # Global batches. All ranks take rank 0's, since a collator may draw random numbers.

    def get_total_train_batch_size(self, args: Any) -> int:
        return self._train_batch_size * args.gradient_accumulation_steps * self._replicas

    def _get_dataloader(self, dataset: Any, description: str, batch_size: int, **kw: Any) -> Any:
        return super()._get_dataloader(dataset, description, batch_size * self._replicas, **kw)

    def _get_train_sampler(self, train_dataset: Any = None) -> Any:
        return self._for_global_batches(super()._get_train_sampler(train_dataset))

    def _get_eval_sampler(self, eval_dataset: Any) -> Any:
        return self._for_global_batches(super()._get_eval_sampler(eval_dataset))

    def _for_global_batches(self, sampler: Any) -> Any:
        if isinstance(sampler, LengthGroupedSampler):
            sampler.batch_size *= self._replicas
        return sampler

    def get_batch_samples(self, epoch_iterator: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        batches = map(broadcast, epoch_iterator) if self._on_ranks else epoch_iterator
        return super().get_batch_samples(batches, *args, **kwargs)

    def prediction_step(
        self, model: Any, inputs: Inputs, prediction_loss_only: bool, ignore_keys: Any = None
    ) -> Any:
        if not self._on_ranks:
            return super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)
        inputs.update(broadcast(inputs))  # The caller reads them too.
        model.returns_loss_only = prediction_loss_only and self._loss_fn(inputs, None) is None
        loss, *rest = super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)
        # Trainer repeats the loss for each row of one replica's batch.
        return None if loss is None else loss.repeat(self._replicas), *rest

    # Checkpoints have Trainer's own files, so they do not depend on who wrote them.

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        if not self._on_ranks:
            return super()._save(output_dir, state_dict)
        folder = Path(output_dir or self.args.output_dir)
        self.pipe.save_pretrained(folder)
        if self.args.should_save:
            processor = self.processing_class or getattr(self.data_collator, "tokenizer", None)
            if processor is not None:
                processor.save_pretrained(folder)
            torch.save(self.args, folder / TRAINING_ARGS_NAME)
        dist.barrier()

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        super()._save_checkpoint(*args, **kwargs)
        if self._on_ranks:
            dist.barrier()  # No rank may look for a checkpoint while rank 0 writes or deletes one.

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if not self._on_ranks:
            return super()._save_optimizer_and_scheduler(output_dir)
        states = {
            OPTIMIZER_NAME: self._names.gather_state(self.pipe, self.optimizer),
            SCHEDULER_NAME: self.lr_scheduler.state_dict(),
        }
        for name, state in states.items() if self.args.should_save else ():
            with replacing(Path(output_dir, name)) as file:
                torch.save(state, file)

    def _load_optimizer_and_scheduler(self, checkpoint: str) -> None:
        if not (self._on_ranks and Path(checkpoint, SCHEDULER_NAME).is_file()):
            return super()._load_optimizer_and_scheduler(checkpoint)
        optimizer, scheduler = (
            torch.load(Path(checkpoint, name), "cpu", weights_only=True, mmap=True)
            for name in (OPTIMIZER_NAME, SCHEDULER_NAME)
        )
        self._names.load_state(self.optimizer, optimizer)
        self.lr_scheduler.load_state_dict(scheduler)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        folder = Path(resume_from_checkpoint)
        is_peft = base_model(self.model) is not self.model
        if is_peft and self.model.active_adapter != "default":  # peft gives it a subfolder.
            folder /= self.model.active_adapter
        load_checkpoint(folder, self.pipe)

    def _load_best_model(self) -> None:
        self._load_from_checkpoint(self.state.best_model_checkpoint)


def _call_loss(
    function: Callable[..., Tensor], count: Any, autocasts: bool, output: Any, labels: Any
) -> Tensor:
    if isinstance(count, Tensor) and isinstance(labels, Tensor):
        count = count.to(labels.device)
    if not autocasts:
        return function(output, labels, num_items_in_batch=count)
    # Trainer's autocast ends with the model's forward, whose output it casts to float32.
    with torch_compat.without_autocast():
        return function(convert_to_fp32(output), labels, num_items_in_batch=count)
