"""Times a whole `predict --project` job on a real Cytomine, beside an earlier release and the same file on disk.

usage: python benchmarks/server_job.py IMAGE FILE --earlier CHECKOUT, with the variables of the live tests (see
docs/servers.md). Each job gets a project of its own, which is deleted afterwards.
"""

import json
import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, chdir, closing, contextmanager
from pathlib import Path

import click
from server_timing import PROCESS_OPTION, cpu_seconds, cpu_text, manager_credentials
from timing import HERE, time_command, time_predict

from cytomine_cellularity.server.connection import Connection, Json
from cytomine_cellularity.server.metadata import Domain, changed_ms


@contextmanager
def in_new_project(connection: Connection, image: Json, keep: bool) -> Iterator[Json]:
    """The same slide, as the only image of a new project."""
    name = f"cellularity-benchmark-{uuid.uuid4().hex[:8]}"
    with ExitStack() as stack:
        ontology = connection.post("ontology.json", {"name": name})["ontology"]["id"]
        stack.callback(connection.delete, f"ontology/{ontology}.json")
        project = connection.post("project.json", {"name": name, "ontology": ontology})["project"]["id"]
        stack.callback(connection.delete, f"project/{project}.json")
        yield connection.post("imageinstance.json", {"baseImage": image["baseImage"], "project": project})[
            "imageinstance"
        ]
        if keep:
            stack.pop_all()
            return
        for annotation in connection.listing("annotation.json", project=project):  # far quicker than with the project
            connection.delete(f"annotation/{annotation['id']}.json")


def time_job(connection: Connection, image: Json, workers: int, processes: tuple[str, ...]) -> tuple[float, str]:
    """Its wall seconds, and a line on it."""
    before = cpu_seconds(processes)
    timing = time_command("predict", "--project", image["project"], "--workers", workers)
    used = {"client": timing.cpu_s} | cpu_seconds(processes, before)
    shown = {stored["key"]: stored for stored in Domain.of(connection, image).properties()}
    scores_s = (changed_ms(shown["purity_percent"]) - float(image["created"])) / 1000
    drawn = len(connection.listing("annotation.json", image=image["id"]))
    return timing.wall_s, (
        f"{timing.wall_s:.0f} s, with the scores after {scores_s:.0f} s. "
        f"{cpu_text(used)} "
        f"Purity {shown['purity_percent']['value']}%, {shown['analysed_mm2']['value']} mm², {drawn} annotations."
    )


def time_on_disk(file: Path, workers: int) -> str:
    with tempfile.TemporaryDirectory() as out:
        timing = time_predict(file, "--workers", workers, out=Path(out))
        purity = json.loads(next(Path(out).glob("*/result.json")).read_bytes())["scores"]["purity"]
    return f"{timing.wall_s:.0f} s. CPU s: {timing.cpu_s:.1f}. Purity {100 * purity:.1f}%, {timing.nuclei} nuclei."


@click.command()
@click.argument("image_id", type=int)
@click.argument("file", type=click.Path(exists=True, resolve_path=True, path_type=Path))
@click.option(
    "--earlier", type=click.Path(exists=True, resolve_path=True, path_type=Path), help="A release's source folder."
)
@click.option("--workers", default=1, show_default=True)
@click.option("--keep", is_flag=True, help="Leave the projects on the server.")
@PROCESS_OPTION
def main(image_id: int, file: Path, earlier: Path | None, workers: int, keep: bool, processes: tuple[str, ...]) -> None:
    """IMAGE is the id of an image on the server, and FILE the same slide on disk."""
    keys, walls_s = manager_credentials(), []
    os.environ |= {
        "CYTOMINE_HOST": keys.host,
        "CYTOMINE_PUBLIC_KEY": keys.public_key,
        "CYTOMINE_PRIVATE_KEY": keys.private_key,
    }
    with closing(Connection(keys)) as connection:
        original = connection.get(f"imageinstance/{image_id}.json")
        for title, source in (("Earlier", earlier), ("This", HERE.resolve().parent)):
            if source:
                with chdir(source), in_new_project(connection, original, keep) as image:  # `python -m` imports there
                    wall_s, line = time_job(connection, image, workers, processes)
                    click.echo(f"{title} release, on the server: {line}")
                walls_s.append(wall_s)
    with chdir(HERE.resolve().parent):
        click.echo(f"This release, on disk: {time_on_disk(file, workers)}")
    if earlier:
        click.echo(f"This release is {walls_s[0] / walls_s[1]:.2f} times as fast.")


if __name__ == "__main__":
    main()
