"""`python -m jaxckpt`."""

import sys

from jaxckpt._cli import main

sys.exit(main())
