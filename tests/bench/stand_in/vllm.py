"""Stands in for vLLM in the arms of `bench serve`. The engine option `fault` makes it misbehave."""

import json
import os
import time
from pathlib import Path
from types import SimpleNamespace

SamplingParams = SimpleNamespace


class LLM:
    """With the plug-in a load takes 20 ms, and without it 80."""

    def __init__(self, model, journal, fault=None, **options):
        self.ours, self.fault = os.environ.get("MOETUNE_PLUGIN") == "kernels", fault
        self.journal, self.paused = Path(journal), False
        config = json.loads(Path(model, "config.json").read_text())
        self._record("start", config=config, options=options, pid=os.getpid())
        if fault == "crash":
            raise MemoryError("the weights do not fit")

    def _record(self, event, **fields):
        with self.journal.open("a") as file:
            file.write(json.dumps({"event": event, "ours": self.ours, **fields}) + "\n")

    def collective_rpc(self, method):
        assert method == "moetune_facts"
        ours = self.ours and self.fault != "declined"
        experts = {"moetune.Experts" if ours else "vllm.TritonExperts": 2}
        return [{"experts": experts, "warm_up_s": 3.0 if ours else None, "device": "Stand-in"}]

    def sleep(self, level, mode):
        self.paused = (level, mode) == (0, "keep")

    def enqueue(self, prompts, params, use_tqdm):
        assert self.paused
        self.prompts, self.params = [prompt["prompt_token_ids"] for prompt in prompts], params

    def wake_up(self, tags):
        self.paused = tags != ["scheduling"]

    def wait_for_completion(self, use_tqdm):
        assert not self.paused
        self._record("load", size=[len(self.prompts), len(self.prompts[0]), self.params.max_tokens])
        time.sleep(0.02 if self.ours else 0.08)
        shift = self.ours and self.fault == "wrong"
        tokens = [[prompt[-1] + shift] * self.params.max_tokens for prompt in self.prompts]
        return [SimpleNamespace(outputs=[SimpleNamespace(token_ids=ids)]) for ids in tokens]
