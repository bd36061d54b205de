from tripwatch.cli import main

raise SystemExit(main())
