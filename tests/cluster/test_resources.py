import pytest

from plumeforge.cluster.execution.resources import (
    NodeResources,
    WorkerAllocation,
    allocate_data_workers,
    allocate_training_workers,
)
from plumeforge.cluster.settings import ComputeSettings
from plumeforge.errors import InputError


@pytest.mark.parametrize(
    ("compute", "nodes", "expected"),
    [
        (ComputeSettings(), [NodeResources(8, 0)], WorkerAllocation(1, 8, 0)),
        (ComputeSettings(workers=3), [NodeResources(4, 0), NodeResources(2, 0)], WorkerAllocation(3, 2, 0)),
        (ComputeSettings(), [NodeResources(16, 4), NodeResources(64, 0)], WorkerAllocation(4, 4, 1)),
    ],
)
def test_training_workers_get_as_many_cpus_as_fit(compute, nodes, expected):
    assert allocate_training_workers(compute, nodes) == expected


@pytest.mark.parametrize(
    ("compute", "nodes", "gpu_use", "expected"),
    [
        (ComputeSettings(), [(16, 1)], "preferred", WorkerAllocation(4, 1, 0.25)),
        (ComputeSettings(), [(16, 4)], "optional", WorkerAllocation(16, 1, 0.25)),
        (ComputeSettings(), [(16, 4)], "none", WorkerAllocation(16, 1, 0)),
        (ComputeSettings(), [(0, 0), (16, 0), (16, 0), (16, 1)], "optional", WorkerAllocation(48, 1, 0)),
        (ComputeSettings(render_gpus=0.5), [(48, 1)], "optional", WorkerAllocation(2, 1, 0.5)),
        (ComputeSettings(render_gpus=0), [(16, 4)], "preferred", WorkerAllocation(16, 1, 0)),
        (ComputeSettings(data_workers=9), [(1, 0)], "preferred", WorkerAllocation(1, 1, 0)),
    ],
)
def test_data_workers_use_gpus_only_where_that_pays(compute, nodes, gpu_use, expected):
    assert allocate_data_workers(compute, [NodeResources(*node) for node in nodes], gpu_use) == expected


@pytest.mark.parametrize("compute", [ComputeSettings(workers=3), ComputeSettings(gpus_per_worker=1)])
def test_unschedulable_request_is_rejected(compute):
    with pytest.raises(InputError, match="never be scheduled: the cluster's nodes have 2 CPUs and 0 GPUs"):
        allocate_training_workers(compute, [NodeResources(2, 0)])


@pytest.mark.parametrize(
    ("gpu_count", "batch_size", "job_count", "expected"),
    [
        (0, 16, 1, WorkerAllocation(1, 48, 0)),
        (0, 16, 4, WorkerAllocation(1, 12, 0)),
        (1, 16, 4, WorkerAllocation(1, 8, 1)),
        (3, 16, 1, WorkerAllocation(3, 8, 1)),
        (3, 16, 4, WorkerAllocation(1, 8, 1)),
        (6, 16, 1, WorkerAllocation(6, 8, 1)),
        (8, 12, 4, WorkerAllocation(2, 6, 1)),
        (8, 1, 1, WorkerAllocation(1, 8, 1)),
    ],
)
def test_independent_jobs_divide_any_number_of_gpus(gpu_count, batch_size, job_count, expected):
    nodes = [NodeResources(48, gpu_count)]
    assert allocate_training_workers(ComputeSettings(), nodes, batch_size, job_count) == expected
