"""Chat templates in the manner of the common ones, made-up exports, and a feed's rows as text."""

import datetime
import itertools
import random

from fastfeed import FastFeed
from tests.support.oracles import IGNORE, byte_tokenizer

TEMPLATES = {
    "tags": "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{{ '<|turn|>assistant\n' if add_generation_prompt }}",
    "trims": "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content | trim }}<|end|>{% endfor %}",
    "forgets earlier thoughts": "{% for m in messages %}<|turn|>{{ m.role }}\n"
    "{% if m.role == 'assistant' and not loop.last %}{{ m.content.split('</think>')[-1] }}"
    "{% elif m.role == 'assistant' and '</think>' not in m.content %}<think></think>{{ m.content }}"
    "{% else %}{{ m.content }}{% endif %}<|end|>{% endfor %}",
    "alternates": "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}"
    "{{ '[' + m.content + ']' if m.role == 'user' else m.content + '<|end|>' }}{% endfor %}",
    "no control tokens": "{% for m in messages %}## {{ m.role }}\n{{ m.content }}\n\n{% endfor %}",
    "another last token": "{% for m in messages %}<|turn|>{{ m.role }}:{{ m.content }}"
    "{{ eos_token if loop.last else '<|end|>' }}{% endfor %}",
    "tools": "{% for t in tools or [] %}can {{ t.function.name }};{% endfor %}"
    "{% for m in messages %}<|turn|>{{ m.role }}:"
    "{% if m.role == 'tool' %}{{ raise_exception('no call') if not loop.previtem.tool_calls }}"
    "{{ m.tool_call_id }}={% endif %}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<call>{{ c.function | tojson }}</call>{% endfor %}<|end|>{% endfor %}",
    "dated": "{{ strftime_now('%d %b %Y') }}{% for m in messages %}<|turn|>{{ m.content }}<|end|>{% endfor %}",
}
# Each has a habit of a real family: Mistral, Gemma 4, GLM, DeepSeek-V3, Idefics and Qwen 3.5.
QUIRKS = {
    "lists tools before the last question": "{% set last = messages | selectattr('role', 'eq', 'user') | list | last %}"
    "{% for m in messages %}{% if m.role == 'user' %}{{ tools | tojson if tools and m == last }}<user>{{ m.content }}"
    "<|turn|>{% elif m.role == 'tool' %}<result>{{ m.content }}<|turn|>"
    "{% elif m.tool_calls %}<call>{{ m.tool_calls[0].function | tojson }}<|end|>"
    "{% else %}{{ m.content }}<|end|>{% endif %}{% endfor %}",
    "closes a call with several tokens": "{% for m in messages %}{% if m.role == 'tool' %}{{ m.content }}</result>"
    "{% else %}{{ '<|turn|>' + m.role + ':' if loop.first or loop.previtem.role != 'tool' }}"
    "{% for c in m.tool_calls or [] %}<call>{{ c.function.name }}{{ '{' }}"
    "{% for k, v in c.function.arguments.items() %}{{ k }}:<quote>{{ v }}<quote>{% endfor %}}</call>{% endfor %}"
    "{{ '<result>' if m.tool_calls else m.content + '<|end|>' }}{% endif %}{% endfor %}",
    "ends a turn with the next role": "{% for m in messages %}"
    "{{ {'user': '<user>', 'tool': '<result>'}.get(m.role, '<|turn|>') }}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<call>{{ c.function | tojson }}</call>{% endfor %}{% endfor %}"
    "{{ '<|turn|>' if add_generation_prompt }}",
    "wants arguments as text": "{% for m in messages %}<|turn|>{{ m.role }}:{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<call>{{ c.function.name + ' ' + c.function.arguments }}{% endfor %}<|end|>"
    "{% endfor %}",
    "wants content in parts": "{% for m in messages %}<|turn|>{{ m.role }}:"
    "{% for part in m.content %}{{ part.text }}{% endfor %}<|end|>{% endfor %}",
    "adds an empty thought": "{% for m in messages %}<|turn|>{{ m.role }}:"
    "{% if m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant:<think>{{ '</think>' if enable_thinking is false }}{% endif %}",
}


def quirky_tokenizer(template):
    tokenizer = chat_tokenizer()
    tokenizer.add_tokens(["<user>", "<call>", "</call>", "<quote>", "<result>", "</result>"], special_tokens=True)
    tokenizer.chat_template = template
    return tokenizer


def chat_tokenizer(template="tags"):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<|turn|>", "<|end|>"], special_tokens=True)
    tokenizer.chat_template = TEMPLATES.get(template)
    return tokenizer


def turns(*texts, system=None):
    """Returns messages that alternate between the user and the assistant."""
    spoken = [{"role": role, "content": text} for role, text in zip(itertools.cycle(("user", "assistant")), texts)]
    return [{"role": "system", "content": system}, *spoken] if system else spoken


def documents(data, decoder, **options):
    """Returns each document's text, and the stretches of it that are learnt."""
    found = []
    for batch in FastFeed(data, 1, shuffle=False, device="cpu", pad_id=decoder.convert_tokens_to_ids("~"), **options):
        cells = list(zip(batch["input_ids"][0].tolist(), batch["labels"][0].tolist(), strict=True))
        stretches = itertools.groupby(cells, key=lambda cell: cell[1] != IGNORE)
        learnt = [decoder.decode([token for token, _ in stretch]) for is_learnt, stretch in stretches if is_learnt]
        found.append((decoder.decode(batch["input_ids"][0]).rstrip("~"), learnt))
    return found


EXCHANGES = [
    ("Ceniamo insieme stasera?", "Sì, alle otto va bene"),
    ("Dove sei?", "Sono ancora in ufficio"),
    ("Hai preso il pane?", "No, passo adesso"),
    ("Come è andata?", "Benissimo, grazie!"),
    ("Ci vediamo domani?", "Certo, a domani"),
]


def made_up_export(messages, seed=0):
    """Yields the lines of an Android export of about that many messages, in conversations of 4 to 20."""
    draw = random.Random(seed)
    time = datetime.datetime(2023, 1, 1, 8)
    yield f"{time:%d/%m/%y, %H:%M} - I messaggi sono crittografati end-to-end.\n"
    while messages > 0:
        time += datetime.timedelta(hours=5)
        for _ in range(draw.randint(2, 10)):
            for speaker, text in zip("AB", draw.choice(EXCHANGES), strict=True):
                time += datetime.timedelta(minutes=1)
                yield f"{time:%d/%m/%y, %H:%M} - {speaker}: {'<Media omessi>' if draw.random() < 0.03 else text}\n"
            messages -= 2
