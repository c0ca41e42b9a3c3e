"""Writes the trained trunk and heads as ONNX graphs that take tiles of any size."""

import io
import warnings

import torch
from torch import Tensor, nn

from .architecture import Network


class _TrunkGraph(nn.Module):
    def __init__(self, network: Network) -> None:
        super().__init__()
        self.trunk = network.trunk

    def forward(self, rgb: Tensor) -> tuple[Tensor, ...]:
        logits, maps = self.trunk(rgb.float())
        return logits[0].sigmoid(), *maps


class _HeadsGraph(nn.Module):
    def __init__(self, network: Network) -> None:
        super().__init__()
        self.heads = network.heads

    def forward(self, xy: Tensor, *maps: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        shift, log_radii, embedding = self.heads(list(maps), torch.zeros_like(xy[:, 0]).long(), xy)
        return shift, log_radii, embedding


def export_graphs(network: Network) -> tuple[bytes, bytes]:
    trunk, heads = _TrunkGraph(network).eval(), _HeadsGraph(network).eval()
    rgb = torch.zeros(1, 3, 64, 96, dtype=torch.uint8)
    maps = {f"map{index}": level.detach() for index, level in enumerate(trunk(rgb)[1:])}
    free_axes = {"rgb": [2, 3], "xy": [0]} | {name: [1, 2] for name in maps}
    return (
        _export(trunk, {"rgb": rgb}, ["centre_map", *maps], free_axes),
        _export(heads, {"xy": torch.ones(3, 2)} | maps, ["shift", "log_radii", "embedding"], free_axes),
    )


def _export(graph: nn.Module, inputs: dict[str, Tensor], outputs: list[str], free_axes: dict[str, list[int]]) -> bytes:
    axes = {name: {axis: f"{name}_{axis}" for axis in free_axes[name]} for name in inputs}
    # The tracing exporter, since the newer one stores the source files' paths in the graph.
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            graph,
            tuple(inputs.values()),
            file := io.BytesIO(),  # type: ignore[arg-type]
            input_names=list(inputs),
            output_names=outputs,
            dynamic_axes=axes,
            opset_version=17,
            dynamo=False,
        )
    return file.getvalue()
