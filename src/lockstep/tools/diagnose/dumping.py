"""Writes every node's shapes and values into a folder."""

from __future__ import annotations

import json
from pathlib import Path

from lockstep.diagnosis.running import RunFailed
from lockstep.diagnosis.tolerances import flatten
from lockstep.dtypes import DType
from lockstep.tools.archives import write_arrays
from lockstep.tools.diagnose.examination import Examination


def dump_values(examination: Examination, folder: Path) -> None:
    """Writes both sides' values. `on.npz` is absent if that side fails with all of them exposed."""
    network, values = examination.search.network, examination.search.values
    folder.mkdir(parents=True, exist_ok=True)
    write_arrays(folder / "against.npz", flatten(values))
    tested = network.trace(examination.pair.tested)
    if isinstance(tested, RunFailed):
        (folder / "on.npz").unlink(missing_ok=True)
    else:
        write_arrays(folder / "on.npz", flatten(network.feed | tested))
    nodes = [
        {
            "node": step.label,
            "operator": step.proto.op_type,
            "inputs": list(step.proto.input),
            "outputs": [
                {"name": name, "type": DType.of(array.dtype).label, "shape": array.shape}
                for name, array in flatten({x: values[x] for x in step.writes}).items()
            ],
        }
        for step in network.steps
    ]
    (folder / "nodes.json").write_text(json.dumps(nodes, indent=1) + "\n")
