"""The `code` reward. `judge`, `solution`, `peer` and `values` run inside sandboxes, and import only each other."""
