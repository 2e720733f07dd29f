import sys

from jclogit.cli import main

sys.exit(main())
