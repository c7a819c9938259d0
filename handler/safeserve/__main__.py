from safeserve.cli.main import main

raise SystemExit(main())
