"""Sampling with a `GRPOTrainer`'s own model and settings, through TRL's public names only."""

import copy
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import Any

from gym_host.errors import ConfigurationError

Sample = tuple[list[int], list[float | None]]
"""Token ids and their log-probabilities, which only vLLM gives."""


class Sampler:
    """Every training process must call the same methods in the same order, since they are collective operations."""

    def __init__(self, trainer: Any, warn: Callable[[str], None]) -> None:
        if trainer.tools or trainer.environment_factories:
            raise ConfigurationError(
                "with tools= or environment_factory=, TRL ignores rollout_func's mask and trains on the environment's "
                "text; leave them out."
            )
        self._trainer = trainer
        self._vllm = trainer.vllm_generation if trainer.use_vllm else None
        if self._vllm is not None and self._vllm.return_sampling_mask:
            warn(
                "TRL takes no candidate sets from rollout_func, so top_p, top_k, min_p and structured outputs bias its "
                "importance sampling; leave them out, or set vllm_importance_sampling_correction=False."
            )
        if self._vllm is None and trainer.use_transformers_continuous_batching:
            warn("rollout_func samples with generate(), and ignores use_transformers_continuous_batching.")
        self.has_logprobs = self._vllm is not None
        self.stop_ids: list[int] = trainer.eos_token_ids
        self.max_tool_rounds: int = trainer.max_tool_calling_iterations
        self.completion_limit: int = trainer.max_completion_length or sys.maxsize
        """The tokens after the prompt, the environment's included."""
        self.message_limit: int = self._get_message_limit() or sys.maxsize
        self.context_length: int = min(self.gather([self._get_context_length() or sys.maxsize]))

    def _get_message_limit(self) -> Any:
        if self._vllm is None:
            return self._trainer.generation_config.max_new_tokens
        return self._vllm.generation_kwargs.get("max_tokens")

    def _get_context_length(self) -> Any:
        if self._vllm is None:
            return getattr(self._trainer.model.config.get_text_config(), "max_position_embeddings", None)
        if self._vllm.mode == "colocate":
            return self._vllm.llm.llm_engine.model_config.max_model_len
        if self._trainer.accelerator.is_main_process:  # only the main process has a client
            return self._vllm.vllm_client.get_server_info()["model_config"]["max_model_len"]
        return None

    def gather[T](self, values: list[T]) -> list[T]:
        """Return the `values` of all processes, concatenated in rank order."""
        return list(import_module("accelerate.utils").gather_object(values))

    def sample(self, prompts: list[list[int]], max_tokens: int) -> list[Sample]:
        """Sample up to `max_tokens` tokens after each prompt."""
        # A process without prompts still participates, since sharded models and vLLM need every rank.
        batch = prompts or [self.stop_ids[:1]]
        if self._vllm is not None:
            samples = self._generate_with_vllm(self._vllm, batch, max_tokens)
        else:
            samples = [(ids, [0.0] * len(ids)) for ids in self._generate_with_model(batch, max_tokens)]
        return samples[: len(prompts)]

    def _generate_with_vllm(self, vllm: Any, prompts: list[list[int]], max_tokens: int) -> list[Sample]:
        """TRL has synchronized the weights before it calls `rollout_func`."""
        original_options = vllm.generation_kwargs
        vllm.generation_kwargs = {**original_options, "max_tokens": max_tokens}
        try:
            _, completions, logprobs, *_ = vllm.generate(prompts=prompts, images=None, num_generations=1)
        finally:
            vllm.generation_kwargs = original_options
        return [(list(ids), [top[0] for top in tops]) for ids, tops in zip(completions, logprobs, strict=True)]

    def _generate_with_model(self, prompts: list[list[int]], max_tokens: int) -> list[list[int]]:
        trainer = self._trainer
        config = copy.deepcopy(trainer.generation_config)
        config.max_new_tokens = max_tokens
        tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
        inputs = tokenizer.pad(
            {"input_ids": prompts}, padding_side="left", return_attention_mask=True, return_tensors="pt"
        )
        with self._unwrap_model() as model:
            sequences = model.generate(**inputs.to(trainer.accelerator.device), generation_config=config)
        return [self._strip_padding(ids) for ids in sequences[:, inputs["input_ids"].size(1) :].tolist()]

    def _strip_padding(self, ids: list[int]) -> list[int]:
        return ids[: next((index + 1 for index, token in enumerate(ids) if token in self.stop_ids), len(ids))]

    @contextmanager
    def _unwrap_model(self) -> Iterator[Any]:
        """Yield the policy with its sharded parameters gathered, and without gradients."""
        trainer, torch = self._trainer, import_module("torch")
        with ExitStack() as stack:
            model = stack.enter_context(
                import_module("trl.models").unwrap_model_for_generation(
                    trainer.model_wrapped,
                    trainer.accelerator,
                    gather_deepspeed3_params=trainer.args.ds3_gather_for_generation,
                    generation_kwargs=trainer.generation_kwargs,
                    gradient_checkpointing_kwargs=trainer.args.gradient_checkpointing_kwargs,
                )
            )
            stack.enter_context(torch.no_grad())
            if trainer.is_fsdp_enabled and trainer.accelerator.state.fsdp_plugin.fsdp_version == 1:
                fsdp = import_module("torch.distributed.fsdp").FullyShardedDataParallel
                stack.enter_context(fsdp.summon_full_params(trainer.model_wrapped, recurse=False))
            yield model
