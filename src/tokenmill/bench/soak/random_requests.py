"""The random parts of requests."""

import base64
import io
import random
from collections.abc import Sequence

from PIL import Image

from tokenmill.protocols.fields import Json

_TEXT = "the mill turns and a river runs by it all day, so we count 12 sacks. Où? 水 🌾 \n"
_WORDS = _TEXT.split(" ")
_PREFIXES = 4
_SWITCHES: list[Json] = [
    {"top_k": 20},
    {"top_p": 0.8},
    {"min_p": 0.05},
    {"repetition_penalty": 1.2},
    {"presence_penalty": 0.5, "frequency_penalty": 0.3},
    {"logit_bias": {"70": 4, "71": -100}},
    {"min_tokens": 4},
    {"loop_guard": "retry"},
]


class RandomRequests(random.Random):
    """A seeded generator of prompts, sampling fields, grammars and images."""

    def chance(self, share: float) -> bool:
        return self.random() < share

    def words(self, most: int) -> str:
        return " ".join(self.choices(_WORDS, k=self.randint(1, most))).strip() or "mill"

    def prompt(self) -> str:
        """Half of them start in one of a few ways. Their repeats give a drafter work."""
        prefix = random.Random(self.randrange(_PREFIXES)).choices(_WORDS, k=30)
        return " ".join(prefix * self.chance(0.5) + [self.words(12)] * self.randint(1, 3))

    def length(self) -> int:
        return self.choice([4, 16, 32, 48, 64, 160])

    def request(self, models: Sequence[str]) -> Json:
        """The fields that every dialect has."""
        body = {
            "model": self.choice(models),
            "stream": self.chance(0.6),
            "priority": self.choice([0, 0, 0, -1, 1]),
            "seed": self.getrandbits(32),
            "temperature": self.choice([0, 0.7, 1]),
        }
        for switch in _SWITCHES:
            body |= switch if self.chance(0.12) else {}
        return body

    def stops(self) -> list[str]:
        return self.sample(["e", " a", ".", "the", "\n\n", "水"], 2)

    def schema(self) -> Json:
        """There are more of them than stay compiled."""
        fields = {
            "sacks": {"type": "integer", "minimum": 0, "maximum": self.randint(1, 200)},
            "grain": {"enum": ["rye", "wheat"]},
        }
        return {"type": "object", "properties": fields, "required": [*fields]}

    def grammar(self) -> Json:
        kinds: list[Json] = [
            {"json": self.schema()},
            {"json_object": True},
            {"regex": rf"[a-z]{{{self.randint(1, 9)}}} is \d+\."},
            {"choice": ["rye", "ryegrass", self.words(3)]},
            {"grammar": 'start: "(" start* ")" | "mill"'},
        ]
        return self.choice(kinds)

    def image(self) -> str:
        """A data URL of one of a few, so that some are cached."""
        own, file = random.Random(self.randrange(8)), io.BytesIO()
        small = Image.frombytes("RGB", (4, 4), own.randbytes(48))
        small.resize((own.randint(20, 90), own.randint(20, 90))).save(file, "PNG")
        return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
