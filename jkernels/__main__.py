import sys

from jkernels._cli import main

sys.exit(main())
