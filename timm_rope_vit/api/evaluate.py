import json as jsonlib
import os
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..data.dataset import open_to_score
from ..data.finding import HIDDEN
from ..data.readers.options import Log, SourceOptions
from ..hub.folder import files_of, read_provenance
from ..hub.outputs import task_of
from ..inference.running import Hardware, ModelSource, Runner, open_model
from ..system.devices import Device
from ..system.outputs import Outputs
from ..system.wording import counted
from ..tasks import task_named
from ..tasks.evaluation import Evaluation


def evaluate(
    model: ModelSource,
    data: str | os.PathLike[str],
    *,
    html: str | os.PathLike[str] | None = None,
    json: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    batch_size: int = 32,
    device: Device = None,
    precision: str = "auto",
    **options: Any,
) -> Evaluation:
    """Score a classifier or a segmenter on labelled images that it has not seen. A notebook shows the result's page.

    Args:
        model: A folder, a Hub id, a name or a model. Only a folder knows which images the model has seen.
        data: A folder that `prepare` wrote or can read. Its test split is scored if it has one.
        html: A file for the page.
        json: A file for the figures and every mistake.
        overwrite: Replace those files.
        batch_size, device, precision: As in `fit`.
        **options: How to read `data`, as in `prepare`.
    """
    hardware, opened, log = Hardware.of(device, precision, batch_size), open_model(model), Log()
    task = task_named(task_of(opened))
    split, dataset = open_to_score(Path(data), SourceOptions(**options), log, task.mask_values(opened))
    if task_named(dataset.task) is not task:
        raise ValueError(f"This model is {task.model}, and these images are not labelled for one. Give it {task.data}.")
    inputs = [file for row in dataset.rows for file in (row.file, *row.masks)]
    outputs = Outputs("a report", overwrite, [*inputs, *files_of(model), *log.tables])
    files = {suffix: outputs.file(file, suffix) for suffix, file in ((".html", html), (".json", json)) if file}
    if len({file.resolve() for file in files.values()}) < len(files):
        raise ValueError("`html` and `json` name the same file. Give each its own.")

    runner = Runner(opened, hardware, (row.file for row in dataset.rows))
    result = task.evaluate(runner, dataset, read_provenance(model))
    name = Path(model).resolve().name if isinstance(model, str | os.PathLike) else "A model"
    remarks = [*result.remarks, *(own for own in log.conclusions if own.startswith(("Masks:", "Encoding:")))]
    skipped = {reason: count for reason, count in log.reasons().items() if reason not in HIDDEN}
    remarks += [f"The score leaves out {counted(count, 'file')}: {reason}." for reason, count in skipped.items()]
    result = replace(result, split=split, title=f"{name} on {Path(data).resolve().name}", remarks=remarks)
    with ExitStack() as drafts:
        for suffix, file in files.items():
            text = result.as_html() if suffix == ".html" else jsonlib.dumps(result.as_json(), indent=2)
            drafts.enter_context(outputs.writing(file)).write_text(text, "utf-8", errors="backslashreplace")
    return result
