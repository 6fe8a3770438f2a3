from pbftnet_cli.command import Command

TITLE = "Federated learning"
COMMANDS = {
    "task": Command("task:app", "Publish and follow learning tasks."),
    "train": Command("train:train", "Take part in a task as a trainer.", "learner"),
    "model": Command("model:app", "Work with a task's models."),
    "demo": Command("demo:demo", "Run the whole learning platform on this machine.", "learner"),
    "experiment": Command("experiment:experiment", "Try a defence against an attack.", "learner"),
}
