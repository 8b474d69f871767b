"""Flower's client: trains on the shard that its node's configuration names."""

import task
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

app = ClientApp()


@app.train()
def train(message: Message, context: Context) -> Message:
    config, samples = context.run_config, task.read_samples(context.node_config["shard"])
    work = config["steps"], config["batch_size"], config["learning_rate"]
    state = task.train(message.content["arrays"].to_torch_state_dict(), samples, *work)
    metrics = MetricRecord({"num-examples": len(samples[1]), "steps": config["steps"]})
    return Message(RecordDict({"arrays": ArrayRecord(state), "metrics": metrics}), reply_to=message)
