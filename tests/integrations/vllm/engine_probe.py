"""Starts a real vLLM engine on seeded weights, sends it requests, and saves what happened.

python engine_probe.py RESULT.json JOB_AS_JSON
"""

import json
import random
import sys
import time
from pathlib import Path

from moetune.bench.seeded_model import start_engine

VOCABULARY = 256
STEPS = 2  # a prefill, and a decode step that replays a graph if there are any


def logits(engine, lengths):
    """For each prompt, the first token that was chosen and the log-probabilities of each step."""
    from vllm import SamplingParams

    sampling = SamplingParams(
        max_tokens=STEPS, ignore_eos=True, temperature=0, detokenize=False, logprobs=VOCABULARY
    )
    draw, answers = random.Random(0), []
    for length in lengths:  # one at a time, so that each prefill has a known batch size
        prompt = {"prompt_token_ids": [draw.randrange(VOCABULARY) for _ in range(length)]}
        [output] = engine.generate([prompt], sampling, use_tqdm=False)[0].outputs
        steps = [[step[token].logprob for token in range(VOCABULARY)] for step in output.logprobs]
        answers.append({"token": output.token_ids[0], "steps": steps})
    return answers


def main(result, job):
    options = {
        "worker_extension_cls": "engine_probe_worker.ProbeWorker",
        "max_logprobs": VOCABULARY,
        "max_num_seqs": 16,
        "kv_cache_memory_bytes": 2**28,
        "gpu_memory_utilization": 0.01,
    }
    engine = start_engine(job["model"], result.parent, **options | job["options"])

    def ask(method, *args):
        return engine.collective_rpc(method, args=args)[0]

    ask("start_watching")
    facts = {"logits": logits(engine, job["lengths"]), "watched": ask("watched")}
    if job.get("every_batch"):
        facts["largest_batch"] = ask("run_every_batch_size")
    if "explain" in job:
        facts["explained"] = ask("explain_batch", job["explain"])
    facts |= ask("moetune_facts") | {"compiled": ask("watched")["compiled"]}
    ask("silence_last_experts")
    facts["logits_without_experts"] = logits(engine, job["lengths"])
    result.write_text(json.dumps(facts))
    time.sleep(job.get("linger_s", 0))  # a worker process reports its misses every few seconds


if __name__ == "__main__":
    main(Path(sys.argv[1]), json.loads(sys.argv[2]))
