"""Runs the cells that have no result yet, and writes the tables and figures."""

import sys
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from experiments.cells import PROFILES, build_studies, list_cells
from salt_common.errors import InputError
from salt_common.utils import console
from salt_common.utils.files import write_file_atomically

ProfileName = Enum("ProfileName", {name: name for name in PROFILES}, type=str)
StudyName = Enum("StudyName", {name: name for name in build_studies(PROFILES["full"])}, type=str)

app = console.create_app("")


@app.command()
def main(
    profile_name: Annotated[ProfileName, typer.Option("--profile", help="smoke uses the digits and the demo model.")],
    cifar10_model: Annotated[str, typer.Option(help="A model directory.")] = "cifar10-model",
    cifar100_model: Annotated[str, typer.Option(help="A model directory.")] = "cifar100-model",
    cifar10: Annotated[str, typer.Option(help="An .npz file, in place of the download.")] = "cifar10",
    cifar100: Annotated[str, typer.Option(help="The same. Only its first five classes are used.")] = "cifar100",
    only: Annotated[list[StudyName] | None, typer.Option(help="One study. May be repeated.")] = None,
    out: Annotated[Path | None, typer.Option(help="Default: results/PROFILE.")] = None,
) -> None:
    """Reproduce the paper's tables and figures. Run the same command again to resume."""
    from experiments.figures import write_figures
    from experiments.results import Results, Source
    from experiments.tables import render_tables
    from experiments.workers import run_cells

    profile = PROFILES[profile_name.value]
    output_directory = out or Path("results", profile.name)
    sources = {"cifar10": Source(cifar10_model, cifar10), "cifar100": Source(cifar100_model, cifar100)}
    if profile.name == "smoke":
        sources = dict.fromkeys(sources, Source(None, "digits"))
    results = Results(output_directory / "results.json", profile)
    grids = build_studies(profile)
    requested = dict.fromkeys(cell for name in grids if not only or name in only for cell in list_cells(grids[name]))
    missing = [cell for cell in requested if cell not in results]
    for name in sorted({cell.data for cell in missing}):
        model = sources[name].model
        if model and not Path(model).is_dir():
            raise InputError(
                f"There is no model directory {model}.\n"
                f"Make it with salt-server pretrain --data {name} --out {model}, or name yours with --{name}-model."
            )
        results.register_source(name, sources[name])
    output_directory.mkdir(parents=True, exist_ok=True)

    print(f"{len(missing)} of {len(requested)} cells are left to run. Each is saved as it ends.", file=sys.stderr)
    for done_count, (cell, result) in enumerate(run_cells(missing, profile, sources), start=1):
        results.add_result(cell, result)
        print(f"{done_count}/{len(missing)} {cell.name}: {result['accuracy']:.1%}", file=sys.stderr)

    complete_grids = {name: grid for name, grid in grids.items() if all(cell in results for cell in list_cells(grid))}
    write_file_atomically(output_directory / "tables.md", render_tables(results, complete_grids).encode())
    write_figures(results, complete_grids, output_directory)
    message = f"Wrote the raw results, and the tables and figures of each complete study, in {output_directory}."
    print(console.escape_control_characters(message))


if __name__ == "__main__":
    console.run_app(app)
