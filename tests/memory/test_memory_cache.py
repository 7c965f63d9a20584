import shutil
import subprocess
import sys
from pathlib import Path

import conduit_hpc

INLINED = "from conduit_hpc.memory.native import inline\n@inline\ndef number():\n    return {}\n"
CALLER = """
from conduit_hpc.memory.inlined import number
from conduit_hpc.memory.native import kernel
print(kernel("int64()")(lambda: number())())
"""


def test_a_cached_kernel_follows_a_change_to_another_file(tmp_path):
    (memory := tmp_path / "conduit_hpc" / "memory").mkdir(parents=True)
    for name in ("caches.py", "compiling.py", "memory/native.py"):
        shutil.copy(Path(conduit_hpc.__file__).parent / name, memory.parent / name)
    (memory.parent / "__init__.py").touch()
    (tmp_path / "caller.py").write_text(CALLER)
    for number in (1, 200):
        (memory / "inlined.py").write_text(INLINED.format(number))
        assert int(subprocess.check_output([sys.executable, tmp_path / "caller.py"], timeout=100)) == number
    assert list(tmp_path.glob("__pycache__/*.nbi"))
