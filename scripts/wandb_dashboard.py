"""Saves the dashboard as a new view of a wandb project."""

import argparse

import wandb
import wandb_workspaces.reports.v2 as panels
import wandb_workspaces.workspaces as workspaces

from zoo.metric_specs import METRICS, metric_spec
from zoo.training.tracking.runs import PROJECT


def dashboard(entity: str, project: str, metrics: list[str]) -> workspaces.Workspace:
    """A twin logs its levels under its network's keys, so one plot shows both."""
    sections = {
        "Comparison": [
            panels.WeavePanelSummaryTable(table_name="comparison"),
            panels.WeavePanelSummaryTable(table_name="notes"),
            panels.MediaBrowser(title="The report's pictures", media_keys=["pictures"]),
        ],
        **{metric_spec(metric).label: scores(metric) for metric in metrics},
        "Predictions": [
            panels.MediaBrowser(
                title=kind, media_keys=[f"{split}_{kind}" for split in ("train", "val", "test")]
            )
            for kind in ("images", "functions", "clouds")
        ],
        "Training": [
            curves("loss", "train_loss", "batch_loss", log=True),
            curves("learning rate", "learning_rate"),
            curves("samples a second", "samples_per_second"),
            panels.BarPlot(title="seconds", metrics=["seconds"]),
        ],
    }
    return workspaces.Workspace(
        entity=entity,
        project=project,
        name="Networks and their twins",
        sections=[workspaces.Section(name, own, is_open=True) for name, own in sections.items()],
        settings=workspaces.WorkspaceSettings(x_axis="epoch", max_runs=20),
    )


def scores(metric: str) -> list:
    log = not metric_spec(metric).is_share
    return [
        curves("validation (flat: the twins)", f"val_{metric}", log=log),
        curves("training (flat: the twins)", f"train_{metric}", f"test_{metric}", log=log),
        panels.BarPlot(title="test", metrics=[f"test_{metric}"]),
    ]


def curves(title: str, *keys: str, log: bool = False) -> panels.LinePlot:
    return panels.LinePlot(title=title, x="epoch", y=list(keys), log_y=log)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--entity", help="default: $WANDB_ENTITY, then your own")
    parser.add_argument("--project", help=f"default: $WANDB_PROJECT, then {PROJECT}")
    parser.add_argument("--metrics", nargs="+", choices=METRICS, default=list(METRICS))
    options = parser.parse_args(argv)
    try:
        if not wandb.login(prompt=False, verify=True):
            parser.exit(1, "error: Run `wandb login` first, and leave WANDB_MODE unset.\n")
        own = wandb.setup().settings
        entity = options.entity or own.entity or wandb.Api().default_entity
        dashboard(entity, options.project or own.project or PROJECT, options.metrics).save()
    except wandb.Error as error:
        parser.exit(1, f"error: {error}\n")


if __name__ == "__main__":
    main()
