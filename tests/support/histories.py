"""Random chats that OpenAI's API accepts, each with the words that a model must be shown."""

import itertools
import json
import random


class History:
    """Every piece of its text is a word that occurs nowhere else."""

    def __init__(self, seed):
        self._random, self._numbers = random.Random(seed), itertools.count()
        self.words, self.spoken = [], []  # All, and those of users and assistants, in order.
        self.tools = [self._tool() for _ in range(self._random.choice([0, 1, 1, 2]))]
        kinds = [self._user] * 4 + [self._reply] * 2 + [self._calls] * 3 + [self._system] * 2
        turns = self._random.choices(kinds, k=self._random.randint(1, 6))
        opening = [self._system] * self._random.choice([0, 0, 1, 2])
        self.messages = [message for turn in opening + turns for message in turn()]

    def _word(self, spoken=False):
        self.words.append(word := f"w{next(self._numbers)}q")
        self.spoken += [word] * spoken
        return word

    def _maybe(self, share=0.5):
        return self._random.random() < share

    def _content(self, spoken=False):
        if self._maybe(0.1):
            return self._random.choice(["", " \n"])
        if self._maybe(0.2):
            return [{"type": "text", "text": self._word(spoken)} for _ in range(2)]
        return self._word(spoken) + self._random.choice(["", " ", ' "é"\n{{ x }}'])

    def _system(self):
        yield {"role": self._random.choice(["system", "developer"]), "content": self._content()}

    def _user(self):
        result = self._maybe(0.05)  # As agents write one for a model without tools.
        content = (
            f"<tool_response>{self._word(True)}</tool_response>" if result else self._content(True)
        )
        yield {"role": "user", "content": content} | ({"name": "ann"} if self._maybe(0.1) else {})

    def _reply(self):
        message = {"role": "assistant"} | ({"reasoning": "Hm."} if self._maybe(0.3) else {})
        if self._maybe(0.1):
            yield message | {"content": None, "refusal": self._word(True)}
        elif self._maybe(0.1):
            yield message | {"content": f"{self._word(True)} <think> ends at </think>."}
        else:
            yield message | {"content": self._content(spoken=True)}

    def _calls(self):
        message = {"role": "assistant", "content": self._content(True) if self._maybe() else None}
        message |= {"reasoning_content": "Hm."} if self._maybe(0.3) else {}
        if self._maybe(0.1):
            yield message | {"function_call": (function := self._function())}
            yield {"role": "function", "name": function["name"], "content": self._word()}
            return
        ids = [f"call_{self._random.getrandbits(64)}" for _ in range(self._random.randint(1, 3))]
        yield message | {"tool_calls": list(map(self._call, ids))}
        for id in self._random.sample(ids, len(ids) - self._maybe(0.15)):
            yield {"role": "tool", "tool_call_id": id, "content": self._content()}

    def _call(self, id):
        if self._maybe(0.1):
            custom = {"name": self._word(), "input": self._word()}
            return {"id": id, "type": "custom", "custom": custom}
        return {"id": id, "type": "function", "function": self._function()}

    def _function(self):
        declared = self.tools and self._maybe(0.8)
        name = self._random.choice(self.tools)["function"]["name"] if declared else self._word()
        word = self._word
        arguments = self._random.choice(
            [
                lambda: json.dumps({word(): word()}),
                lambda: json.dumps({word(): [{word(): word()}, 1.5], "a": None, "b": True}),
                lambda: '{"text": "' + word(),
                lambda: "",
            ]
        )
        return {"name": name, "arguments": arguments()}

    def _tool(self):
        function, definitions, word = {"name": self._word()}, {}, self._word

        def record():
            return {"type": "object", "properties": {word(): value()}}

        def reference():
            definitions[name := f"Item{next(self._numbers)}"] = record()
            if self._maybe(0.3):
                definitions[name]["properties"]["next"] = {"$ref": f"#/$defs/{name}"}
            return {"$ref": f"#/$defs/{name}"}

        def value():
            return self._random.choice(
                [
                    lambda: {"type": "string", "description": word()},
                    lambda: {"type": ["integer", "null"], "description": word()},
                    lambda: {"type": "string", "enum": [word(), word()]},
                    lambda: {"enum": [1, 2], "default": 2},
                    lambda: {"type": "array", "items": value()},
                    lambda: {"anyOf": [value(), {"type": "null"}]},
                    lambda: {"type": "array"},
                    dict,
                    record,
                    reference,
                ]
            )()

        if self._maybe(0.8):
            function["description"] = word()
        if self._maybe(0.9):
            properties = {word(): value() for _ in range(self._random.randint(0, 3))}
            schema = {"type": "object", "properties": properties, "required": list(properties)[:1]}
            function["parameters"] = schema | ({"$defs": definitions} if definitions else {})
        return {"type": "function", "function": function}
