"""FedAvg (McMahan et al., 2017) with no runtime: python bare_loop.py CONFIG_JSON SHARD ...

Training and scoring are spread over one forked worker for each core. Whole clients run side by
side, so no core waits for another within a step, or for the GIL.
"""

import json
import os
import sys
from functools import partial

import task
import torch

CONFIG = json.loads(sys.argv[1])
CORES = len(os.sched_getaffinity(0))
SHARDS = [task.read_samples(path) for path in sys.argv[2:]]
TEST_X, TEST_Y = task.read_samples(CONFIG["test"])


def train(state: task.State, device: int) -> task.State:
    work = CONFIG["steps"], CONFIG["batch_size"], CONFIG["learning_rate"]
    return task.train(state, SHARDS[device], *work)


def count_correct(state: task.State, part: int) -> int:
    return task.count_correct(state, (TEST_X[part::CORES], TEST_Y[part::CORES]))


def main() -> None:
    state, sizes = task.first_state(), [len(y) for _, y in SHARDS]
    with torch.multiprocessing.get_context("fork").Pool(CORES) as pool:
        for number in range(1, CONFIG["rounds"] + 1):
            trained = pool.map(partial(train, state), range(len(SHARDS)), chunksize=1)
            pairs = list(zip(trained, sizes, strict=True))
            state = {key: sum(own[key] * size / sum(sizes) for own, size in pairs) for key in state}
            correct = sum(pool.map(partial(count_correct, state), range(CORES)))
            steps = number * len(SHARDS) * CONFIG["steps"]
            task.log_score(CONFIG["scores"], steps, correct / len(TEST_Y))


if __name__ == "__main__":
    main()
