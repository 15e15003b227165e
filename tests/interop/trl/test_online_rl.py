"""`examples/online_rl.py` trains a real model through `iter_groups`."""

import runpy
from pathlib import Path
from statistics import mean

import torch

EXAMPLE = Path(__file__).parents[3] / "examples/online_rl.py"


async def test_reward_rises_in_both_environments_with_updates_during_episodes():
    assert len(EXAMPLE.read_text().splitlines()) < 100
    torch.manual_seed(0)
    torch.set_num_threads(1)
    groups = [group async for group in runpy.run_path(str(EXAMPLE))["train"]()]
    for environment in ("echo", "count_up"):
        rewards = [mean(group.rewards) for group in groups if group.environment == environment]
        assert mean(rewards[-20:]) > mean(rewards[:10]) + 0.25, environment
    spans = [sequence["spans"] for group in groups for sequence in group.sequences]
    assert any(int(own[0]["policy_version"]) < int(own[-1]["policy_version"]) for own in spans)
