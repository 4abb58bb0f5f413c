"""The interfaces of five other projects, as adapters over fusenorm's operations. See docs/migration.md."""
