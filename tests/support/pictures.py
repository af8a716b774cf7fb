"""Made-up images, and a tiny random model that reads them."""

import base64
import io

import numpy as np
import torch
import transformers
from PIL import Image, ImageDraw

from support import SHAPE, save_tokenizer
from support.poolers import spread

VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def picture(size=(90, 60), seed=0):
    """Coloured shapes on a smooth ground."""
    random = np.random.default_rng(seed)
    image = Image.fromarray(random.integers(0, 256, (3, 3, 3), np.uint8)).resize(size)
    for draw in ImageDraw.Draw(image).ellipse, ImageDraw.Draw(image).rectangle:
        corner = random.random(2) * size / 2
        draw([*corner, *(corner + np.array(size) / 3)], tuple(random.integers(0, 256, 3)))
    return image


def file(image, format="PNG", **options):
    image.save(stream := io.BytesIO(), format, **options)
    return stream.getvalue()


def url(data):
    data = data if isinstance(data, bytes) else file(data)
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def asking(text, *images, **more):
    parts = [{"type": "image_url", "image_url": {"url": url(one), **more}} for one in images]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]


def save_vlm(folder, family="Idefics3", side=32):
    """A tile of 32 to 35 pixels has 64 patches and 16 tokens."""
    save_tokenizer(folder)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    cells = [f"<row_{r}_col_{c}>" for r in range(1, 7) for c in range(1, 7)]
    marks = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
    tokenizer.add_tokens(marks + cells, special_tokens=True)
    sizes = {"size": {"longest_edge": 3 * side}, "max_image_size": {"longest_edge": side}}
    images = transformers.Idefics3ImageProcessorPil(
        **sizes, image_mean=[0.4, 0.5, 0.6], image_std=[0.3, 0.2, 0.25]
    )
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    images.save_pretrained(folder)

    torch.manual_seed(0)
    vision = {"hidden_size": 40, "intermediate_size": 90, "num_attention_heads": 2}
    vision |= {"num_hidden_layers": 2, "image_size": side, "patch_size": 4}
    text = SHAPE | {"model_type": "llama", "max_position_embeddings": 2048}
    config = getattr(transformers, f"{family}Config")(
        vision_config=vision, text_config=text, scale_factor=2, image_token_id=258, pad_token_id=0
    )
    spread(transformers.AutoModelForImageTextToText.from_config(config)).save_pretrained(folder)
    return folder


def encoded(llm, kind, inputs):
    """What its tower makes of a piece."""
    work = llm._service.engine._core._media._encode(kind, inputs)
    try:
        while True:
            next(work)
    except StopIteration as stop:
        return stop.value
