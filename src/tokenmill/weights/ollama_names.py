"""What to type in place of a model's name in Ollama."""

import re

# For each family there: a model on Hugging Face, and its sizes with Ollama's default first.
_FAMILIES = {
    "all-minilm": ("sentence-transformers/all-MiniLM-L6-v2", ""),
    "gemma3": ("unsloth/gemma-3-{}-it-GGUF:Q4_K_M", "4b 270m 1b 12b 27b"),
    "gpt-oss": ("openai/gpt-oss-{}", "20b 120b"),
    "llama3.1": ("bartowski/Meta-Llama-3.1-{}-Instruct-GGUF:Q4_K_M", "8B 70B"),
    "llama3.2": ("bartowski/Llama-3.2-{}-Instruct-GGUF:Q4_K_M", "3B 1B"),
    "llama3.3": ("bartowski/Llama-3.3-{}-Instruct-GGUF:Q4_K_M", "70B"),
    "qwen2.5": ("bartowski/Qwen2.5-{}-Instruct-GGUF:Q4_K_M", "7B 0.5B 1.5B 3B 14B 32B 72B"),
    "qwen2.5-coder": ("bartowski/Qwen2.5-Coder-{}-Instruct-GGUF:Q4_K_M", "7B 1.5B 3B 14B 32B"),
    "qwen3": ("unsloth/Qwen3-{}-GGUF:Q4_K_M", "8B 0.6B 1.7B 4B 14B 30B-A3B 32B"),
    "smollm2": ("HuggingFaceTB/SmolLM2-{}-Instruct", "1.7B 135M 360M"),
}
_LINK = re.compile(r"(?:https?://)?(?:hf|huggingface)\.co/([\w.-]+/[\w.-]+(?::[\w.-]+)?)/?")
_NAME = re.compile(r"([A-Za-z][\w.-]{0,80})(?::([\w.-]{1,80}))?", re.ASCII)


def ollama_advice(name: str) -> str | None:
    """None unless it is surely such a name: a few of Hugging Face's ids have no owner either."""
    if link := _LINK.fullmatch(name[:300]):
        id = link[1].removesuffix(":latest")
        return f"{name[:300]} is a link, and models go by their ids; type {id} in its place"
    if not (match := _NAME.fullmatch(name)):
        return None
    family, tag = match[1].lower(), (match[2] or "latest").lower()
    start = f"{name} is a name in Ollama's library, and models come from Hugging Face"
    is_base = {"base", "text"} & set(tag.split("-"))  # The table has only tuned models.
    if family in _FAMILIES and not is_base:
        pattern, sizes = _FAMILIES[family]
        for size in sizes.split(" "):
            if tag == "latest" or tag.partition("-")[0] == size.lower().partition("-")[0]:
                return f"{start}; type {pattern.format(size)} in its place"
    return f"{start}; {search_advice(family)}" if match[2] else None


def search_advice(word: str) -> str:
    return (
        f"find it at https://huggingface.co/models?search={word} "
        "and type its OWNER/NAME, or OWNER/NAME:Q4_K_M for a GGUF file"
    )
