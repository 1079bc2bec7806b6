import sys

from pinfold._cli import main

sys.exit(main())
