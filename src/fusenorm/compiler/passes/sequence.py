"""The passes over a graph of ATen operators, in order. What they leave can run without Inductor."""

from __future__ import annotations

from torch.fx import Graph

from .batch_norms import restore_batch_norms, split_instance_norms
from .casts import group_casts
from .chains import fuse_chains
from .column_sums import fuse_column_sums
from .concatenations import rotate_before_concatenating, write_into_concatenations
from .convolutions import as_two_dimensional, run_channels_last
from .feature_norms import fuse_feature_norms
from .nodes import aten, calls, note_eager_arguments
from .reductions import split_norm_backwards
from .spelling_out import spell_out
from .spellings import respell


def rewrite(graph: Graph) -> None:
    """Put fusenorm's operators in. Values keep their bits, but not always their strides: see `eager_arguments`."""
    restore_batch_norms(graph)
    split_instance_norms(graph)
    as_two_dimensional(graph)
    note_eager_arguments(graph)
    if calls(graph, aten.as_strided.default, aten.as_strided_scatter.default):  # these see how memory is laid out
        return
    spell_out(graph)
    respell(graph)
    rotate_before_concatenating(graph)
    split_norm_backwards(graph)
    fuse_column_sums(graph)
    fuse_chains(graph)
    write_into_concatenations(graph)
    fuse_feature_norms(graph)
    run_channels_last(graph)
    group_casts(graph)
