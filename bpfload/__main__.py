import sys

from bpfload.cli.main import main

sys.exit(main())
