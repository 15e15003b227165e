"""A tokenizer and a model that are made here, and are small enough to train on the CPU in seconds."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen3Config, set_seed
from trl import GRPOConfig
from trl.chat_template_utils import qwen3_chat_template


def create_tokenizer(texts):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.train_from_iterator(texts, trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet()))
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|im_end|>", pad_token="<|endoftext|>", chat_template=qwen3_chat_template
    )
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|im_start|>"]})
    return tokenizer


def create_network(tokenizer):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16, "num_hidden_layers": 2}
    ids = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    config = Qwen3Config(vocab_size=len(tokenizer), num_attention_heads=4, num_key_value_heads=4, **sizes, **ids)
    return AutoModelForCausalLM.from_config(config)


def pretrain_model(texts, directory, steps=200):
    """Return the directory of a model overfitted on `texts`. Where they diverge, it samples any continuation."""
    set_seed(0)
    torch.set_num_threads(1)
    tokenizer = create_tokenizer(texts)
    network = create_network(tokenizer)
    batch = tokenizer(texts, return_tensors="pt", padding=True)["input_ids"]
    optimizer = torch.optim.AdamW(network.parameters(), lr=5e-3)
    for _ in range(steps):
        network(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    network.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return str(directory)


def build_grpo_config(directory, group, **options):
    quiet = {"use_cpu": True, "bf16": False, "save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    sizes = {"num_generations": group, "per_device_train_batch_size": group, "max_steps": 1, "logging_steps": 1}
    return GRPOConfig(output_dir=str(directory), lr_scheduler_type="constant", **{**quiet, **sizes, **options})
