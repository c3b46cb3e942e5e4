import sys

from ort_ext.cli import main

sys.exit(main())
