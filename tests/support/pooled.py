"""An embedder's results, as arrays."""

from tokenmill import PoolingParams

QUIET = {"use_tqdm": False}


def arrays(llm, inputs, **params):
    prompts = [{"prompt_token_ids": one} if isinstance(one, list) else one for one in inputs]
    return [one.outputs.data for one in llm.encode(prompts, PoolingParams(**params), **QUIET)]
