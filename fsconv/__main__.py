from fsconv.cli import main

raise SystemExit(main())
