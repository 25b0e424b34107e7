from pathlib import Path

import pytest

from toolkit.machine.detection import cgroup_cpu_limits, cgroup_memory_limits, list_npus

ASCEND_950 = """\
| NPU ID | Name        | Health       | Power(W)    Temp(C)          Hugepages-Usage(page) |
|        |             | Bus-Id       | NPU Util(%) Memory-Usage(MB) HBM-Usage(MB)         |
+========+=============+==============+====================================================+
| 0      | Ascend950PR | OK           | 201.0       50               0     / 0             |
|        |             | 0000:A1:00.0 | 0           0    / 0         5000  / 131072        |
+========+=============+==============+====================================================+
| 1      | Ascend950PR | OK           | 202.0       51               0     / 0             |
|        |             | NA           | 0           0    / 0         15000 / 114688        |
+========+=============+==============+====================================================+
| NPU ID | Process id  | Process name | Process memory(MB) | Process id in container       |
| 1      | 4321        | python       | 10000              | NA                            |
| 1      | 4322        | python       | 10                 | NA                            |
"""
TWO_CHIPS_A_CARD = """\
| 0     Ascend910 | OK           | 170.0  35       0    / 0     |
| 0     0         | 0000:91:00.0 | 0      0  / 0   3000 / 65536 |
+---------------------------------------------------------------+
| 0     Ascend910 | OK           | -      35       0    / 0     |
| 1     1         | NA           | 0      0  / 0   13000/ 65536 |
"""


@pytest.mark.parametrize(
    ("table", "name", "gib"),
    [(ASCEND_950, "Ascend 950PR", [128, 112]), (TWO_CHIPS_A_CARD, "Ascend 910", [64, 64])],
    ids=["950", "910"],
)
def test_each_layout_of_npu_smi_s_table_is_read(table, name, gib):
    Path("npu-smi").write_text(f"#!/bin/sh\ncat <<'END'\n{table}END\n")
    Path("npu-smi").chmod(0o755)
    assert list_npus("./npu-smi") == [(name, size << 30) for size in gib]


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/slurm/job_7/step_0/task_0\n",
            {"slurm/job_7/memory.max": 4096, "slurm/job_7/step_0/task_0/memory.max": "max"},
        ),
        (
            "5:cpu:/other\n4:memory,hugetlb:/slurm/job_7/step_0\n0::/\n",
            {
                "memory/slurm/job_7/memory.limit_in_bytes": 4096,
                "memory/slurm/job_8/memory.limit_in_bytes": 1,
                "memory/memory.limit_in_bytes": 2**63 - 4096,
            },
        ),
        ("4:memory:/docker/abc\n", {"memory/memory.limit_in_bytes": 4096}),
        ("0::/\n", {"memory.max": 4096}),
    ],
)
def test_the_memory_limit_of_a_job_or_a_container_is_found(membership, files):
    for name, limit in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"{limit}\n")
    assert min(cgroup_memory_limits(membership, Path())) == 4096


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/pod/app\n", {"pod/app/cpu.max": "max 100000", "pod/cpu.max": "250000 100000"}),
        (
            "3:cpu,cpuacct:/job\n",
            {
                "cpu/cpu.cfs_quota_us": -1,
                "cpu/cpu.cfs_period_us": 100000,
                "cpu/job/cpu.cfs_quota_us": 150000,
                "cpu/job/cpu.cfs_period_us": 50000,
            },
        ),
    ],
)
def test_the_cpu_quota_of_a_container_is_found(membership, files):
    for name, limit in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"{limit}\n")
    assert [*cgroup_cpu_limits(membership, Path())] == [3]
