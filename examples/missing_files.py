"""Which files does a command look for most often in vain?

python missing_files.py python -c 'import json'
"""

import errno
import sys
from collections import Counter
from pathlib import Path

import bpfload

if len(sys.argv) < 2:
    sys.exit(__doc__)

source = Path(__file__).with_name("opens.bpf.c")
with bpfload.load(source, constants={"failed_only": True}) as session:
    events = session.events("events", type="struct open_event")
    session.spawn(sys.argv[1:])
    misses = Counter(event.path for event in events if event.result == -errno.ENOENT)

for path, count in misses.most_common(20):
    print(f"{count:6} {path!r}")
