import sys

from tokensweep.cli.main import main

sys.exit(main())
