"""A tiny chat model whose tokens are bytes, its data, and plain loops that use none of Muster."""

import json
import random

import torch
import torch.nn.functional as F

CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 264}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
WORDS = "ship café left Århus at noon with ten crates of beans".split()  # noqa: SIM905
RATE = 0.05
PLAIN = f"""optim=sgd optim.lr={RATE} optim.momentum=0 optim.weight_decay=0 train.clip_grad=null
    schedule=constant schedule.warmup_steps=0 train.log_every=1""".split()


def tokenizer(template=CHATML, marks=("<|im_start|>", "<|im_end|>")):
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import GPT2Tokenizer

    letters = [*sorted(ByteLevel.alphabet()), "<|endoftext|>"]
    made = GPT2Tokenizer({letter: n for n, letter in enumerate(letters)}, [])
    made.add_special_tokens({"additional_special_tokens": list(marks)})
    made.chat_template = template
    return made


def model(kind="llama", **options):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    ends = {"bos_token_id": 256, "eos_token_id": 256, "pad_token_id": None}
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SIZES | ends | options))


def save(folder, kind="llama", **options):
    tokenizer().save_pretrained(folder)
    model(kind, **options).save_pretrained(folder)
    return folder


def load(folder):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder)


def turns(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def chats(count, seed=0):
    draw = random.Random(seed)

    def text():
        return " ".join(draw.choices(WORDS, k=draw.choice([1, 2, 3, 12])))

    return [turns(*(text() for _ in range(draw.choice([2, 2, 4])))) for _ in range(count)]


def pairs(count):
    others = chats(count, seed=1)
    return [
        {
            "prompt": chat[:-1],
            "chosen": chat[-1:],
            "rejected": turns("", f"{other[1]['content']}!")[1:],
        }
        for chat, other in zip(chats(count), others, strict=True)
    ]


def write(file, records):
    file.write_text("".join(json.dumps(record) + "\n" for record in records))
    return file


def summed_loss(model, encoder, chat, last_only=False):
    """Of the assistant's tokens in ChatML, by transformers' own loss; and their number."""
    tokens = []
    labels = []
    for turn in chat:
        head = encoder.encode(f"<|im_start|>{turn['role']}\n")
        body = encoder.encode(f"{turn['content']}<|im_end|>\n")
        is_learnt = turn is chat[-1] if last_only else turn["role"] == "assistant"
        tokens += head + body
        labels += [-100] * len(head) + (body if is_learnt else [-100] * len(body))
    count = sum(label != -100 for label in labels)
    return model(torch.tensor([tokens]), labels=torch.tensor([labels])).loss * count, count


def chat_loss(model, encoder, batch):
    losses, counts = zip(*(summed_loss(model, encoder, chat) for chat in batch), strict=True)
    return sum(losses) / sum(counts)


def dpo_loss(model, reference, encoder, batch, beta=0.1):
    def reward(pair, side):
        chat = pair["prompt"] + pair[side]
        with torch.no_grad():
            before = summed_loss(reference, encoder, chat, last_only=True)[0]
        return beta * (before - summed_loss(model, encoder, chat, last_only=True)[0])

    margins = torch.stack([reward(pair, "chosen") - reward(pair, "rejected") for pair in batch])
    return -F.logsigmoid(margins).mean()


def plain_losses(model, loss_of, steps):
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], RATE)
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        (loss := loss_of()).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses
