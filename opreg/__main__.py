from opreg.cli import main

raise SystemExit(main())
