"""Real GRPO steps on the CPU, in which `rollout_func` plays two user turns with a tiny model."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from trl import GRPOTrainer

from gym_host.trl import episode_reward, rollout_func
from interop.trl.paint_shop import OPENING, QUESTION, TASKS, build_tool_definition, make_paint_shop
from interop.trl.tiny_model import build_grpo_config, create_tokenizer, pretrain_model

pytestmark = pytest.mark.timeout(900)

GROUP_SIZE, STEPS = 8, 16
TOOL_RESULT_TEXT = (
    "\n<|im_start|>user\n<tool_response>\nIt is red.\n</tool_response><|im_end|>\n<|im_start|>assistant\n"
)
QUESTION_TEXT = f"\n<|im_start|>user\n{QUESTION}<|im_end|>\n<|im_start|>assistant\n"


def build_answer_prefix(task_id):
    tools = [{"type": "function", "function": build_tool_definition(task_id)}]
    opening = [{"role": "user", "content": OPENING}]
    prompt = create_tokenizer([]).apply_chat_template(opening, tools=tools, tokenize=False, add_generation_prompt=True)
    call = f'<tool_call>\n{{"name": "see_{task_id}", "arguments": {{}}}}\n</tool_call><|im_end|>'
    return f"{prompt}{call}{TOOL_RESULT_TEXT}Seen.<|im_end|>{QUESTION_TEXT}"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """It calls its task's tool, and gives the right colour half the time."""
    starts = [build_answer_prefix(task["task_id"]) for task in TASKS]
    texts = [f"{start}{answer}<|im_end|>" for start in starts for answer in ("Red.", "Blue.")]
    return pretrain_model(texts, tmp_path_factory.mktemp("model"))


class RecordingTrainer(GRPOTrainer):
    """Keeps what was sampled, and the loss's gradient for each token's log-probability."""

    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.sampled, self.batches, self.gradients = [], [], []
        generate = self.model.generate

        def record_generation(input_ids, attention_mask, **options):
            sequences = generate(input_ids=input_ids, attention_mask=attention_mask, **options)
            for prompt, mask, sequence in zip(input_ids, attention_mask, sequences, strict=True):
                self.sampled.append((prompt[mask.bool()].tolist(), sequence[len(prompt) :].tolist()))
            return sequences

        self.model.generate = record_generation

    def _compute_loss(self, model, inputs):
        self.batches.append(inputs)
        return super()._compute_loss(model, inputs)

    def _get_per_token_logps_and_entropies(self, *arguments, **options):
        output = super()._get_per_token_logps_and_entropies(*arguments, **options)
        if output[0].requires_grad:
            output[0].register_hook(self.gradients.append)
        return output


def create_trainer(model, rollouts, config, reward_funcs=episode_reward):
    dataset = Dataset.from_list(rollouts.rows())
    return RecordingTrainer(
        model=model, args=config, train_dataset=dataset, rollout_func=rollouts, reward_funcs=reward_funcs
    )


def get_red_probability(trainer, task_id):
    tokenizer = trainer.processing_class
    with torch.no_grad():
        logits = trainer.model(torch.tensor([tokenizer.encode(build_answer_prefix(task_id))])).logits
    return logits[0, -1].softmax(-1)[tokenizer.encode("Red.")[0]].item()


def test_second_turn_answer_is_learned_and_only_sampled_tokens_have_loss(model, tmp_path):
    events = []
    config = build_grpo_config(tmp_path, GROUP_SIZE, max_steps=STEPS, learning_rate=2e-4, max_completion_length=96)
    with rollout_func([make_paint_shop(events)]) as rollouts:
        trainer = create_trainer(model, rollouts, config)
        before = [get_red_probability(trainer, task["task_id"]) for task in TASKS]
        trainer.train()
        after = [get_red_probability(trainer, task["task_id"]) for task in TASKS]
        assert (events.count(1), sum(events)) == (len(TASKS) + GROUP_SIZE * STEPS, 0)
    print(f"chance of the right colour: {before} -> {after}")
    assert all(new > old + 0.2 for old, new in zip(before, after, strict=True))

    decode, masked_texts, trained_count = trainer.processing_class.decode, set(), 0
    for batch, gradients in zip(trainer.batches, trainer.gradients, strict=True):
        for row, gradient in enumerate(gradients):
            prefix_ids = batch["prompt_ids"][row][batch["prompt_mask"][row].bool()].tolist()
            ids = batch["completion_ids"][row][batch["completion_mask"][row].bool()].tolist()
            assert gradient.bool().tolist()[len(ids) :].count(True) == 0
            if batch["advantages"][row].abs() < 1e-6:
                continue
            trained_count += 1
            for has_loss, run in groupby(zip(ids, gradient.bool().tolist(), strict=False), lambda pair: pair[1]):
                run = [token for token, _ in run]
                if has_loss:  # the model sampled just these ids, after just those before them
                    assert any(prompt == prefix_ids and output[: len(run)] == run for prompt, output in trainer.sampled)
                else:
                    masked_texts.add(decode(run))
                prefix_ids += run
    assert trained_count > GROUP_SIZE and {TOOL_RESULT_TEXT, QUESTION_TEXT} <= masked_texts
    assert all(text.startswith("\n<|im_start|>user\n") and text.endswith("assistant\n") for text in masked_texts)


def test_trainer_sampling_settings_and_limits_apply(model, gym_serve, tmp_path):
    def run_rollouts(**options):
        trainer = create_trainer(model, rollouts, build_grpo_config(tmp_path, 4, **options))
        trainer.model.config.max_position_embeddings = context
        limit = trainer.generation_config.max_new_tokens
        output = rollouts([rollouts.rows()[0]["prompt"]] * 4, trainer)
        assert trainer.generation_config.max_new_tokens == limit and output["logprobs"] is None
        return output["completion_ids"], {item.stop_reason for item in output["environments"]}, output["prompt_ids"][0]

    context = 4096
    with rollout_func(url=gym_serve([make_paint_shop([])])) as rollouts:
        (full_ids, *others), reasons, prompt = run_rollouts(top_k=1)
        assert others == [full_ids] * 3 and reasons == {"completed"}
        assert len(set(map(tuple, run_rollouts(temperature=50.0, max_completion_length=8)[0]))) == 4
        assert run_rollouts(top_k=1, max_completion_length=len(full_ids) - 1)[:2] == (
            [full_ids[:-1]] * 4,
            {"max_output_tokens"},
        )
        assert run_rollouts(top_k=1, generation_kwargs={"max_new_tokens": 3})[:2] == (
            [full_ids[:3]] * 4,
            {"max_output_tokens"},
        )
        context = len(prompt) + len(full_ids) - 1
        assert run_rollouts(top_k=1)[:2] == ([full_ids[:-1]] * 4, {"context_length_exceeded"})


TWO_PROCESSES = """
import os, sys, torch
from datasets import Dataset
from gym_host import Grade
from gym_host.trl import episode_reward, rollout_func
from helpers.environments import define_environment
from interop.trl.tiny_model import build_grpo_config
from trl import GRPOTrainer

torch.set_num_threads(1)
torch.distributed.init_process_group("gloo", f"file://{sys.argv[2]}/store", world_size=2, rank=int(os.environ["RANK"]))
config = build_grpo_config(sys.argv[2], 4, per_device_train_batch_size=2, max_completion_length=40, ddp_backend="gloo")

async def run(self, request, cleanup):
    agent = await self.seed_agent(request, None, cleanup)
    await agent.respond()
    if config.process_index:
        raise RuntimeError("the grader broke")
    await agent.respond("More.")
    return Grade(reward=3)

def other(completions, **columns):
    return [1] * len(completions)

with rollout_func([define_environment(run)]) as rollouts:
    dataset = Dataset.from_list(rollouts.rows())
    trainer = GRPOTrainer(sys.argv[1], [episode_reward, other], config, dataset, rollout_func=rollouts)
    trainer.generation_config.forced_eos_token_id = trainer.eos_token_ids[0]
    trainer.generation_config.max_new_tokens = 2
    trainer.train()
    logged = trainer.state.log_history[0]
    assert (logged["reward"], logged["reward_std"], logged["completions/max_length"]) == (4, 0, 4), logged
"""


def test_processes_with_unequal_episodes_stay_synchronized_and_share_group_mean(model, tmp_path):
    shared = {"PYTHONPATH": str(Path(__file__).parents[2]), "GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1"}

    def train(rank):
        env = {**os.environ, **shared, "WORLD_SIZE": "2", "RANK": rank, "LOCAL_RANK": rank, "OMP_NUM_THREADS": "1"}
        command = [sys.executable, "-c", TWO_PROCESSES, model, tmp_path]
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=400)

    with ThreadPoolExecutor() as threads:
        for process in threads.map(train, "01"):
            assert process.returncode == 0, process.stderr[-3000:]
