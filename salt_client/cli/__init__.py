"""The `salt-client` command: parses options, calls the Python API, and prints the results.

Each command imports its dependencies when it runs, so that `--help` starts quickly and `predict` needs no torch.
"""

from salt_client.cli import audit, demo, evaluate, export, latency, login, predict, train
from salt_common.utils import console

app = console.create_app("Adapt a closed image model to your images and your link, through its server.")
console.add_version_option(app, "salt-client")
app.command("demo")(demo.run_demo)
app.command("login")(login.run_login)
app.command("train")(train.run_train)
app.command("eval")(evaluate.run_eval)
app.command("predict")(predict.run_predict)
app.command("latency")(latency.run_latency)
app.command("audit")(audit.run_audit)
app.command("export")(export.run_export)


def main() -> None:
    """Run the command that `sys.argv` names."""
    console.run_app(app)
