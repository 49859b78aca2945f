"""For a rank that will end without MPI_Finalize, where MPICH would leave its shared memory behind.

Run it once all ranks have initialized MPI. They keep what they have mapped.
"""

import re
from pathlib import Path

maps = Path("/proc/self/maps").read_text()
for name in re.findall(r"/dev/shm/mpich_shm_\S+$", maps, re.MULTILINE):
    Path(name).unlink(missing_ok=True)
