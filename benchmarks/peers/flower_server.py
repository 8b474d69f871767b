"""Flower's server: its own FedAvg over every node, with a central score after each round."""

import task
from flwr.app import ArrayRecord, Context, MetricRecord, RecordDict
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    config, steps = context.run_config, 0
    test = task.read_samples(config["test"])

    def count_steps(replies: list[RecordDict], _weight_key: str) -> MetricRecord:
        """FedAvg goes on without a node that fails, which this count would show."""
        nonlocal steps
        steps += sum(reply["metrics"]["steps"] for reply in replies)
        return MetricRecord({"steps": steps})

    def evaluate(round_number: int, arrays: ArrayRecord) -> MetricRecord | None:
        if round_number == 0:
            return None
        accuracy = task.count_correct(arrays.to_torch_state_dict(), test) / len(test[1])
        task.log_score(config["scores"], steps, accuracy)
        return MetricRecord({"accuracy": accuracy})

    strategy = FedAvg(
        fraction_evaluate=0.0,
        min_train_nodes=config["devices"],
        min_available_nodes=config["devices"],
        train_metrics_aggr_fn=count_steps,
    )
    strategy.start(grid, ArrayRecord(task.first_state()), config["rounds"], evaluate_fn=evaluate)
