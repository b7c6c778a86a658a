import io
import subprocess
import sys
import zipfile

import numpy as np

READ_UNDER_A_CAP = """
import resource, sys
from pathlib import Path
import psutil

from apex.replay.npz import read_pages
from apex.errors import UsageError

cap = psutil.Process().memory_info().vms + (24 << 20)
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for path in sys.argv[1:]:
    try:
        print(sum(len(page["x"]) for page in read_pages(Path(path), ["x"])), "rows")
    except UsageError as error:
        print(error)
"""


def npy(header, data=b""):
    return b"\x93NUMPY\x02\x00" + len(header).to_bytes(4, "little") + header.encode() + data


def shaped(shape, data=b""):
    return npy(repr({"descr": "|u1", "fortran_order": False, "shape": shape}), data)


def npz(member, *, compression=zipfile.ZIP_DEFLATED, flags=0, comment=b""):
    with zipfile.ZipFile(file := io.BytesIO(), "w", compression, compresslevel=1) as archive:
        archive.writestr("x.npy", member)
        archive.filelist[0].flag_bits |= flags
        archive.comment = comment
    return file.getvalue()


def test_files_past_the_limits_get_one_line_before_memory_is_taken(tmp_path):
    sound, large = shaped((3,), bytes(3)), 48 << 20
    np.save(objects := io.BytesIO(), np.array([None]))
    cases = [
        (npz(sound), "3 rows"),
        (npz(sound, comment=b"[" * 60_000), "3 rows"),
        (npz(npy(" " * large)), "above the limit of 10,000"),
        (npz(npy("(" * 5000)), "is damaged"),
        (npz(npy("-" * 9000 + "1")), "is damaged"),
        (npz(npy("{[]: 1}")), "is damaged"),
        (npz(sound, flags=1), "is encrypted"),
        (npz(sound, flags=1 << 6), "encryption"),
        (npz(sound, compression=zipfile.ZIP_BZIP2), "savez_compressed"),
        (npz(shaped((1, 1 << 40))), "above the limit"),
        (npz(shaped((10**15,))), "does not hold"),
        (npz(shaped((1, -1), bytes(large))), "does not hold"),
        (npz(shaped((1, 0, 10**30))), "does not hold"),
        (npz(objects.getvalue()), "array of numbers"),
    ]
    paths = [tmp_path / f"{number}.npz" for number in range(len(cases))]
    for path, (content, _) in zip(paths, cases, strict=True):
        path.write_bytes(content)
    child = subprocess.run(
        [sys.executable, "-c", READ_UNDER_A_CAP, *paths], capture_output=True, text=True, check=False
    )
    assert child.stderr == ""
    for line, (_, words) in zip(child.stdout.splitlines(), cases, strict=True):
        assert words in line
