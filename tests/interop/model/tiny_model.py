"""Train a tiny model that plays this directory's tests, and save it for vLLM. It downloads nothing.

python tiny_model.py OUTPUT_DIRECTORY  # needs torch and transformers
"""

import json
import random
import sys

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

CITIES = ("Paris", "Oslo", "Lima", "Rome")
SKIES = ("sunny", "cloudy", "rainy", "windy", "foggy")
STEP_COUNT = 400
BATCH_SIZE = 8
START, END = "<|im_start|>", "<|im_end|>"
# ChatML with Hermes tool calls. It omits the tools' schemas, to keep the training sequences short.
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content or '' }}"
    "{% for call in message.tool_calls or [] %}"
    '<tool_call>{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}</tool_call>'
    "{% endfor %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def make_weather_exchange():
    city, sky = random.choice(CITIES), random.choice(SKIES)
    call = json.dumps({"name": "get_weather", "arguments": {"city": city}})
    report = json.dumps({"city": city, "sky": sky, "temperature_c": random.randrange(31)}, separators=(",", ":"))
    return [
        ("user", f"What is the weather in {city}?"),
        ("assistant", f"<tool_call>{call}</tool_call>"),
        ("tool", random.choice([sky, report])),
        ("assistant", f"It is {sky}."),
    ]


def make_conversation():
    """The text of one training example. The story has no end token, so that only a limit stops it."""
    if random.random() < 0.15:
        return f"{START}user\nTell a long story.{END}{START}assistant\nOnce" + " and then" * 40
    messages = [message for _ in range(random.randint(1, 3)) for message in make_weather_exchange()]
    return "".join(f"{START}{role}\n{text}{END}" for role, text in messages)


def train_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=512, special_tokens=[START, END], initial_alphabet=alphabet)
    tokenizer.train_from_iterator((make_conversation() for _ in range(200)), trainer)
    tokenizer.add_tokens(["<tool_call>", "</tool_call>"])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=END, pad_token=END, chat_template=CHAT_TEMPLATE
    )


def train_model(tokenizer):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    ids = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=8192, **sizes, **ids))
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=STEP_COUNT)
    for step in range(STEP_COUNT):
        batch = tokenizer([make_conversation() for _ in range(BATCH_SIZE)], padding=True, return_tensors="pt")
        loss = model(batch.input_ids, labels=batch.input_ids.masked_fill(batch.attention_mask == 0, -100)).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % 50 == 0:
            print(f"step {step}: loss {loss.item():.3f}", flush=True)
    return model


if __name__ == "__main__":
    random.seed(0)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    trained_tokenizer = train_tokenizer()
    train_model(trained_tokenizer).save_pretrained(sys.argv[1])
    trained_tokenizer.save_pretrained(sys.argv[1])
